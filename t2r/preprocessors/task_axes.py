"""Converts between the leading axes (tasks, examples) and a single batch axis."""

import dataclasses

import keras
import tensorflow as tf

from t2r.preprocessors.deferred import materialize_deferred
from t2r.preprocessors.encoded_images import EncodedImages


def merge_task_axis[T](tensors: T) -> T:
    """Reshapes each tensor from (tasks, examples, ...) to (tasks * examples, ...)."""
    return _reshape_leading_axes(tensors, 2, [-1])


def split_task_axis[T](tensors: T, examples_per_task: int | tf.Tensor) -> T:
    """Reshapes each tensor from (tasks * examples, ...) to (tasks, examples, ...)."""
    return _reshape_leading_axes(tensors, 1, [-1, examples_per_task])


def get_examples_per_task(tensors: object) -> int | tf.Tensor:
    """Returns the size of the first tensor's axis 1: an int if it is static."""
    tensor = next(leaf for leaf in tf.nest.flatten(tensors) if leaf is not None)
    return keras.ops.shape(tensor.contents if isinstance(tensor, EncodedImages) else tensor)[1]


def _reshape_leading_axes[T](tensors: T, axis_count: int, sizes: list[int | tf.Tensor]) -> T:
    def reshape_leaf(leaf: object) -> object:
        if leaf is None:
            return None
        if isinstance(leaf, EncodedImages):
            return dataclasses.replace(leaf, contents=reshape_leaf(leaf.contents))
        tensor = materialize_deferred(leaf)
        return tf.reshape(tensor, [*sizes, *keras.ops.shape(tensor)[axis_count:]])

    return tf.nest.map_structure(reshape_leaf, tensors)
