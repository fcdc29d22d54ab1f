"""A small convolutional encoder that localizes objects in a camera image."""

from collections.abc import Sequence
from typing import override

import keras
import tensorflow as tf

from t2r.errors import T2RError
from t2r.layers.base_layer import BaseLayer, Shape, register_layer
from t2r.layers.normalization import ImageNormReLU
from t2r.layers.spatial_softmax import SpatialSoftmax


@register_layer
class SpatialSoftmaxTower(BaseLayer):
    """3x3 VALID convolutions and a 1x1 convolution, each with ImageNormReLU, then SpatialSoftmax.

    It accepts images with any value range, including uint8, and returns `2 * channels` coordinates.

    Args:
        channels: The number of output channels of every convolution.
        strides: The stride of each 3x3 convolution.
        **kwargs: Arguments of `keras.layers.Layer`.
    """

    def __init__(
        self, channels: int = 32, strides: Sequence[int] = (2, 2, 1, 1, 1), **kwargs: object
    ) -> None:
        super().__init__(**kwargs)
        self.channels, self.strides = channels, tuple(strides)
        self._record_config(channels=channels, strides=self.strides)
        self.convolutions = [
            keras.layers.Conv2D(channels, kernel_size, stride, use_bias=False)
            for kernel_size, stride in [*((3, stride) for stride in strides), (1, 1)]
        ]
        self.norms = [ImageNormReLU() for _ in self.convolutions]
        self.spatial_softmax = SpatialSoftmax()
        self._propagate_arguments()

    @override
    def build(self, input_shape: Sequence[int]) -> None:
        min_size = 2  # A final 1x1 feature map would give the same keypoints for every image.
        for stride in reversed(self.strides):
            min_size = (min_size - 1) * stride + 3
        if min(input_shape[1:3]) < min_size:
            raise T2RError(
                f"SpatialSoftmaxTower with strides={self.strides} requires images of at least "
                f"{min_size}x{min_size}, got {input_shape[1]}x{input_shape[2]}. "
                "Use fewer strides, such as (2, 1)."
            )
        for layer in self._list_layers():
            layer.build(input_shape)
            input_shape = layer.compute_output_shape(input_shape)

    @override
    def call(self, images: tf.Tensor) -> tf.Tensor:
        x = tf.cast(images, self.compute_dtype)
        x -= tf.reduce_mean(x, [1, 2, 3], keepdims=True)  # Centering speeds up convergence.
        for layer in self._list_layers():
            x = layer(x)
        return x

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], 2 * self.channels

    def _list_layers(self) -> list[keras.Layer]:
        pairs = zip(self.convolutions, self.norms, strict=True)
        return [*(layer for pair in pairs for layer in pair), self.spatial_softmax]
