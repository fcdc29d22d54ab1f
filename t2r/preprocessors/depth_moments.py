"""Provides the offset and scale of depth images, which per-image normalization removes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import tensorflow as tf

from t2r.modes import ModeKeys
from t2r.preprocessors.abstract_preprocessor import Batch, Labels
from t2r.preprocessors.deferred import materialize_deferred
from t2r.preprocessors.normalization import Normalize
from t2r.preprocessors.spec_transformation_preprocessor import SpecTransformationPreprocessor
from t2r.specs import ExtendedTensorSpec, TensorSpecStruct

MOMENT_COUNT = 2


def has_depth_channel(spec: ExtendedTensorSpec) -> bool:
    """Returns whether the last channel of a stored image may be depth: it is not RGB or RGBA."""
    channel_count = spec.shape[-1]
    return channel_count == 1 or (channel_count == 4 and spec.dtype != tf.uint8)


def get_moments_key(image_key: str) -> str:
    """Returns the key of the feature that contains the moments of `image_key`."""
    return f"{image_key}_depth_moments"


@dataclass(eq=False, repr=False, kw_only=True)
class DepthMoments(SpecTransformationPreprocessor):
    """Adds the mean and standard deviation of the nonzero pixels of each image's last channel.

    Args:
        keys: The image keys. The model declares `get_moments_key(key)` with the shape (..., 2).
    """

    keys: Sequence[str]

    is_example_wise = True
    _accepts_deferred = True

    @override
    def get_accessed_paths(self) -> set[str]:
        return {f"features/{name}" for key in self.keys for name in (key, get_moments_key(key))}

    @override
    def _transform_in_feature_specification(self, specs: TensorSpecStruct) -> TensorSpecStruct:
        for key in self.keys:
            specs.pop(get_moments_key(key), None)
        return specs

    @override
    def _preprocess_fn(self, features: TensorSpecStruct, labels: Labels, mode: ModeKeys) -> Batch:
        for key in self.keys:
            features[key] = images = tf.convert_to_tensor(materialize_deferred(features[key]))
            depth = tf.reshape(images, [-1, *images.shape[-3:]])[..., -1:]
            is_valid = tf.cast(depth != 0, depth.dtype)
            weights = is_valid / tf.maximum(_sum_pixels(is_valid), 1)
            mean = _sum_pixels(depth * weights)
            std = tf.sqrt(_sum_pixels(tf.square(depth - mean) * weights))
            shape = [-1, *images.shape[1:-3], MOMENT_COUNT]
            features[get_moments_key(key)] = tf.reshape(tf.concat([mean, std], -1), shape)
        return features, labels


class NormalizeDepthMoments(Normalize):
    """Normalizes the moments, or outputs zeros for a run that was trained without them."""

    has_optional_statistics = True

    @override
    def _transform_values(self, values: tf.Tensor, path: str) -> tf.Tensor:
        if path in self.omitted_paths:
            return tf.zeros_like(values)
        return super()._transform_values(values, path)


def _sum_pixels(images: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(images, [1, 2], keepdims=True)
