"""Tests of config loading, binding checks and their error messages."""

from pathlib import Path

import pytest

from tests.cli.project import CONFIG_FLAG, RUN_FLAGS, run_t2r


def test_config_combines_includes_files_and_bindings(project):
    text = 'include "line.gin"\r\n# Größe\r\ntrain_eval_model.max_train_steps = 3\r\n'
    Path("project/short.gin").write_bytes(text.encode("utf-8-sig"))
    Path("last.gin").write_text("train_eval_model.input_generator_eval = None")
    words = ["--gin_configs=project/short.gin, last.gin", "--model_dir", "run", "--json"]
    words += project.create_binding_flags(["NAME.create_optimizer_fn = @SGD"])
    result = run_t2r("train", *words).parse_json()
    assert (result["step"], result["eval"]) == (3, {})


@pytest.mark.parametrize(
    ("bindings", "expected_fragments"),
    [
        (['DATA = "dat*.rec"'], ["No file matches 'dat*.rec'"]),
        (['DATA = "empty"'], ["empty is empty"]),
        (["NAME.size = 4"], ["data, record 0: ", "'x'", "3 float values"]),
        (['NAME.key = "xs"'], ["key 'x'", "Did you mean 'xs'?\n  at "]),
        (
            ["trian/DefaultRecordInputGenerator.batch_size = 4"],
            ["scope 'trian'. Did you mean 'train'?"],
        ),
        (["SGD.momentum = 0.9"], ["SGD.momentum (--gin_bindings): SGD is never built"]),
        (
            ["NAME.create_optimizer_fn = @SGD", "Adam.beta_1 = 0.5"],
            ["Adam.beta_1 (--gin_bindings)"],
        ),
        (['DATTA = "data"'], ["no value refers to %DATTA. Did you mean 'DATA'?"]),
        (["Adam.learning_rate = %RATE"], ["the macro %RATE has no value"]),
        (["Adam.learning_rat = 0.1"], ["learning_rat"]),
        (["train_eval_model.max_steps = 5"], ["max_steps"]),
        (["Nothing.size = 5"], ["No configurable matching 'Nothing'"]),
        (["DATA = data/*.rec"], ["needs quotes"]),
        (["Adam.learning_rate = 1e30"], ["loss is not finite at step 2"]),
    ],
)
def test_invalid_binding_gives_short_error(project, bindings, expected_fragments):
    Path("empty").touch()
    result = project.train_model(bindings=bindings)
    message = result.stderr[result.stderr.index("Error: ") :]
    assert (result.status, result.stdout) == (1, "")
    assert all(fragment in message for fragment in expected_fragments), message
    assert len(message.splitlines()) <= 6
    assert not list(Path().glob("run/checkpoints/*"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["eval", *RUN_FLAGS], "no checkpoint at run"),
        (["eval", "--model_dir=."], "no run in ."),
        (["train", CONFIG_FLAG], "Bind train_eval_model.model_dir"),
        (["train", "--gin_configs=configs/pose_regresion.gin"], "'configs/pose_regression.gin'"),
    ],
)
def test_missing_config_or_run_is_reported(project, words, message):
    result = run_t2r(*words)
    assert result.status == 1
    assert message in result.stderr
