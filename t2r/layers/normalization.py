"""Normalization that is independent of the other examples in the batch."""

from collections.abc import Callable
from typing import override

import tensorflow as tf

from t2r.layers.base_layer import BaseLayer, Shape, register_layer
from t2r.layers.custom_gradients import call_with_custom_gradient


@register_layer
class ImageNormReLU(BaseLayer):
    """Normalizes each image over height, width and channels, scales each channel, and applies ReLU.

    It equals `GroupNormalization(groups=1)` and then ReLU, with fewer passes over the activations.

    Args:
        epsilon: The value that is added to the variance.
        **kwargs: Arguments of `keras.layers.Layer`.
    """

    def __init__(self, epsilon: float = 1e-5, **kwargs: object) -> None:
        super().__init__(**{"autocast": False, **kwargs})  # The moments require float32.
        self.epsilon = epsilon
        self._record_config(epsilon=epsilon)

    @override
    def build(self, input_shape: Shape) -> None:
        self.gamma = self.add_weight(shape=input_shape[-1:], initializer="ones", name="gamma")
        self.beta = self.add_weight(shape=input_shape[-1:], initializer="zeros", name="beta")

    @override
    def call(self, images: tf.Tensor) -> tf.Tensor:
        inputs = [tf.cast(value, self.variable_dtype) for value in (images, self.gamma, self.beta)]
        outputs = call_with_custom_gradient(self._compute_outputs, *inputs)
        return tf.cast(outputs, self.compute_dtype)

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def _compute_outputs(
        self, x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor
    ) -> tuple[tf.Tensor, Callable[..., object]]:
        """Returns the outputs and their gradient function."""
        deviations = x - tf.reduce_mean(x, [1, 2, 3], keepdims=True)
        variance = tf.reduce_mean(tf.square(deviations), [1, 2, 3], keepdims=True)
        inverse_std = tf.math.rsqrt(variance + self.epsilon)
        y = tf.nn.relu(tf.nn.bias_add(deviations * (inverse_std * gamma), beta))

        def compute_gradients(dy: tf.Tensor) -> tuple[tf.Tensor, ...]:
            # Only two sums run over all pixels. The other terms are derived from those sums.
            dy = tf.raw_ops.ReluGrad(gradients=dy, features=y)
            d_beta = tf.reduce_sum(dy, [1, 2], keepdims=True)
            d_gamma = tf.reduce_sum(dy * deviations, [1, 2], keepdims=True) * inverse_std
            scale = inverse_std / tf.cast(tf.reduce_prod(tf.shape(x)[1:]), x.dtype)
            shift = tf.reduce_sum(d_beta * gamma, -1, keepdims=True) * scale
            slope = tf.reduce_sum(d_gamma * gamma, -1, keepdims=True) * scale * inverse_std
            dx = dy * (inverse_std * gamma) - (deviations * slope + shift)
            return dx, tf.reduce_sum(d_gamma, [0, 1, 2]), tf.reduce_sum(d_beta, [0, 1, 2])

        return y, compute_gradients
