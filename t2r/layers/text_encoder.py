"""A small encoder for language instructions."""

from typing import override

import keras
import tensorflow as tf

from t2r.layers.base_layer import BaseLayer, Shape
from t2r.text import PADDING_ID


@keras.saving.register_keras_serializable("t2r")
class TextEncoder(BaseLayer):
    """Maps padded token ids (batch, length) to an embedding (batch, width).

    It adds token and position embeddings, applies a convolution, and averages over the tokens.

    Args:
        vocabulary_size: The number of token ids, including padding.
        width: The size of the embeddings.
        **kwargs: Arguments of `keras.layers.Layer`.
    """

    def __init__(self, vocabulary_size: int, width: int = 64, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self._record_config(vocabulary_size=vocabulary_size, width=width)
        self.embedding = keras.layers.Embedding(vocabulary_size, width)
        self.mixer = keras.layers.Conv1D(width, 5, padding="same", activation="relu")
        self.norm = keras.layers.LayerNormalization(epsilon=1e-6)
        self._propagate_arguments()

    @override
    def build(self, input_shape: Shape) -> None:
        shape = input_shape[1], self.embedding.output_dim
        # The position embeddings. The attribute name is a checkpoint key.
        self.places = self.add_weight(shape=shape, initializer="uniform", name="places")
        self.embedding.build(input_shape)
        self.mixer.build((None, *shape))
        self.norm.build((None, shape[1]))

    @override
    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        mask = tf.cast(tokens != PADDING_ID, self.compute_dtype)[..., None]
        activations = self.mixer((self.embedding(tokens) + self.places) * mask) * mask
        return self.norm(tf.reduce_sum(activations, 1) / tf.maximum(tf.reduce_sum(mask, 1), 1))
