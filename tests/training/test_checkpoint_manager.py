import errno
import os
import shutil
import threading
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from t2r import T2RError
from t2r.models.core import checkpoints
from t2r.training.checkpoint_manager import CheckpointManager
from tests.fixtures.models import LinearModel, assert_same_state, read_checkpoint_arrays
from tests.training.helpers import (
    create_sgd_model,
    list_saved_steps,
    run_constant_training,
    run_dropout_training,
    run_training,
)


@pytest.fixture(scope="module")
def eight_step_run(tmp_path_factory):
    model_dir = tmp_path_factory.mktemp("eight_steps")
    run_dropout_training(model_dir, 8)
    return model_dir


def flip_bit(content):
    return content[:50] + bytes([content[50] ^ 1]) + content[51:]


@pytest.mark.parametrize(
    "corrupt_files",
    [
        pytest.param(
            lambda _, data: data.write_bytes(data.read_bytes()[:100]), id="truncated_data"
        ),
        pytest.param(lambda _, data: data.write_bytes(flip_bit(data.read_bytes())), id="bit_flip"),
        pytest.param(lambda _, data: data.unlink(), id="missing_data"),
        pytest.param(
            lambda index, _: index.write_bytes(index.read_bytes()[::-1]), id="invalid_index"
        ),
        pytest.param(lambda index, _: index.write_bytes(b""), id="empty_index"),
    ],
)
def test_manager_falls_back_from_corrupt_checkpoint(
    tmp_path, caplog, uninterrupted_run, eight_step_run, corrupt_files
):
    shutil.copytree(eight_step_run, tmp_path, dirs_exist_ok=True)
    corrupt_files(*checkpoints.list_checkpoint_files(tmp_path / "checkpoints/ckpt-8"))
    run_dropout_training(tmp_path)
    assert "ckpt-8 is corrupt" in caplog.text
    assert_same_state(tmp_path, uninterrupted_run[0])


def test_manager_raises_if_all_checkpoints_are_corrupt(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/ckpt-1.index").touch()
    with pytest.raises(T2RError, match="Each checkpoint in .* is corrupt"):
        CheckpointManager(tmp_path, None).read_newest_checkpoint()


def test_manager_keeps_older_checkpoint_if_disk_is_full(tmp_path, uninterrupted_run):
    run_dropout_training(tmp_path, 4, keep_checkpoints=1)
    flush_file = os.fsync

    def fail_in_background_thread(file):
        """Only checkpoints are written in a background thread."""
        if threading.current_thread() is not test_thread:
            raise OSError(errno.ENOSPC, "No space left on device")
        flush_file(file)

    test_thread = threading.current_thread()
    with (
        mock.patch("os.fsync", fail_in_background_thread),
        pytest.raises(T2RError, match="step 8 could not be saved: .*No space.*ckpt-4"),
    ):
        run_dropout_training(tmp_path, keep_checkpoints=1)
    assert len(list((tmp_path / "checkpoints").iterdir())) == 3
    run_dropout_training(tmp_path)
    assert_same_state(tmp_path, uninterrupted_run[0])


def test_manager_prunes_all_but_newest_and_best(tmp_path):
    run_dropout_training(
        tmp_path, 24, create_sgd_model(0.05), keep_checkpoints=2, best="max eval/loss"
    )
    assert list_saved_steps(tmp_path) == [4, 20, 24]


def test_manager_writes_while_training_continues(tmp_path, monkeypatch):
    step_6_event = threading.Event()
    write_checkpoint = checkpoints.write_checkpoint

    def write_after_step_6(*arguments, **metadata):
        assert step_6_event.wait(30)
        write_checkpoint(*arguments, **metadata)

    monkeypatch.setattr(checkpoints, "write_checkpoint", write_after_step_6)
    run_dropout_training(tmp_path, 8, hooks=[lambda run: run.step == 6 and step_6_event.set()])
    assert read_checkpoint_arrays(tmp_path / "checkpoints/ckpt-4")["optimizer/iterations"] == 4


def test_manager_rejects_infinite_weights(tmp_path):
    def assign_infinity(run):
        run.model.trainable_variables["net/bias"].assign([np.inf])
        run.stop()

    with pytest.raises(T2RError, match="net/bias is not finite"):
        run_constant_training(tmp_path, 9, hooks=[assign_infinity])
    assert list_saved_steps(tmp_path) == []


def test_manager_rejects_nan_weights_despite_finite_loss(tmp_path):
    class NanGradientModel(LinearModel):
        def model_train_fn(self, features, labels, inference_outputs, mode):
            return tf.sqrt(tf.square(inference_outputs["y"]))

    with pytest.raises(T2RError, match="not finite at step 1. No checkpoint"):
        run_training(tmp_path, 1, NanGradientModel())


def test_manager_saves_variable_that_starts_infinite(tmp_path):
    manager = CheckpointManager(tmp_path, None)
    manager.allow_initial_infinities({"minimum": tf.Variable([np.inf], trainable=False)})
    manager.save_checkpoint(1, {"minimum": np.float32([np.inf])}, {})
    manager.wait_for_writes()
    assert manager.list_steps() == [1]
