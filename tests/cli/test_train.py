"""Tests of `t2r train`, and of `t2r rollout` on the demo's export."""

import sys

import pytest
from PIL import Image

from tests.cli.project import run_t2r
from tests.fixtures.models import assert_same_state
from tests.fixtures.shared_data import SHARED, needs_shared

DEMO_COMMAND = ("train", "--gin_configs=configs/pose_regression.gin", "--json")
OPERATIVE_CONFIG_FLAG = "--gin_configs=run/operative_config.gin"


@pytest.fixture(scope="module")
def demo_run(tmp_path_factory):
    """The run directory and the JSON output of a short run of the demo."""
    directory = tmp_path_factory.mktemp("demo")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        monkeypatch.setattr(sys, "path", list(sys.path))
        result = run_t2r(*DEMO_COMMAND, "--gin_bindings=STEPS = 300").parse_json()
    return directory / "runs/pose_regression", result


def test_operative_config_reproduces_run(training_result, tmp_path):
    assert run_t2r("train", OPERATIVE_CONFIG_FLAG, f"--model_dir={tmp_path}").status == 0
    assert_same_state("run", tmp_path)


def test_operative_config_contains_bindings_of_hooks(project):
    bindings = ["train_eval_model.hooks = [@print_NAME]", "print_NAME.text = 'from the hook'"]
    assert project.train_model(bindings=bindings).status == 0
    result = run_t2r("train", OPERATIVE_CONFIG_FLAG, "--model_dir=second_run")
    assert result.status == 0
    assert "from the hook" in result.stdout
    # Evaluation calls no hook, so it must not reject these bindings as unused.
    assert run_t2r("eval", OPERATIVE_CONFIG_FLAG).status == 0


def test_demo_error_is_below_mean_baseline(demo_run):
    _, result = demo_run
    assert 20 * result["pose"]["mse"] < result["pose"]["mse_of_guessing_the_mean"]


def test_demo_policy_succeeds(demo_run):
    _, result = demo_run
    assert result["rollout"]["success"] > 0.9


def test_demo_plots_predictions(demo_run):
    model_dir, _ = demo_run
    assert Image.open(model_dir / "predictions.png").width == 1000


def test_rollout_command_reproduces_demo_rollouts(demo_run):
    model_dir, result = demo_run
    words = [f"--export_dir={model_dir}", "--env=t2r/Pose-v0", "--first_seed=100000"]
    rollout_result = run_t2r("rollout", *words, "--episodes=100", "--json").parse_json()
    assert rollout_result == {"step": 300} | result["rollout"]


@needs_shared
@pytest.mark.exhaustive
def test_demo_fits_real_records(project):
    bindings = [f'DATA = "{SHARED}/data/pose/*.tfrecord"', "STEPS = 700"]
    result = run_t2r(*DEMO_COMMAND, *project.create_binding_flags(bindings)).parse_json()
    assert result["train"]["loss"] < 1e-3
