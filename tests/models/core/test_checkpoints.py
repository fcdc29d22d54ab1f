import numpy as np
import pytest
import tensorflow as tf

from t2r import T2RError
from t2r.io import atomic
from t2r.models.core import checkpoints

ARRAYS = {"model/bias": np.float32([1, 2]), "optimizer/bias": np.float32([3, 4])}
FILE_NAMES = ["checkpoint", "ckpt-7.data-00000-of-00001", "ckpt-7.index"]


@pytest.fixture
def directory(tmp_path):
    checkpoints.write_checkpoint(tmp_path / "checkpoints", 7, ARRAYS, seed=3)
    return tmp_path / "checkpoints"


@pytest.fixture
def checkpoint(directory):
    return checkpoints.read_checkpoint(directory / "ckpt-7")


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_read_checkpoint_returns_written_values(checkpoint):
    assert (checkpoint.step, checkpoint.metadata["seed"]) == (7, 3)
    np.testing.assert_equal(checkpoint.arrays, ARRAYS)


def test_read_checkpoint_rejects_newer_format(directory):
    checkpoints.write_checkpoint(
        directory, 8, ARRAYS, format_version=checkpoints.FORMAT_VERSION + 1
    )
    with pytest.raises(T2RError, match="newer version"):
        checkpoints.read_checkpoint(directory / "ckpt-8")


def test_read_checkpoint_rejects_truncated_data(directory):
    (directory / FILE_NAMES[1]).write_bytes(b"0")
    with pytest.raises(checkpoints.CorruptCheckpointError, match="ckpt-7 is corrupt"):
        checkpoints.read_checkpoint(directory / "ckpt-7")


def test_write_checkpoint_supports_tensorflow_latest_checkpoint(directory):
    assert tf.train.latest_checkpoint(directory) == str(directory / "ckpt-7")


def test_write_checkpoint_removes_temporary_files_of_crashed_writer(directory):
    open(atomic.create_temporary_path(directory / "ckpt-6.index"), "x").close()
    checkpoints.write_checkpoint(directory, 7, ARRAYS)
    assert list_file_names(directory) == FILE_NAMES


def test_write_checkpoint_leaves_no_file_if_data_commit_fails(directory, monkeypatch):
    def raise_disk_full(temporary_path, path):
        raise OSError("No space left on device")

    monkeypatch.setattr(atomic, "commit_path", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        checkpoints.write_checkpoint(directory, 8, ARRAYS)
    assert list_file_names(directory) == FILE_NAMES


@pytest.mark.parametrize("location", ["..", ".", "ckpt-7", *FILE_NAMES[1:]])
def test_find_checkpoint_accepts_directory_prefix_or_file(directory, location):
    assert checkpoints.find_checkpoint(directory / location).resolve() == directory / "ckpt-7"


def test_find_checkpoint_selects_highest_step(directory):
    checkpoints.write_checkpoint(directory, 10, ARRAYS)
    assert checkpoints.find_checkpoint(directory).name == "ckpt-10"


def test_restore_ignores_other_groups(checkpoint):
    bias = tf.Variable([0.0, 0.0])
    checkpoint.restore({"model/bias": bias}, ("model",))
    assert bias.numpy().tolist() == [1, 2]


def test_restore_reports_model_differences_without_optimizer_differences(checkpoint):
    with pytest.raises(T2RError, match=r"model/bias: .*\(1,\).*\(2,\)$"):
        checkpoint.restore({key: tf.Variable([0.0]) for key in ARRAYS}, ("model", "optimizer"))


def test_restore_truncates_list_of_differences(checkpoint):
    variables = {f"model/{index}": tf.Variable(0.0) for index in range(22)}
    with pytest.raises(T2RError, match="and 3 more$"):
        checkpoint.restore(variables, ("model",))
