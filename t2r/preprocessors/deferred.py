"""Lazily computed tensors, which let a later step choose the region or dtype to compute."""

import abc

import tensorflow as tf


class Deferred(abc.ABC):
    """A placeholder for a tensor between preprocessors. It is validated like that tensor."""

    @property
    @abc.abstractmethod
    def shape(self) -> tf.TensorShape:
        """The static shape of the computed tensor."""

    @property
    @abc.abstractmethod
    def dtype(self) -> tf.DType:
        """The dtype of the computed tensor."""

    @abc.abstractmethod
    def compute_tensor(self) -> tf.Tensor:
        """Computes the tensor."""

    def compute_with_dtype(self, dtype: tf.DType) -> tf.Tensor:
        """Computes the tensor and casts it to a float `dtype`. A subclass may fuse the two."""
        return tf.cast(self.compute_tensor(), dtype)


def materialize_deferred[T](structure: T) -> T:
    """Returns `structure` with each Deferred replaced by its computed tensor."""

    def compute_leaf(leaf: object) -> object:
        if isinstance(leaf, Deferred):
            return tf.ensure_shape(leaf.compute_tensor(), leaf.shape)
        return leaf

    return tf.nest.map_structure(compute_leaf, structure)
