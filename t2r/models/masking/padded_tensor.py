"""A tensor together with the lengths of the sequences along its time axis."""

import dataclasses
from collections.abc import Callable
from typing import Self

import tensorflow as tf

from t2r.graphs.rows import expand_to_rank
from t2r.layers.custom_gradients import call_with_custom_gradient
from t2r.specs.masks import create_length_mask


@dataclasses.dataclass(frozen=True)
class PaddedTensor:
    """A layer's input or output.

    Attributes:
        values: `(batch, time, ...)`, or any tensor if `lengths` is None.
        lengths: The unpadded number of steps of each row.
        step_count: The size of the time axis that `lengths` refers to. An unsupported layer may
            have changed the size of `values` afterward.
    """

    values: tf.Tensor
    lengths: tf.Tensor | None = None
    step_count: int | tf.Tensor = 0

    @classmethod
    def create(cls, values: tf.Tensor, lengths: tf.Tensor) -> Self:
        """Returns a tensor whose `lengths` refer to the current time axis of `values`."""
        return cls(values, tf.cast(lengths, tf.int32), get_step_count(values))

    @property
    def has_valid_lengths(self) -> bool:
        """Whether the tensor has a time axis whose static size, if any, is `step_count`."""
        if self.lengths is None:
            return False
        size = self.values.shape[1]
        return size is None or (isinstance(self.step_count, int) and size == self.step_count)

    def get_lengths(self) -> tf.Tensor:
        """Returns `lengths`, or the full length if a dynamic time axis has changed its size."""
        step_count = get_step_count(self.values)
        if step_count is self.step_count or isinstance(step_count, int):
            return self.lengths
        return tf.where(tf.equal(step_count, self.step_count), self.lengths, step_count)

    def get_mask(self, rank: int = 2) -> tf.Tensor:
        """Returns a mask that is false for padding, with trailing axes of size 1 up to `rank`."""
        mask = create_length_mask(self.get_lengths(), get_step_count(self.values))
        return expand_to_rank(mask, rank)

    def fill_padding(self, value: float | tf.Tensor) -> tf.Tensor:
        """Returns `values` with `value` in each step that is padding."""
        return tf.where(self.get_mask(self.values.shape.rank), self.values, value)


def get_step_count(values: tf.Tensor) -> int | tf.Tensor:
    """Returns the size of the time axis, as an integer if it is static."""
    return tf.shape(values)[1] if values.shape[1] is None else values.shape[1]


def shift_steps(values: tf.Tensor, offsets: tf.Tensor) -> tf.Tensor:
    """Rotates each row forward in time by its offset."""
    step_count = get_step_count(values)
    indices = (tf.range(step_count) - tf.expand_dims(offsets, 1)) % step_count
    return gather_steps(values, indices)


def gather_steps(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Returns `values[i, indices[i, j]]`. Unlike tf.gather's, its gradient shards by batch."""

    def gather_values(values: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        def scatter_gradient(gradient: tf.Tensor) -> tf.Tensor:
            shape = tf.shape(indices)
            row_indices = tf.broadcast_to(tf.range(shape[0])[:, None], shape)
            scatter_indices = tf.stack([row_indices, tf.cast(indices, tf.int32)], -1)
            return tf.scatter_nd(scatter_indices, gradient, tf.shape(values))

        return tf.gather(values, indices, batch_dims=1), scatter_gradient

    return call_with_custom_gradient(gather_values, values)
