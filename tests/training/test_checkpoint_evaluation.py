import shutil
import signal

import pytest

from t2r.data import ArrayInputGenerator
from t2r.training.criterion import Criterion
from tests.fixtures.models import create_linear_data, read_metrics
from tests.training.helpers import (
    create_signal_hook,
    list_saved_steps,
    predict_at_origin,
    run_constant_training,
    run_training,
)


def test_resume_restores_missing_best_export(exported_run):
    shutil.rmtree(exported_run / "export")
    run_constant_training(exported_run, 3, eval_label=1.5, export=True)
    assert predict_at_origin(exported_run / "export/best") == pytest.approx(1.5)
    assert predict_at_origin(exported_run) == pytest.approx(1.75)


def test_new_eval_data_resets_best_step_after_signal(tmp_path):
    hooks = [create_signal_hook(2, signal.SIGTERM)]
    with pytest.raises(SystemExit):
        run_constant_training(tmp_path, 4, eval_label=1.5, save_checkpoints_steps=2, hooks=hooks)
    run_constant_training(tmp_path, 4, eval_label=9, save_checkpoints_steps=2)
    assert list_saved_steps(tmp_path) == [2, 3, 4]
    assert Criterion("min loss").find_best_step(read_metrics(tmp_path, "eval")) == 4


def test_new_eval_data_reevaluates_finished_run_and_selects_best(tmp_path):
    def train_with_eval_data(step_count, label_offset, example_count):
        x, y = create_linear_data(example_count)
        eval_data = ArrayInputGenerator({"x": x}, {"y": y + label_offset})
        options = {"save_checkpoints_steps": 1, "keep_checkpoints": 1}
        return run_training(tmp_path, step_count, eval_data=eval_data, **options)

    train_with_eval_data(2, 0, 10)
    assert train_with_eval_data(2, 100, 20)["eval"]["eval"]["examples"] == 20
    train_with_eval_data(4, 100, 20)
    assert list_saved_steps(tmp_path) == [4]
