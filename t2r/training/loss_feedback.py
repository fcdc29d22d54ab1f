"""Passes per-example losses back to an input generator, as prioritized replay requires."""

import keras
import numpy as np
import tensorflow as tf

from t2r.data import AbstractInputGenerator
from t2r.errors import T2RError
from t2r.training.run import Run

_STATE_FILE = "replay_priorities.npz"
_LOSSES_KEY = "transient/losses"


class LossFeedback:
    """Records losses in a ring buffer on the device, which each host reads between compiled calls.

    If `generator` does not use losses, every method does nothing.

    Args:
        generator: The training data.
        max_step_count: The maximum number of steps between two calls of `flush_losses`.

    Attributes:
        variables: The state that the executor must hold, by key.
    """

    def __init__(self, generator: AbstractInputGenerator, max_step_count: int) -> None:
        self._generator = generator
        self._step = 0
        self.variables: dict[str, tf.Variable] = {}
        if generator.uses_losses:
            zeros = np.zeros((max_step_count, generator.batch_size), np.float32)
            self.variables[_LOSSES_KEY] = tf.Variable(zeros, trainable=False)

    def restore_state(self, run: Run) -> None:
        """Starts at the step of `run`, and loads the sampling state of a resumed run."""
        self._step = run.step
        if self.variables and run.step and (run.model_dir / _STATE_FILE).exists():
            self._generator.load_sampling_state(run.model_dir / _STATE_FILE)

    def record_losses(self, step: keras.Variable, losses: list[tf.Tensor]) -> None:
        """Writes the sum of `losses` for each example to the buffer. It runs inside the step."""
        if not self.variables:
            return
        capacity, batch_size = self.variables[_LOSSES_KEY].shape
        if any(loss.shape[:1] != [batch_size] for loss in losses):
            raise T2RError(
                f"{type(self._generator).__name__} requires a loss for each example of the batch. "
                "model_train_fn must not return a mean, and gradient_accumulation_steps must be 1."
            )
        matrices = [tf.reshape(tf.cast(loss, tf.float32), [batch_size, -1]) for loss in losses]
        totals = tf.add_n([tf.reduce_mean(matrix, 1) for matrix in matrices])
        row = tf.cast(step, tf.int32) % capacity
        self.variables[_LOSSES_KEY].scatter_update(tf.IndexedSlices(totals[None], row[None]))

    def flush_losses(self, run: Run, is_chief: bool) -> None:
        """Passes the new losses to the generator. The chief saves its state at each checkpoint."""
        if not self.variables:
            return
        losses = run.executor.read_state([_LOSSES_KEY])[_LOSSES_KEY]
        rows = np.arange(self._step, run.step) % len(losses)
        self._generator.record_losses(self._step * losses.shape[1], losses[rows].ravel())
        self._step = run.step
        if run.is_checkpoint and is_chief:
            self._generator.save_sampling_state(run.model_dir / _STATE_FILE)
