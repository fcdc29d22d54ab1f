"""Each documented way to install t2r, in a fresh environment.

Unlike all other tests, these reach the package index. uv provides the other Python versions.
"""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import t2r
from tests.released import fixtures

pytestmark = pytest.mark.exhaustive

ROOT = Path(__file__).parent.parent
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
UV = os.environ.get("UV") or shutil.which("uv") or ROOT / ".venv-uv/bin/uv"
ROBOT_SCRIPT = """
import importlib.util, pytest, fixtures
from t2r import T2RError, predictors

assert not importlib.util.find_spec("tensorflow")
for name, run in fixtures.read_expected(".")["runs"].items():
    if run["has_litert"]:
        fixtures.assert_same_predictions(predictors.load(f"runs/{name}"), run)
        if run["policy"]:
            fixtures.assert_same_actions(f"runs/{name}", run["policy"])
        print(name)
with pytest.raises(T2RError, match="full installation"):
    predictors.ExportedSavedModelPredictor("runs/regression")
with pytest.raises(T2RError, match="full installation"):
    predictors.CheckpointPredictor(None, "runs/regression")
"""


def run_command(*command, cwd):
    """Returns the standard output of a command that must succeed."""
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def create_environment(directory, python_version):
    """Returns the `bin` directory of a new virtual environment that has pip."""
    run_command(UV, "venv", "--seed", f"--python={python_version}", "venv", cwd=directory)
    return directory / "venv/bin"


def build_wheel(directory):
    run_command(
        UV, "build", ROOT, f"--out-dir={directory}", cwd=directory
    )  # Builds the sdist first.
    return next(directory.glob("*.whl"))


def get_git_url(directory):
    if not (ROOT / ".git").exists():
        pytest.skip("This is not a git checkout.")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("get_requirement", [build_wheel, get_git_url])
def test_demo_runs_from_an_empty_directory(get_requirement, tmp_path):
    bin_directory = create_environment(tmp_path, PYTHON_VERSION)
    wheels_only = ["--only-binary=:all:"] if get_requirement is build_wheel else []
    install = [UV, "pip", "install", f"--python={bin_directory}/python", *wheels_only]
    run_command(*install, get_requirement(tmp_path), cwd=tmp_path)
    empty_directory = tmp_path / "empty"
    empty_directory.mkdir()
    assert (
        run_command(bin_directory / "t2r", "--version", cwd=empty_directory)
        == f"t2r {t2r.__version__}\n"
    )
    demo_arguments = [
        "train",
        "--gin_configs=configs/pose_regression.gin",
        "--gin_bindings=STEPS=300",
    ]
    result = json.loads(
        run_command(bin_directory / "t2r", *demo_arguments, "--json", cwd=empty_directory)
    )
    assert result["rollout"]["success"] > 0.9
    shutil.rmtree(tmp_path / "venv")


def test_uv_can_download_the_interpreter_that_make_requests(tmp_path):
    recipe = run_command("make", "--dry-run", "--always-make", "demo", cwd=ROOT)
    request = re.search(r' venv .*--python "(.+?)"', recipe)[1]
    command = [UV, "python", "list", request, "--only-downloads", "--offline"]
    assert f"cpython-{PYTHON_VERSION}." in run_command(*command, cwd=tmp_path)


def test_pusht_extra_resolves_to_wheels(tmp_path):
    command = [
        UV,
        "pip",
        "compile",
        ROOT / "pyproject.toml",
        "--extra=pusht",
        "--only-binary=:all:",
    ]
    assert "pymunk==" in run_command(*command, f"--python={PYTHON_VERSION}", cwd=tmp_path)


@pytest.mark.parametrize(
    ("python_version", "project"), [("3.15", "."), ("3.15", "robot"), ("3.11", ".")]
)
def test_pip_rejects_an_unsupported_python(python_version, project, tmp_path):
    command = [create_environment(tmp_path, python_version) / "pip", "install", ROOT / project]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert f"requires a different Python: {python_version}" in result.stderr


@pytest.mark.parametrize("python_version", ["3.11", PYTHON_VERSION])
def test_robot_installation_runs_released_exports(python_version, tmp_path):
    bin_directory = create_environment(tmp_path, python_version)
    run_command(bin_directory / "pip", "install", ROOT / "robot", "pytest", cwd=tmp_path)
    fixtures.extract_fixtures(tmp_path)
    shutil.copy(fixtures.__file__, tmp_path)
    names = run_command(bin_directory / "python", "-c", ROBOT_SCRIPT, cwd=tmp_path).split()
    assert {"regression", "discrete_head", "flow_head", "critic", "maml"} <= set(names)
