"""Equivalents of the ops that XLA cannot lower, or computes differently."""

import contextlib
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from t2r.models.core.op_observer import observe_ops
from t2r.training.executors.random_substitutes import draw_normal, draw_uniform

RANDOM_SUBSTITUTES = {
    "StatelessRandomUniformV2": draw_uniform,
    "StatelessRandomNormalV2": draw_normal,
}


def substitute_ops(includes_random: bool) -> contextlib.AbstractContextManager[None]:
    """Returns a context that replaces such ops while tracing, if their shapes are static.

    Args:
        includes_random: Whether to also replace the ops in RANDOM_SUBSTITUTES.
    """
    substitutes = {"ResizeNearestNeighborGrad": _sum_resized_gradients}
    if includes_random:
        substitutes |= RANDOM_SUBSTITUTES

    def substitute_op(
        op_type: str, inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor]
    ) -> list[tf.Tensor] | None:
        if op_type not in substitutes or tf.executing_eagerly():
            return None
        if not (inputs[0].shape.is_fully_defined() and outputs[0].shape.is_fully_defined()):
            return None
        result = substitutes[op_type](outputs[0].op)
        return None if result is None else [result]

    return observe_ops(substitute_op)


def _sum_resized_gradients(op: tf.Operation) -> tf.Tensor:
    """Replaces ResizeNearestNeighborGrad, which only TensorFlow's TPU build can lower."""
    gradients = op.inputs[0]
    input_shape = op.outputs[0].shape
    options = {name: op.get_attr(name) for name in ("align_corners", "half_pixel_centers")}
    selectors = []
    for axis in (1, 2):
        with tf.init_scope():
            indices = tf.raw_ops.ResizeNearestNeighbor(
                images=np.arange(input_shape[axis], dtype=np.int32).reshape(1, -1, 1, 1),
                size=[gradients.shape[axis], 1],
                **options,
            )
        selectors.append(tf.one_hot(np.ravel(indices), input_shape[axis], dtype=gradients.dtype))
    row_sums = tf.einsum("bhwc,hy->bywc", gradients, selectors[0])
    return tf.einsum("bhwc,wx->bhxc", row_sums, selectors[1])
