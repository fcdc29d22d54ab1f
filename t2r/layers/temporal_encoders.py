"""Causal encoders from (batch, time, features) to (batch, time, width).

Padding follows the valid steps, so it does not affect their outputs.
"""

from typing import override

import keras
import numpy as np
import tensorflow as tf

from t2r.errors import T2RError, require_positive
from t2r.layers.base_layer import BaseLayer, Shape, register_layer

_CELL_CLASSES = {"gru": keras.layers.GRU, "lstm": keras.layers.LSTM}
_MASKED_LOGIT = -1e30  # Its softmax weight is exactly 0.
_QUERY_CHUNK_SIZE = 64


class _TemporalEncoder(BaseLayer):
    """Applies the layers of `self.stack` in order."""

    def __init__(self, width: int, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.width = width
        self.supports_masking = True

    @override
    def build(self, input_shape: Shape) -> None:
        if len(input_shape) != 3:
            name = type(self).__name__
            raise T2RError(f"{name} requires (batch, time, features), got {tuple(input_shape)}.")
        shape: Shape = (None, None, input_shape[-1])
        for layer in self.stack:
            layer.build(shape)
            shape = self.compute_output_shape(shape)

    @override
    def call(self, x: tf.Tensor) -> tf.Tensor:
        # The identity op drops any Keras mask, which is slow and unnecessary for a causal layer.
        x = tf.identity(tf.cast(x, self.compute_dtype))
        for layer in self.stack:
            x = layer(x)
        return x

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.width)


@register_layer
class RecurrentEncoder(_TemporalEncoder):
    """Stacked recurrent layers, from (batch, time, features) to (batch, time, width).

    Args:
        width: The size of each layer's state, and of the output.
        depth: The number of layers.
        cell: 'gru' or 'lstm'.
        dropout: The dropout rate of each layer's outputs.
        **kwargs: Arguments of `keras.layers.Layer`.
    """

    def __init__(
        self,
        width: int = 128,
        depth: int = 1,
        cell: str = "gru",
        dropout: float = 0,
        **kwargs: object,
    ) -> None:
        require_positive(width=width, depth=depth)
        if cell not in _CELL_CLASSES:
            raise T2RError(f"cell must be 'gru' or 'lstm', got {cell!r}.")
        super().__init__(width, **kwargs)
        self._record_config(width=width, depth=depth, cell=cell, dropout=dropout)
        self.stack = []
        for _ in range(depth):
            self.stack.append(_CELL_CLASSES[cell](width, return_sequences=True))
            if dropout:
                self.stack.append(keras.layers.Dropout(dropout))
        self._propagate_arguments()


@register_layer
class CausalAttentionEncoder(_TemporalEncoder):
    """A linear projection, followed by residual blocks of causal convolution and causal attention.

    It maps (batch, time, features) to (batch, time, width), for sequences of any length.

    Args:
        width: The size of every layer, and of the output.
        blocks: The number of blocks.
        heads: The number of attention heads, which must divide `width`.
        kernel_size: The number of time steps that a convolution spans, including the current step.
        dropout: The dropout rate of each residual branch.
        **kwargs: Arguments of `keras.layers.Layer`.
    """

    def __init__(
        self,
        width: int = 128,
        blocks: int = 2,
        heads: int = 4,
        kernel_size: int = 5,
        dropout: float = 0,
        **kwargs: object,
    ) -> None:
        sizes = {"width": width, "blocks": blocks, "heads": heads, "kernel_size": kernel_size}
        require_positive(**sizes)
        if width % heads:
            raise T2RError(f"width={width} must be divisible by heads={heads}.")
        super().__init__(width, **kwargs)
        self._record_config(**sizes, dropout=dropout)
        self.stack = [
            keras.layers.Dense(width),
            *(_Block(width, heads, kernel_size, dropout) for _ in range(blocks)),
            keras.layers.LayerNormalization(),
        ]
        self._propagate_arguments()


class _Block(keras.layers.Layer):
    """A pre-norm residual causal convolution, followed by pre-norm residual self-attention."""

    def __init__(self, width: int, head_count: int, kernel_size: int, dropout: float) -> None:
        super().__init__()
        self.head_count = head_count
        self.before_convolution = keras.layers.LayerNormalization()
        self.convolution = _CausalConvolution(width, kernel_size)
        self.after_convolution = keras.layers.Dense(width)
        self.before_attention = keras.layers.LayerNormalization()
        self.queries_keys_values = keras.layers.Dense(3 * width, use_bias=False)
        self.after_attention = keras.layers.Dense(width)
        self.dropout = keras.layers.Dropout(dropout) if dropout else keras.layers.Identity()

    @override
    def build(self, input_shape: Shape) -> None:
        for layer in vars(self).values():
            if isinstance(layer, keras.Layer):
                layer.build(input_shape)

    @override
    def call(self, x: tf.Tensor) -> tf.Tensor:
        x += self.dropout(self.after_convolution(self.convolution(self.before_convolution(x))))
        projections = self.queries_keys_values(self.before_attention(x))
        context = _compute_causal_attention(projections, self.head_count)
        return x + self.dropout(self.after_attention(context))


class _CausalConvolution(keras.layers.Layer):
    """A dense layer over the most recent steps. A convolution op would disable XLA on a CPU."""

    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.dense = keras.layers.Dense(width, "relu")

    @override
    def build(self, input_shape: tuple[int, ...]) -> None:
        self.dense.build((*input_shape[:-1], self.size * input_shape[-1]))

    @override
    def call(self, x: tf.Tensor) -> tf.Tensor:
        x = tf.pad(x, [[0, 0], [self.size - 1, 0], [0, 0]])
        windows = [x[:, start : start + 1 - self.size or None] for start in range(self.size)]
        return self.dense(tf.concat(windows, -1))


def _compute_causal_attention(projections: tf.Tensor, head_count: int) -> tf.Tensor:
    """Maps queries, keys and values, as (batch, time, 3 * width), to (batch, time, width)."""
    length = tf.shape(projections)[1]
    width = projections.shape[-1] // 3
    queries, keys, values = (
        tf.transpose(
            tf.reshape(tensor, [-1, length, head_count, width // head_count]), [0, 2, 1, 3]
        )
        for tensor in tf.split(projections, 3, -1)
    )
    queries *= (width // head_count) ** -0.5
    if chunk_count := (projections.shape[1] or 0) // _QUERY_CHUNK_SIZE:
        # Each chunk of queries omits the later keys, which saves up to half of the computation.
        edges = np.linspace(0, projections.shape[1], chunk_count + 1, dtype=int)
        contexts = [
            _attend_to_past(chunk, keys[:, :, :end], values[:, :, :end])
            for chunk, end in zip(tf.split(queries, np.diff(edges), 2), edges[1:], strict=True)
        ]
        context = tf.concat(contexts, 2)
    else:
        context = _attend_to_past(queries, keys, values)
    return tf.reshape(tf.transpose(context, [0, 2, 1, 3]), [-1, length, width])


def _attend_to_past(queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Attends from the last steps of `keys`, with a per-head linear distance penalty (ALiBi)."""
    positions = tf.cast(tf.range(tf.shape(keys)[2]), tf.float32)
    distances = tf.expand_dims(positions[-tf.shape(queries)[2] :], 1) - positions
    slopes = np.geomspace(1, 2**-8, keys.shape[1] + 1, dtype=np.float32)[1:, None, None]
    bias = tf.cast(tf.where(distances < 0, _MASKED_LOGIT, -distances) * slopes, keys.dtype)
    return tf.nn.softmax(tf.matmul(queries, keys, transpose_b=True) + bias) @ values
