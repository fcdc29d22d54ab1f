"""Saves a run's checkpoints in the background, prunes them, and selects the one to resume from."""

import contextlib
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tensorflow as tf
from absl import logging

from t2r.errors import T2RError
from t2r.models.core import checkpoints
from t2r.training.train_loop import NonFiniteError

_Arrays = Mapping[str, np.ndarray]


class CheckpointManager:
    """Reads, writes and deletes the checkpoints of one run.

    Args:
        model_dir: The run's directory.
        max_to_keep: The number of newest checkpoints to keep. None keeps all.
    """

    def __init__(self, model_dir: Path, max_to_keep: int | None) -> None:
        self._directory = model_dir / checkpoints.CHECKPOINT_DIRECTORY
        self._max_to_keep = max_to_keep
        self._thread_pool = ThreadPoolExecutor(1)
        self._futures: list[Future[None]] = []
        self._corrupt_steps: list[int] = []
        self._infinite_keys: set[str] = set()

    def list_steps(self) -> list[int]:
        """Returns the steps of the saved checkpoints, in ascending order."""
        return checkpoints.list_checkpoint_steps(self._directory)

    def read_checkpoint(self, step: int) -> checkpoints.Checkpoint | None:
        """Returns the checkpoint of `step`, or None if it is missing or corrupt."""
        with contextlib.suppress(checkpoints.CorruptCheckpointError):
            return checkpoints.read_checkpoint(self._get_path(step))
        return None

    def read_newest_checkpoint(self) -> checkpoints.Checkpoint | None:
        """Returns the newest checkpoint that is not corrupt, or None if the run is new.

        Raises:
            T2RError: Every checkpoint is corrupt.
        """
        for step in reversed(self.list_steps()):
            try:
                return checkpoints.read_checkpoint(self._get_path(step))
            except checkpoints.CorruptCheckpointError as error:
                logging.warning(f"{error}\nFalling back to an older checkpoint.")
                self._corrupt_steps.append(step)
        if self._corrupt_steps:
            raise T2RError(f"Each checkpoint in {self._directory} is corrupt. Use a new model_dir.")
        return None

    def rename_corrupt_checkpoints(self) -> None:
        """Renames the files that `read_newest_checkpoint` skipped, so that no reader lists them."""
        for step in self._corrupt_steps:
            for file in checkpoints.list_checkpoint_files(self._get_path(step)):
                file.replace(file.with_name(f"damaged-{file.name}"))

    def allow_initial_infinities(self, variables: Mapping[str, tf.Variable]) -> None:
        """Allows infinity in non-trainable variables that start with it, like a running minimum."""
        for key, variable in variables.items():
            is_float_buffer = variable.dtype.is_floating and not variable.trainable
            if is_float_buffer and np.isinf(variable.numpy()).any():
                self._infinite_keys.add(key)

    def save_checkpoint(self, step: int, arrays: _Arrays, metadata: Mapping[str, object]) -> None:
        """Validates `arrays`, and writes them in the background.

        Raises:
            NonFiniteError: An array is not finite.
        """
        self.wait_for_writes()
        for key, array in arrays.items():
            if np.issubdtype(array.dtype, np.floating):
                is_invalid = np.isnan(array) if key in self._infinite_keys else ~np.isfinite(array)
                if is_invalid.any():
                    raise NonFiniteError(f"The variable {key} is not finite at step {step}.")
        self._futures.append(self._thread_pool.submit(self._write_files, step, arrays, metadata))

    def prune_checkpoints(self, best_step: int | None) -> None:
        """Deletes all but the newest checkpoints and the best, once the last save has succeeded."""
        future = self._thread_pool.submit(self._delete_old_files, list(self._futures), best_step)
        self._futures.append(future)

    def wait_for_writes(self) -> None:
        """Waits for the background tasks, and raises the error of the first that failed."""
        futures, self._futures = self._futures, []
        for future in futures:
            future.result()

    def raise_write_error(self) -> None:
        """Raises the error of a failed background task, without blocking."""
        if all(future.done() for future in self._futures):
            self.wait_for_writes()

    def describe_newest_checkpoint(self) -> str:
        """Returns a sentence for error messages that names the newest checkpoint."""
        if steps := self.list_steps():
            return f"The newest saved checkpoint is {self._get_path(steps[-1])}."
        return "No checkpoint has been saved."

    def _get_path(self, step: int) -> Path:
        return checkpoints.get_checkpoint_path(self._directory, step)

    def _write_files(self, step: int, arrays: _Arrays, metadata: Mapping[str, object]) -> None:
        try:
            checkpoints.write_checkpoint(self._directory, step, arrays, **metadata)
        except (OSError, tf.errors.OpError) as error:
            reason = getattr(error, "message", str(error)).split("; ")[-1].split(" [Op:")[0]
            raise T2RError(
                f"The checkpoint of step {step} could not be saved: {reason}. "
                + self.describe_newest_checkpoint()
            ) from error

    def _delete_old_files(self, saves: list[Future[None]], best_step: int | None) -> None:
        if self._max_to_keep is None or any(save.exception() for save in saves):
            return
        for step in set(self.list_steps()[: -self._max_to_keep]) - {best_step}:
            for file in checkpoints.list_checkpoint_files(self._get_path(step)):
                file.unlink()
