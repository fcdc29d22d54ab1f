"""Selects rows and row elements of a batch with ops that shard over the batch axis."""

import tensorflow as tf


def slice_rows[Structure](batch: Structure, start: int | tf.Tensor, row_count: int) -> Structure:
    """Returns `row_count` rows of each tensor in `batch`, with that static batch size."""

    def slice_tensor(tensor: tf.Tensor) -> tf.Tensor:
        inner_rank = tensor.shape.rank - 1
        rows = tf.slice(tensor, [start, *[0] * inner_rank], [row_count, *[-1] * inner_rank])
        return tf.ensure_shape(rows, [row_count, *tensor.shape[1:]])

    return tf.nest.map_structure(slice_tensor, batch)


def select_per_row(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Returns `values[i, indices[i]]` for each i. A gather would not shard over the batch."""
    mask = tf.cast(indices, tf.int32)[:, None] == tf.range(tf.shape(values)[1])
    mask = expand_to_rank(mask, values.shape.rank)
    return tf.reduce_sum(tf.where(mask, values, tf.zeros_like(values)), 1)


def expand_to_rank(mask: tf.Tensor, rank: int) -> tf.Tensor:
    """Appends axes of size 1 to `mask` until its rank is `rank`."""
    while len(mask.shape) < rank:
        mask = tf.expand_dims(mask, -1)
    return mask
