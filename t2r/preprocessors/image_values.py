"""Transforms pixel values: color augmentation, noise and dtype conversion."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import tensorflow as tf

from t2r.preprocessors.deferred import Deferred
from t2r.preprocessors.image_steps import ColorStep, ColorTransform, DepthNoise, GaussianNoise

# Contrast needs only an approximate mean, so each axis is subsampled to about this many pixels.
_MEAN_SAMPLE_SIZE = 64


def augment_color(
    images: tf.Tensor,
    steps: Sequence[object],
    color_seed: tf.Tensor | None,
    noise_seed: tf.Tensor | None,
    dtype: tf.DType,
) -> tf.Tensor | Deferred:
    """Applies the color and noise steps, if there are seeds, and converts to `dtype`.

    `images` has values in [0, 255]. An integer result has that range, and a float result [0, 1].
    """
    color_steps = [step for step in steps if isinstance(step, ColorStep)]
    noise_stddevs = [step.stddev for step in steps if isinstance(step, GaussianNoise)]
    max_value = 255.0 if dtype.is_integer else 1.0
    if color_seed is None or not (color_steps or noise_stddevs):
        return _convert_dtype(images, dtype, max_value / 255)

    batch_size = tf.shape(images)[0]
    identity = tf.eye(3, batch_shape=[batch_size])
    transform = ColorTransform(identity, tf.zeros_like(identity), tf.zeros([batch_size, 1, 3]))
    for index, step in enumerate(color_steps):
        seed = tf.random.fold_in(color_seed, index)
        transform = step.compose_transform(
            transform, tf.random.stateless_uniform([batch_size, 1, 1], seed)
        )
    matrix, mean_matrix, offset = _broadcast_transform(transform, images.shape)
    y_step, x_step = (max((size or 0) // _MEAN_SAMPLE_SIZE, 1) for size in images.shape[-3:-1])
    pixels = tf.cast(images[..., y_step // 2 :: y_step, x_step // 2 :: x_step, :], tf.float32)
    offset += tf.reduce_mean(pixels, [-3, -2])[..., None, :] / 255 @ mean_matrix
    offset = offset[..., None, :, :]
    for index, stddev in enumerate(noise_stddevs):
        noise = tf.random.stateless_normal(tf.shape(images), tf.random.fold_in(noise_seed, index))
        offset += stddev * noise
    return _AugmentedImages(images, matrix * (max_value / 255), offset * max_value, dtype)


@dataclass(frozen=True)
class _AugmentedImages(Deferred):
    """Defers the color transform, so that a cast to bfloat16 needs no float32 copy of the batch."""

    images: tf.Tensor
    matrix: tf.Tensor
    offset: tf.Tensor
    dtype: tf.DType = tf.float32

    @property
    @override
    def shape(self) -> tf.TensorShape:
        return self.images.shape

    @override
    def compute_tensor(self) -> tf.Tensor:
        return self.compute_with_dtype(self.dtype)

    @override
    def compute_with_dtype(self, dtype: tf.DType) -> tf.Tensor:
        is_static = self.shape[1:].is_fully_defined()
        transform_pixels = _transform_pixels_with_xla if is_static else _transform_pixels
        return transform_pixels(self.images, self.matrix, self.offset, dtype)


def augment_depth(
    depth: tf.Tensor, steps: Sequence[object], seed: tf.Tensor | None, dtype: tf.DType, scale: float
) -> tf.Tensor:
    """Applies DepthNoise if there is a seed, and converts to `dtype`. Floats are scaled."""
    for index, step in enumerate(steps):
        if isinstance(step, DepthNoise) and seed is not None:
            noise_seed, dropout_seed = tf.unstack(tf.random.split(tf.random.fold_in(seed, index)))
            noise = tf.random.stateless_normal(tf.shape(depth), noise_seed, 0, step.relative_stddev)
            is_kept = tf.random.stateless_uniform(tf.shape(depth), dropout_seed) >= step.dropout
            depth = tf.where(is_kept, tf.cast(depth, tf.float32) * tf.maximum(1 + noise, 0), 0)
    return _convert_dtype(depth, dtype, 1 if dtype.is_integer else scale)


def _convert_dtype(images: tf.Tensor, dtype: tf.DType, scale: float) -> tf.Tensor:
    if scale != 1:
        images = tf.cast(images, tf.float32) * scale
    if dtype.is_integer and images.dtype.is_floating:
        return tf.saturate_cast(tf.round(images), dtype)
    return tf.cast(images, dtype)


def _broadcast_transform(transform: ColorTransform, shape: tf.TensorShape) -> list[tf.Tensor]:
    """Adapts the RGB terms to grayscale or RGBA, and inserts the frame axes of `shape`."""
    terms = list(transform)
    if shape[-1] == 1:
        terms = [tf.reduce_sum(term[..., :1], 1, keepdims=True) for term in terms]
    if shape[-1] == 4:  # The alpha channel is unchanged.
        terms = [tf.pad(term, [[0, 0], [0, int(term.shape[1] == 3)], [0, 1]]) for term in terms]
        terms[0] += tf.linalg.diag([0.0, 0, 0, 1])
    frame_axes = [tf.newaxis] * (shape.rank - 4)
    return [term[:, *frame_axes] for term in terms]


def _transform_pixels(
    images: tf.Tensor, matrix: tf.Tensor, offset: tf.Tensor, dtype: tf.DType
) -> tf.Tensor:
    pixels = tf.cast(images, tf.float32)
    result = offset
    for index in range(images.shape[-1]):
        result += pixels[..., index : index + 1] * matrix[..., None, index : index + 1, :]
    result = tf.clip_by_value(result, 0, 255 if dtype.is_integer else 1)
    return tf.cast(result + 0.5 if dtype.is_integer else result, dtype)


_transform_pixels_with_xla = tf.function(_transform_pixels, autograph=False, jit_compile=True)
