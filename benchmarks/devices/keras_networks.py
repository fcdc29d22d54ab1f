"""The networks in Keras, as a user of t2r would write them."""

from typing import Any

import keras
from keras import layers

from benchmarks import train_keras
from benchmarks.devices import tasks
from benchmarks.devices.tasks import Task
from t2r.layers import SpatialSoftmaxTower


def create_network(task: Task) -> keras.Model:
    """Returns the network of `task`, which takes unscaled inputs of `task.input_dtype`.

    No layer has an explicit dtype, so the run's `precision` applies to all of them.
    """
    if task.name == "resnet18":
        return _create_resnet18(task)
    if task.name == "transformer":
        return _create_transformer(task)
    return train_keras.create_network(task.name, SpatialSoftmaxTower)


def _create_resnet18(task: Task) -> keras.Model:
    images = keras.Input(task.input_shape, dtype=task.input_dtype)
    x = layers.Rescaling(1 / 255)(images)
    x = layers.ReLU()(_apply_normalized_convolution(x, 64, 7, 2))
    x = layers.MaxPooling2D(3, 2, "same")(x)
    for channel_count, stride in tasks.RESNET_BLOCKS:
        residual = layers.ReLU()(_apply_normalized_convolution(x, channel_count, 3, stride))
        residual = _apply_normalized_convolution(residual, channel_count, 3, 1)
        if stride > 1:
            x = _apply_normalized_convolution(x, channel_count, 1, stride)
        x = layers.ReLU()(layers.Add()([x, residual]))
    return keras.Model(images, layers.Dense(task.label_size)(layers.GlobalAveragePooling2D()(x)))


def _apply_normalized_convolution(x: Any, channel_count: int, kernel_size: int, stride: int) -> Any:
    x = layers.Conv2D(channel_count, kernel_size, stride, "same", use_bias=False)(x)
    norm = layers.BatchNormalization(momentum=tasks.BATCH_NORM_MOMENTUM, epsilon=tasks.NORM_EPSILON)
    return norm(x)


class _PositionEmbedding(layers.Layer):
    """Adds a learned vector to each token. Keras has no stock layer for this."""

    def build(self, input_shape: Any) -> None:
        initializer = keras.initializers.RandomNormal(stddev=0.02)
        self.positions = self.add_weight(input_shape[1:], initializer, name="positions")

    def call(self, tokens: Any) -> Any:
        return tokens + self.positions


def _create_transformer(task: Task) -> keras.Model:
    width, head_count = tasks.TRANSFORMER_WIDTH, tasks.TRANSFORMER_HEAD_COUNT
    tokens = keras.Input(task.input_shape)
    x = _PositionEmbedding()(layers.Dense(width)(tokens))
    for _ in range(tasks.TRANSFORMER_LAYER_COUNT):
        residual = layers.LayerNormalization(epsilon=tasks.NORM_EPSILON)(x)
        residual = layers.MultiHeadAttention(head_count, width // head_count)(residual, residual)
        x = layers.Add()([x, layers.Dropout(tasks.TRANSFORMER_DROPOUT_RATE)(residual)])
        residual = layers.LayerNormalization(epsilon=tasks.NORM_EPSILON)(x)
        residual = layers.Dense(width)(layers.Dense(tasks.TRANSFORMER_MLP_WIDTH, "gelu")(residual))
        x = layers.Add()([x, layers.Dropout(tasks.TRANSFORMER_DROPOUT_RATE)(residual)])
    return keras.Model(tokens, layers.Dense(task.label_size)(layers.GlobalAveragePooling1D()(x)))
