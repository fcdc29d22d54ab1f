"""Trains Keras's BatchNormalization with TensorFlow's fused kernel.

Keras 3 implements it with about 12 float32 ops, each of which reads all activations.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator

import keras
import tensorflow as tf

from t2r.patching import patch_attribute

_MIN_EPSILON = 1.001e-5  # The fused op clamps epsilon to this minimum.


@contextlib.contextmanager
def fuse_batch_norms(layers: Iterable[keras.Layer]) -> Iterator[None]:
    """Patches each compatible BatchNormalization in `layers`, for functions traced inside."""
    with contextlib.ExitStack() as stack:
        for layer in layers:
            is_standard = type(layer) is keras.layers.BatchNormalization and not layer.renorm
            if is_standard and layer.axis in (-1, 3) and layer.epsilon >= _MIN_EPSILON:
                call_fn = functools.partial(_call_fused_kernel, layer)
                stack.enter_context(patch_attribute(layer, "call", call_fn))
        yield


def _call_fused_kernel(
    layer: keras.layers.BatchNormalization,
    inputs: tf.Tensor,
    training: bool | None = None,
    mask: tf.Tensor | None = None,
) -> tf.Tensor:
    is_fusable = inputs.shape.rank == 4 and mask is None and layer.variable_dtype == "float32"
    if not (training and layer.trainable and is_fusable):
        return type(layer).call(layer, inputs, training=training, mask=mask)
    channel_shape = inputs.shape[-1:]
    outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(
        tf.cast(inputs, layer.compute_dtype),
        layer.gamma if layer.scale else tf.ones(channel_shape),
        layer.beta if layer.center else tf.zeros(channel_shape),
        epsilon=layer.epsilon,
    )
    sample_count = tf.cast(tf.reduce_prod(tf.shape(inputs)[:-1]), tf.float32)
    variance *= (sample_count - 1) / sample_count  # Keras has no Bessel's correction.
    for average, value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        average.assign(average * layer.momentum + value * (1 - layer.momentum))
    return outputs
