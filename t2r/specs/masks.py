"""Builds masks that distinguish data from padding."""

from collections.abc import Mapping

import tensorflow as tf

from t2r.graphs.rows import expand_to_rank
from t2r.schema.auxiliary_keys import LENGTH_KINDS, Auxiliary, find_auxiliary_keys


def data_mask(
    tensors: Mapping[str, tf.Tensor], key: str, include_repeated_steps: bool = False
) -> tf.Tensor | None:
    """Combines the auxiliary tensors of a batched tensor into one mask.

    Args:
        tensors: The features or labels of a batch, including their auxiliary tensors.
        key: The key of the tensor to mask.
        include_repeated_steps: Whether to count as data the window steps that repeat the first or
            last step of an episode, and the steps of a chunk that overlap the previous chunk.

    Returns:
        A bool tensor of the tensor's shape that is true for data, or None if nothing is masked.
    """
    tensor = tensors[key]
    masks = []
    for kind, auxiliary_key in find_auxiliary_keys(key, tensors).items():
        auxiliary = tensors[auxiliary_key]
        if include_repeated_steps and kind in (Auxiliary.IN_EPISODE, Auxiliary.OVERLAP):
            continue
        if kind in LENGTH_KINDS:
            axis = 1 + LENGTH_KINDS.index(kind)
            masks.append(create_length_mask(auxiliary, tf.shape(tensor)[axis]))
        elif kind == Auxiliary.OVERLAP:
            masks.append(~create_length_mask(auxiliary, tf.shape(tensor)[1]))
        else:
            masks.append(auxiliary)
    if not masks:
        return None
    combined_mask = tf.ones(tf.shape(tensor), tf.bool)
    for mask in masks:
        combined_mask &= expand_to_rank(mask, len(tensor.shape))
    return combined_mask


def create_length_mask(lengths: tf.Tensor, max_length: int | tf.Tensor) -> tf.Tensor:
    """Returns `tf.sequence_mask(lengths, size)`, built from ops that LiteRT supports."""
    return tf.range(max_length) < tf.expand_dims(tf.cast(lengths, tf.int32), -1)


def mean_over_data(values: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Averages each example over its unmasked elements.

    Args:
        values: A float tensor with a batch axis.
        mask: The result of `data_mask`, with the shape of `values`. None includes all elements.

    Returns:
        One mean per example. It is 0 for an example whose mask is all false.
    """
    axes = list(range(1, values.shape.rank))
    if mask is None:
        return tf.reduce_mean(values, axes)
    total = tf.reduce_sum(tf.where(mask, values, 0), axes)
    return tf.math.divide_no_nan(total, tf.reduce_sum(tf.cast(mask, total.dtype), axes))
