"""Reads and writes checkpoints: TensorFlow tensor bundles with one entry per variable key."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from t2r.errors import T2RError, raise_problems
from t2r.io import atomic
from t2r.schema.format_version import require_supported_version

FORMAT_VERSION = 2  # It differs from 1 only in the format of the statistics in the metadata.
CHECKPOINT_DIRECTORY = "checkpoints"

_DATA_SUFFIX = ".data-00000-of-00001"
_INDEX_SUFFIX = ".index"  # This file is committed last, and marks a checkpoint as complete.
_MAX_DIFFERENCES_SHOWN = 20


class CorruptCheckpointError(T2RError):
    """The files of a checkpoint cannot be read."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint in memory.

    Attributes:
        path: The common prefix of its files.
        step: The number of completed training steps.
        arrays: The values of the variables, by key.
        metadata: The JSON values that were passed to `write_checkpoint`.
    """

    path: Path
    step: int
    arrays: dict[str, np.ndarray]
    metadata: dict[str, Any]

    def restore(self, variables: Mapping[str, tf.Variable], groups: tuple[str, ...]) -> None:
        """Assigns the stored values to `variables`.

        Args:
            variables: The variables, by key.
            groups: The first segments of the keys to restore, such as 'model' and 'optimizer'.

        Raises:
            T2RError: The keys, shapes or dtypes of `variables` and of the stored groups differ.
        """
        arrays = {key: array for key, array in self.arrays.items() if key.split("/")[0] in groups}
        differences = _list_differences(variables, arrays)
        if (hidden_count := len(differences) - _MAX_DIFFERENCES_SHOWN) > 0:
            differences[_MAX_DIFFERENCES_SHOWN:] = [f"and {hidden_count} more"]
        raise_problems(
            f"{self.path} does not match the model. Use a new model_dir, with warm_start_from to "
            "load the matching variables",
            differences,
        )
        for key, variable in variables.items():
            variable.assign(arrays[key])


def list_checkpoint_steps(directory: Path) -> list[int]:
    """Returns the steps of the complete checkpoints in `directory`, in ascending order."""
    matches = (re.fullmatch(r"ckpt-(\d+)\.index", path.name) for path in directory.glob("ckpt-*"))
    return sorted(int(match[1]) for match in matches if match)


def get_checkpoint_path(directory: Path, step: int) -> Path:
    """Returns the common prefix of the files of the checkpoint at `step`."""
    return directory / f"ckpt-{step}"


def find_checkpoint(location: str | os.PathLike[str]) -> Path:
    """Returns the path prefix of a checkpoint.

    Args:
        location: The prefix or a file of a checkpoint. A run directory, or its `checkpoints`
            directory, selects its latest checkpoint.

    Raises:
        T2RError: There is no checkpoint at `location`.
    """
    prefix = os.fspath(location).removesuffix(_INDEX_SUFFIX).removesuffix(_DATA_SUFFIX)
    path = Path(prefix).expanduser()
    if Path(f"{path}{_INDEX_SUFFIX}").exists():
        return path
    if (path / CHECKPOINT_DIRECTORY).is_dir():
        path /= CHECKPOINT_DIRECTORY
    if steps := list_checkpoint_steps(path):
        return get_checkpoint_path(path, steps[-1])
    raise T2RError(f"There is no checkpoint at {location}. Train first, or check the path.")


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads all entries of the checkpoint with the prefix `path`, and verifies their checksums.

    Raises:
        CorruptCheckpointError: A file is missing, truncated or corrupt.
        T2RError: Another program, or a newer version of t2r, wrote the checkpoint.
    """
    try:
        reader = tf.train.load_checkpoint(str(path))
        arrays = {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}
    except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
        reason = getattr(error, "message", str(error)).split(": perhaps")[0]
        raise CorruptCheckpointError(f"{path} is corrupt: {reason}") from error
    if "metadata" not in arrays:
        raise T2RError(f"{path} is not a t2r checkpoint: it has no 'metadata' entry.")
    metadata = json.loads(arrays.pop("metadata"))
    require_supported_version(path, metadata["format_version"], FORMAT_VERSION)
    return Checkpoint(path, metadata["step"], arrays, metadata)


def write_checkpoint(
    directory: Path, step: int, arrays: Mapping[str, np.ndarray], **metadata: object
) -> None:
    """Writes a checkpoint atomically, and removes temporary files that a crash has left.

    Args:
        directory: The `checkpoints` directory. No other writer may be using it.
        step: The number of completed training steps.
        arrays: The values of the variables, by key.
        **metadata: JSON values to store with the arrays.
    """
    metadata_text = json.dumps({"format_version": FORMAT_VERSION, "step": step, **metadata})
    entries = {**arrays, "metadata": metadata_text}
    path = get_checkpoint_path(directory, step)
    temporary_path = atomic.create_temporary_path(path)
    try:
        with tf.device("CPU:0"):
            tf.raw_ops.SaveV2(
                prefix=temporary_path,
                tensor_names=list(entries),
                shape_and_slices=[""] * len(entries),
                tensors=[tf.constant(value) for value in entries.values()],
            )
        for suffix in (_DATA_SUFFIX, _INDEX_SUFFIX):
            atomic.commit_path(f"{temporary_path}{suffix}", f"{path}{suffix}")
        # tf.train.latest_checkpoint reads this file.
        atomic.write_atomically(directory / "checkpoint", f'model_checkpoint_path: "{path.name}"\n')
    finally:
        atomic.remove_temporary_paths(directory)


def list_checkpoint_files(path: Path) -> list[Path]:
    """Returns the existing files of a checkpoint. The index, which marks it complete, is first."""
    file_paths = [Path(f"{path}{suffix}") for suffix in (_INDEX_SUFFIX, _DATA_SUFFIX)]
    return list(filter(Path.exists, file_paths))


def format_tensor_type(value: tf.Variable | np.ndarray | None) -> str:
    """Returns the dtype and shape of `value`, such as 'float32 (3, 1)'."""
    if value is None:
        return "no such variable"
    return f"{tf.as_dtype(value.dtype).name} {tuple(value.shape)}"


def _list_differences(
    variables: Mapping[str, tf.Variable], arrays: Mapping[str, np.ndarray]
) -> list[str]:
    differences = []
    for key in sorted(variables.keys() | arrays.keys()):
        model_type = format_tensor_type(variables.get(key))
        stored_type = format_tensor_type(arrays.get(key))
        if model_type != stored_type:
            differences.append(
                f"{key}: the model has {model_type}, the checkpoint has {stored_type}"
            )
    # The differences of the optimizer's variables only repeat those of the model's.
    return [line for line in differences if line.startswith("model/")] or differences
