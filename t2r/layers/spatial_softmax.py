"""Converts feature maps to keypoints."""

from collections.abc import Sequence
from typing import override

import keras
import numpy as np
import tensorflow as tf

from t2r.errors import T2RError
from t2r.layers.base_layer import Shape, register_layer


@register_layer
class SpatialSoftmax(keras.layers.Layer):
    """Returns the expected position of each channel's activation, as (x1, y1, x2, y2, ...).

    The input has the shape (batch, height, width, channels). x ranges from -1 at the left to 1 at
    the right, and y from -1 at the top to 1 at the bottom.
    """

    @override
    def call(self, feature_maps: tf.Tensor) -> tf.Tensor:
        _, height, width, channel_count = feature_maps.shape
        if height == width == 1:
            raise T2RError("SpatialSoftmax got 1x1 feature maps, so its output would be constant.")
        x, y = np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height))
        positions = tf.constant(np.stack([x.ravel(), y.ravel()], 1), tf.float32)
        logits = tf.reshape(tf.transpose(feature_maps, [0, 3, 1, 2]), [-1, height * width])
        keypoints = tf.nn.softmax(tf.cast(logits, tf.float32)) @ positions
        return tf.cast(tf.reshape(keypoints, [-1, 2 * channel_count]), feature_maps.dtype)

    @override
    def compute_output_shape(self, input_shape: Sequence[int]) -> Shape:
        return input_shape[0], 2 * input_shape[-1]
