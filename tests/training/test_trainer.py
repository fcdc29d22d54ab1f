import functools
import itertools
import shutil
import signal
import subprocess
import sys

import pytest

from t2r.preprocessors import NumpyPreprocessor
from tests.fixtures.models import (
    LinearModel,
    assert_same_state,
    read_checkpoint_arrays,
    read_metrics,
)
from tests.training.helpers import (
    REPOSITORY_ROOT,
    create_sgd_model,
    create_signal_hook,
    list_saved_steps,
    run_constant_training,
    run_dropout_training,
)


@pytest.fixture(scope="module")
def hook_stopped_run(tmp_path_factory):
    """The directory, the result and the hook calls of a run that a hook stops at step 6."""
    model_dir = tmp_path_factory.mktemp("hook_stopped")
    calls = []

    def record_and_stop(run):
        calls.append((run.step, run.train["step"], bool(run.evaluations), run.is_last))
        run.results["custom"] = "value"
        if run.step == 6:
            run.stop()

    return (
        model_dir,
        run_dropout_training(model_dir, 20, LinearModel(), hooks=[record_and_stop]),
        calls,
    )


def test_trainer_calls_hooks_after_each_row_and_at_stop(hook_stopped_run):
    expected = [(2, 2, False, False), (4, 4, True, False), (6, 6, False, False), (6, 6, True, True)]
    assert hook_stopped_run[2] == expected


def test_trainer_saves_checkpoint_when_hook_stops_run(hook_stopped_run):
    model_dir, result, _ = hook_stopped_run
    assert result["step"] == 6
    assert list_saved_steps(model_dir) == [4, 6]


def test_trainer_returns_hook_results(hook_stopped_run):
    assert hook_stopped_run[1]["custom"] == "value"


@pytest.mark.parametrize(
    ("signal_number", "exception"),
    [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)],
)
def test_trainer_saves_resumable_checkpoint_on_signal(
    tmp_path, uninterrupted_run, signal_number, exception
):
    with pytest.raises(exception):
        run_dropout_training(tmp_path, hooks=[create_signal_hook(4, signal_number)])
    assert list_saved_steps(tmp_path) == [4, 6]
    run_dropout_training(tmp_path)
    assert_same_state(tmp_path, uninterrupted_run[0])


def test_trainer_does_not_change_finished_run(tmp_path, uninterrupted_run):
    model_dir, expected = uninterrupted_run
    shutil.copytree(model_dir, tmp_path, dirs_exist_ok=True)
    assert run_dropout_training(tmp_path) == expected
    assert [row["step"] for row in read_metrics(tmp_path, "eval")] == [4, 8, 12]


def test_trainer_saves_resumable_checkpoint_after_hook_error(tmp_path):
    with pytest.raises(ZeroDivisionError):
        run_constant_training(tmp_path, 9, hooks=[lambda run: 1 / (run.step - 2)])
    assert list_saved_steps(tmp_path) == [2]
    run_constant_training(tmp_path, 3, hooks=None)
    assert read_checkpoint_arrays(tmp_path)["model/net/bias"] == pytest.approx(1.75)


def test_trainer_saves_completed_steps_after_input_error(tmp_path):
    example_indices = itertools.count()

    def fail_after_eight_batches(example):
        if next(example_indices) >= 16 * 8:
            raise OSError("Injected read failure.")
        return example

    preprocessor_cls = functools.partial(NumpyPreprocessor, function=fail_after_eight_batches)
    model = create_sgd_model(preprocessor_cls=preprocessor_cls)
    with pytest.raises(OSError, match="Injected read failure"):
        run_constant_training(tmp_path, 99, model, log_every_steps=50, iterations_per_loop=50)
    (step,) = list_saved_steps(tmp_path)
    assert 0 < step <= 8
    assert read_checkpoint_arrays(tmp_path)["model/net/bias"] == pytest.approx(2 * (1 - 0.5**step))


@pytest.mark.exhaustive
@pytest.mark.parametrize("input_mode", ["in_memory", "streamed"])
def test_trainer_is_bit_exact_after_twenty_kills(tmp_path, input_mode):
    command = [sys.executable, "-m", "tests.training.kill_driver", tmp_path, input_mode, "20"]
    process = subprocess.run(command, capture_output=True, text=True, cwd=REPOSITORY_ROOT)
    assert process.returncode == 0, process.stderr[-3000:]
    start_steps = [
        line.split()[1] for line in process.stdout.splitlines() if line.startswith("killed")
    ]
    assert len(start_steps) == 20
    assert len(set(start_steps)) > 5
    assert_same_state(tmp_path / "killed", tmp_path / "uninterrupted")
    for mode in ("train", "eval"):
        actual, expected = (
            [(row["step"], row["loss"]) for row in read_metrics(tmp_path / name, mode)]
            for name in ("killed", "uninterrupted")
        )
        assert actual == expected
