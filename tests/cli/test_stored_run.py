"""Tests of `t2r eval` and `t2r export` on a trained run."""

import sys
from pathlib import Path

import pytest

from t2r import predictors
from tests.cli.project import CONFIG_FLAG, RUN_FLAGS, run_t2r


@pytest.fixture
def relative_run_path(training_result, tmp_path, monkeypatch):
    """The path of the trained run, relative to another working directory."""
    run_path = Path("run").resolve()
    monkeypatch.chdir(tmp_path)
    return run_path.relative_to(tmp_path.resolve(), walk_up=True)


def test_eval_reproduces_final_evaluation(training_result):
    result = run_t2r("eval", *RUN_FLAGS, "--json").parse_json()
    assert result == {"step": 200, "eval": training_result["eval"]}


def test_eval_needs_only_model_dir(training_result, relative_run_path):
    result = run_t2r("eval", f"--model_dir={relative_run_path}", "--json").parse_json()
    assert result["eval"] == training_result["eval"]
    assert f"{relative_run_path.resolve().parent}/project/" in sys.path


def test_export_needs_only_model_dir(relative_run_path):
    assert run_t2r("export", f"--model_dir={relative_run_path}", "--export_dir=exports").status == 0
    assert predictors.load("exports").global_step == 200


def test_export_finds_run_from_checkpoint(training_result):
    result = run_t2r("export", CONFIG_FLAG, "--checkpoint=run/checkpoints/ckpt-200", "--json")
    predictor = predictors.load(result.parse_json()["export"])
    assert predictor.predict({"x": [0, 0, 0]})["y"] == pytest.approx(3, 0.01)
    assert predictor.manifest.gin_config == Path("run/operative_config.gin").read_text()
