"""Residual networks (He et al. 2016) with feature-wise linear modulation (Perez et al. 2018)."""

import math
from collections.abc import Sequence
from typing import override

import keras
import tensorflow as tf

from t2r.errors import T2RError, require_positive
from t2r.layers.base_layer import BaseLayer, Shape, register_layer
from t2r.layers.spatial_softmax import SpatialSoftmax

# The convolutions of a block, as (kernel size, multiple of the stage's width).
_BASIC_BLOCK = ((3, 1), (3, 1))
_BOTTLENECK_BLOCK = ((1, 1), (3, 1), (1, 4))
_STAGE_SIZES_BY_DEPTH = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}
_MAX_NORM_GROUPS = 32


@register_layer
class FilmResNet(BaseLayer):
    """A ResNet encoder for images in [0, 1], whose channels a condition vector can modulate.

    Args:
        depth: The number of layers: 18, 34 or 50.
        width: The number of channels in the first stage. Each later stage doubles it.
        norm: 'batch', or 'group', recommended for small batches and weight averaging.
        pooling: 'average', or 'spatial_softmax', which preserves positions.
        **kwargs: Arguments of `keras.layers.Layer`.
    """

    def __init__(
        self,
        depth: int = 18,
        width: int = 64,
        norm: str = "batch",
        pooling: str = "average",
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(width=width)
        if depth not in _STAGE_SIZES_BY_DEPTH:
            raise T2RError(f"depth must be 18, 34 or 50, got {depth!r}.")
        if norm not in ("batch", "group"):
            raise T2RError(f"norm must be 'batch' or 'group', got {norm!r}.")
        if pooling not in ("average", "spatial_softmax"):
            raise T2RError(f"pooling must be 'average' or 'spatial_softmax', got {pooling!r}.")
        self._record_config(depth=depth, width=width, norm=norm, pooling=pooling)
        convolutions = _BOTTLENECK_BLOCK if depth == 50 else _BASIC_BLOCK
        self.stem = NormalizedConvolution(width, 7, 2, norm)
        self.blocks = [
            ResidualBlock(width * 2**stage, convolutions, 2 if stage and not index else 1, norm)
            for stage, block_count in enumerate(_STAGE_SIZES_BY_DEPTH[depth])
            for index in range(block_count)
        ]
        self.pool = keras.layers.GlobalAvgPool2D() if pooling == "average" else SpatialSoftmax()
        self._propagate_arguments()

    def build(self, images_shape: Shape) -> None:
        """Is a no-op: the sublayers are built by their first call."""

    def call(self, images: tf.Tensor, condition: tf.Tensor | None = None) -> tf.Tensor:
        """Returns an embedding with the shape (batch, n).

        Args:
            images: Values in [0, 1], with the shape (batch, height, width, channels).
            condition: A (batch, m) tensor that scales and shifts the channels of each block.
        """
        x = tf.nn.relu(self.stem(2 * tf.cast(images, self.compute_dtype) - 1))
        x = tf.nn.max_pool2d(x, 3, 2, "SAME")
        for block in self.blocks:
            x = block(x, condition)
        return self.pool(x)


# These classes are public because Keras derives a name scope from the class name, and a name scope
# cannot start with an underscore.
class NormalizedConvolution(keras.layers.Layer):
    """A convolution without bias, followed by batch or group normalization."""

    def __init__(self, channels: int, kernel_size: int, stride: int, norm: str) -> None:
        super().__init__()
        self.convolution = keras.layers.Conv2D(
            channels, kernel_size, stride, "same", use_bias=False, kernel_initializer="he_normal"
        )
        if norm == "batch":
            self.norm = keras.layers.BatchNormalization(momentum=0.9)
        else:
            group_count = math.gcd(max(channels // 8, 1), channels, _MAX_NORM_GROUPS)
            self.norm = keras.layers.GroupNormalization(group_count)

    @override
    def build(self, input_shape: Shape) -> None:
        self.convolution.build(input_shape)
        self.norm.build(self.convolution.compute_output_shape(input_shape))

    @override
    def call(self, x: tf.Tensor) -> tf.Tensor:
        return self.norm(self.convolution(x))


class ResidualBlock(keras.layers.Layer):
    """A residual block with FiLM on its residual branch. The first 3x3 convolution is strided."""

    def __init__(
        self, width: int, convolutions: Sequence[tuple[int, int]], stride: int, norm: str
    ) -> None:
        super().__init__()
        stride_index = [size for size, _ in convolutions].index(3)
        self.convolutions = [
            NormalizedConvolution(
                width * factor, size, stride if index == stride_index else 1, norm
            )
            for index, (size, factor) in enumerate(convolutions)
        ]
        self._channels = width * convolutions[-1][1]
        self._stride = stride
        self.shortcut = NormalizedConvolution(self._channels, 1, stride, norm)
        self.film = keras.layers.Dense(2 * self._channels, kernel_initializer="zeros")

    def build(self, x_shape: Shape) -> None:
        """Is a no-op, so that `shortcut` and `film` have variables only if a call uses them."""

    @override
    def call(self, x: tf.Tensor, condition: tf.Tensor | None) -> tf.Tensor:
        residual = self.convolutions[0](x)
        for convolution in self.convolutions[1:]:
            residual = convolution(tf.nn.relu(residual))
        if condition is not None:
            scale, shift = tf.split(self.film(condition)[:, None, None], 2, -1)
            residual = residual * (1 + scale) + shift
        has_same_shape = self._stride == 1 and x.shape[-1] == self._channels
        return tf.nn.relu(residual + (x if has_same_shape else self.shortcut(x)))
