"""A small critic for the reaching task, and QT-Opt's network for grasping."""

from typing import Any, override

import gin
import keras
import tensorflow as tf

from t2r.models import CriticModel
from t2r.modes import ModeKeys
from t2r.specs import ExtendedTensorSpec, TensorSpecStruct

_layers = keras.layers


@gin.configurable
class ReachCritic(CriticModel):
    """A Q-network for `t2r/Reach-v0`. Most layers encode the state, so scoring actions is fast.

    Args:
        width: The width of the hidden layers.
        **kwargs: Arguments of `CriticModel`.
    """

    def __init__(self, width: int = 128, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        dense = _layers.Dense
        self.encoder = keras.Sequential(
            [dense(width, "relu"), dense(width, "relu"), dense(width // 2)]
        )
        self.action_encoder = dense(width // 2, use_bias=False)
        self.head = keras.Sequential([_layers.ReLU(), dense(width // 2, "relu"), dense(1)])

    @override
    def get_state_specification(self) -> dict[str, ExtendedTensorSpec]:
        return {"state": ExtendedTensorSpec((8,))}

    @override
    def get_action_specification(self) -> ExtendedTensorSpec:
        return ExtendedTensorSpec((2,))

    @override
    def encode_state(self, state: TensorSpecStruct, mode: ModeKeys) -> tf.Tensor:
        return self.encoder(state.state)

    @override
    def q_func(self, state: tf.Tensor, action: tf.Tensor, mode: ModeKeys) -> tf.Tensor:
        return self.head(state + tf.cast(self.action_encoder(action), state.dtype))


@gin.configurable
class GraspingCritic(CriticModel):
    """The QT-Opt grasping network of Kalashnikov et al. 2018.

    The state is a camera image, the gripper's closed flag and its height. An action is a
    translation, the sine and cosine of a rotation, two gripper commands and a termination flag.

    Args:
        image_size: The height and width of the image.
        **kwargs: Arguments of `CriticModel`.
    """

    def __init__(self, image_size: int = 472, **kwargs: Any) -> None:
        super().__init__(**{"q_is_logit": True, **kwargs})
        self._image_size = image_size
        self.image_encoder = keras.Sequential(
            [
                *_create_conv_blocks(1, 6, strides=2),
                _create_max_pool(3),
                *_create_conv_blocks(6, 5),
                _create_max_pool(3),
            ]
        )
        self.action_encoder = keras.Sequential(
            [*_create_dense_block(256), *_create_dense_block(64)]
        )
        self.head = keras.Sequential(
            [
                *_create_conv_blocks(6, 3),
                _create_max_pool(2),
                *_create_conv_blocks(3, 3, padding="valid"),
                _layers.Flatten(),
                *_create_dense_block(64),
                *_create_dense_block(64),
                _layers.Dense(1),
            ]
        )

    @override
    def get_state_specification(self) -> dict[str, ExtendedTensorSpec]:
        image = ExtendedTensorSpec((self._image_size, self._image_size, 3))
        return {"image": image, "gripper": ExtendedTensorSpec((2,))}

    @override
    def get_action_specification(self) -> ExtendedTensorSpec:
        return ExtendedTensorSpec((8,))

    @override
    def encode_state(self, state: TensorSpecStruct, mode: ModeKeys) -> dict[str, tf.Tensor]:
        return {"feature_maps": self.image_encoder(state.image), "gripper": state.gripper}

    @override
    def q_func(self, state: dict[str, tf.Tensor], action: tf.Tensor, mode: ModeKeys) -> tf.Tensor:
        action_embedding = self.action_encoder(tf.concat([action, state["gripper"]], 1))
        feature_maps = tf.cast(state["feature_maps"], action_embedding.dtype)
        return self.head(feature_maps + action_embedding[:, None, None])


def _create_conv_blocks(
    block_count: int, kernel_size: int, strides: int = 1, padding: str = "same"
) -> list[keras.Layer]:
    convolutions = [
        _layers.Conv2D(64, kernel_size, strides, padding, use_bias=False)
        for _ in range(block_count)
    ]
    return [layer for convolution in convolutions for layer in _add_norm_and_relu(convolution)]


def _create_dense_block(width: int) -> list[keras.Layer]:
    return _add_norm_and_relu(_layers.Dense(width, use_bias=False))


def _add_norm_and_relu(layer: keras.Layer) -> list[keras.Layer]:
    return [layer, _layers.BatchNormalization(), _layers.ReLU()]


def _create_max_pool(pool_size: int) -> keras.Layer:
    return _layers.MaxPool2D(pool_size, padding="same")
