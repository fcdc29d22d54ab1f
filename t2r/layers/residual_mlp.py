"""The default encoder for vectors."""

from typing import override

import keras
import tensorflow as tf

from t2r.errors import require_positive
from t2r.layers.base_layer import BaseLayer, Shape, register_layer


@register_layer
class ResidualMLP(BaseLayer):
    """A linear projection, followed by pre-norm residual blocks of two dense layers each.

    Args:
        width: The size of every layer, and of the output.
        blocks: The number of residual blocks.
        dropout: The dropout rate of the hidden activations of each block.
        **kwargs: Arguments of `keras.layers.Layer`.
    """

    def __init__(
        self, width: int = 256, blocks: int = 3, dropout: float = 0, **kwargs: object
    ) -> None:
        super().__init__(**kwargs)
        require_positive(width=width, blocks=blocks)
        self._record_config(width=width, blocks=blocks, dropout=dropout)
        self.width = width
        self.projection = keras.layers.Dense(width)
        self.blocks = [_create_block(width, dropout) for _ in range(blocks)]
        self.norm = keras.layers.LayerNormalization()
        self._propagate_arguments()

    @override
    def build(self, input_shape: Shape) -> None:
        self.projection.build(input_shape)
        for layer in (*self.blocks, self.norm):
            layer.build(self.compute_output_shape((None, *input_shape[1:])))

    @override
    def call(self, x: tf.Tensor) -> tf.Tensor:
        x = self.projection(x)
        for block in self.blocks:
            x += block(x)
        return self.norm(x)

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.width)


def _create_block(width: int, dropout: float) -> keras.Sequential:
    layers = [keras.layers.LayerNormalization(), keras.layers.Dense(width, "silu")]
    if dropout > 0:
        layers.append(keras.layers.Dropout(dropout))
    return keras.Sequential([*layers, keras.layers.Dense(width)])
