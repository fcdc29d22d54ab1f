"""Checks that each name in the user docs of release 0.1.0 still exists.

The two TOML files beside this module list the names. This module also runs as a script that probes
gin's registry, so it must not import t2r at module level.
"""

import ast
import contextlib
import importlib
import inspect
import json
import logging
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import gin
import numpy as np
import pytest

from tests.released.signatures import (
    API,
    TEST_DIRECTORY,
    evaluate_expression,
    find_keywords,
    find_signature_errors,
    has_attribute,
    matches_value,
    parse_signature,
    read_toml,
    resolve_path,
)

REPOSITORY_ROOT = TEST_DIRECTORY.parents[1]


CONFIGURATION = read_toml(TEST_DIRECTORY / "documented_configuration.toml")


@pytest.mark.parametrize("path", API)
def test_object_has_documented_interface(path):
    entry, target = API[path], resolve_path(path)
    assert callable(target)
    errors = []
    if "also_in" in entry:
        assert resolve_path(f"{entry['also_in']}.{path.rpartition('.')[2]}") is target
    if "signature" in entry:
        errors += find_signature_errors(target, entry["signature"], entry.get("kwargs_receiver"))
    for name, signature_text in entry.get("methods", {}).items():
        method_errors = find_signature_errors(getattr(target, name), signature_text)
        errors += [f"{name}(): {error}" for error in method_errors]
    for name in entry.get("attributes", ()):
        if not has_attribute(target, name):
            errors.append(f"the attribute {name} is missing")
    for name, expression in entry.get("values", {}).items():
        expected = evaluate_expression(ast.parse(expression, mode="eval").body)
        if not matches_value(getattr(target, name), expected):
            errors.append(f"{name} is {getattr(target, name)!r}, expected {expression}")
    assert errors == []


@pytest.mark.parametrize(
    "name", ["pack_flat_sequence_to_spec_structure", "validate_and_flatten", "validate_and_pack"]
)
def test_spec_function_takes_specs_before_values(name):
    """Both parameters are unnamed in the table, so only a call can detect their order."""
    specs = {"state": resolve_path("t2r.specs.ExtendedTensorSpec")((2,))}
    result = resolve_path(f"t2r.specs.{name}")(specs, {"state": np.float32([1, 2])})
    assert result["state"].tolist() == [1, 2]


def test_spec_copy_functions_accept_fields_as_keywords():
    """Their `**kwargs` go to `cls(...)`, which `find_keywords` cannot resolve."""
    spec_class = resolve_path("t2r.specs.ExtendedTensorSpec")
    assert spec_class.from_spec(spec_class((3,)), dtype="int64").dtype == "int64"

    preprocessor = resolve_path("t2r.preprocessors.NoOpPreprocessor")(lambda mode: {})
    specs = resolve_path("t2r.specs.TensorSpecStruct")(position=spec_class((3,)))
    updated = preprocessor.update_spec(specs, "position", dtype="int64", name="position_mm")
    assert (updated.position.dtype, updated.position.name) == ("int64", "position_mm")


def merge_gin_parameters():
    """Returns the parameter names of each configurable in either table."""
    merged = {name: set(names) for name, names in CONFIGURATION["gin_parameters"].items()}
    for path, entry in API.items():
        if entry.get("configurable"):
            _, defaults = parse_signature(entry["signature"])
            keywords = {name for name in defaults if not name.startswith("_")}
            merged.setdefault(path.rpartition(".")[2], set()).update(keywords)
    return merged


GIN_PARAMETERS = merge_gin_parameters()


def find_gin_errors(statements):
    errors = []
    for statement in statements:
        try:
            gin.parse_config(statement)
        except (ImportError, KeyError, ValueError) as error:
            errors.append(f"{statement}: {error}")
    return errors


def list_keras_class_names():
    """Returns the names of all optimizers and schedules of the installed Keras."""
    from keras import optimizers

    return [
        name
        for module, base in [
            (optimizers, optimizers.Optimizer),
            (optimizers.schedules, optimizers.schedules.LearningRateSchedule),
        ]
        for name, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, base) and value is not base
    ]


def probe_gin_registry():
    """Returns error messages for the gin names, with only the imports of `t2r train` loaded."""
    from t2r.cli.main import main

    # The command parses the binding, and then exits because no model is bound.
    sys.argv = ["t2r", "train", "--gin_bindings=train_eval_model.max_train_steps=1"]
    with contextlib.suppress(SystemExit):
        main()
    configurable_errors = {
        name: find_gin_errors([f"VALUE = @{name}", *(f"{name}.{p} = None" for p in parameters)])
        for name, parameters in GIN_PARAMETERS.items()
    }
    keras_errors = {
        name: find_gin_errors([f"VALUE = @{name}"]) for name in list_keras_class_names()
    }

    # The checks below import modules, so they must follow the registry lookups above.
    import_errors = find_gin_errors(f"import {module}" for module in CONFIGURATION["gin_imports"])
    receivers = {path.rpartition(".")[2]: e.get("kwargs_receiver") for path, e in API.items()}
    for name, errors in configurable_errors.items():
        if not errors:  # gin binds any parameter name if the configurable has **kwargs.
            keywords = find_keywords(gin.get_configurable(name), receivers.get(name))
            errors += [f"{p} is not a parameter" for p in GIN_PARAMETERS[name] - keywords.keys()]
    return {"configurables": configurable_errors, "keras": keras_errors, "imports": import_errors}


@pytest.fixture(scope="module")
def gin_errors(tmp_path_factory):
    """Runs `probe_gin_registry` in a subprocess, where no test has registered a configurable."""
    output_path = tmp_path_factory.mktemp("gin_probe") / "errors.json"
    environment = {name: value for name, value in os.environ.items() if name != "TF_CONFIG"}
    process = subprocess.run(
        [sys.executable, "-P", __file__, output_path],
        cwd=output_path.parent,
        env=environment | {"PYTHONPATH": str(REPOSITORY_ROOT)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(output_path.read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", GIN_PARAMETERS)
def test_command_registers_configurable(name, gin_errors):
    assert gin_errors["configurables"][name] == []


def test_command_registers_all_keras_optimizers_and_schedules(gin_errors):
    assert {"RMSprop", "ExponentialDecay"} <= gin_errors["keras"].keys()
    assert {name: errors for name, errors in gin_errors["keras"].items() if errors} == {}


def test_config_imports_resolve(gin_errors):
    assert gin_errors["imports"] == []


def read_config(path):
    """Returns the text of a gin file and of its includes, without comments."""
    text = re.sub(r"#.*", "", path.read_text(encoding="utf-8"))
    included_names = re.findall(r"""(?m)^include +["'](.+)["']""", text)
    return "\n".join([text, *(read_config(path.parent / name) for name in included_names)])


@pytest.mark.parametrize("name", CONFIGURATION["config_macros"])
def test_shipped_config_references_documented_macros(name):
    text = read_config(REPOSITORY_ROOT / "configs" / f"{name}.gin")
    assert set(CONFIGURATION["config_macros"][name]) - set(re.findall(r"%(\w+)", text)) == set()


@pytest.mark.parametrize("command", CONFIGURATION["command_flags"])
def test_command_help_lists_documented_flags(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["t2r", command, "--help"])
    monkeypatch.setattr(logging.root, "handlers", [])  # absl installs a root handler.
    scripts = read_toml(REPOSITORY_ROOT / "pyproject.toml")["project"]["scripts"]
    main = pkgutil.resolve_name(scripts["t2r"])
    with pytest.raises(SystemExit) as exit_info:
        main()
    help_text = capsys.readouterr().out
    assert not exit_info.value.code
    assert f"t2r {command}" in help_text
    # Only the start of a line declares a flag. A description may mention another flag.
    listed_flags = re.findall(r"(?m)^ {0,4}--(?:\[no])?(\w+)", help_text)
    expected_flags = CONFIGURATION["command_flags"][command] + CONFIGURATION["common_flags"]
    assert set(expected_flags) - set(listed_flags) == set()


def test_package_runs_as_module():
    process = subprocess.run(
        [sys.executable, "-m", "t2r", "--help"],
        cwd=REPOSITORY_ROOT,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    assert CONFIGURATION["command_flags"].keys() - set(process.stdout.split()) == set()


def test_project_declares_documented_extras():
    extras = read_toml(REPOSITORY_ROOT / "pyproject.toml")["project"]["optional-dependencies"]
    assert [name for name in CONFIGURATION["extras"] if not extras.get(name)] == []


@pytest.mark.parametrize("environment_id", CONFIGURATION["environment_ids"])
def test_environment_is_registered(environment_id):
    import gymnasium

    importlib.import_module("t2r.envs")
    with gymnasium.make(environment_id) as environment:
        observation, _ = environment.reset(seed=0)
        assert observation in environment.observation_space


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(probe_gin_registry()), encoding="utf-8")
