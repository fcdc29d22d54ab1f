"""The steps of an ImagePreprocessor. Random steps apply only in the mode TRAIN."""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, override

import gin
import numpy as np
import tensorflow as tf

from t2r.errors import T2RError, require_positive

# Multiplies an RGB row vector to give luma and two chroma components.
_RGB_TO_YIQ = np.array(
    [[0.299, 0.587, 0.114], [0.5959, -0.2746, -0.3213], [0.2115, -0.5227, 0.3112]]
).T
_YIQ_TO_RGB = np.linalg.inv(_RGB_TO_YIQ)


@dataclass(frozen=True)
class SizedStep:
    """A crop or a resize, whose output has the (height, width) `size`."""

    size: Sequence[int]

    def __post_init__(self) -> None:
        height, width = [self.size] * 2 if isinstance(self.size, int) else self.size
        require_positive(height=height, width=width)
        object.__setattr__(self, "size", (height, width))


@gin.configurable
@dataclass(frozen=True)
class CenterCrop(SizedStep):
    """Crops the center of each image.

    Args:
        size: The output (height, width) in pixels, or one integer for a square.
    """


@gin.configurable
@dataclass(frozen=True)
class RandomCrop(SizedStep):
    """Crops at a uniformly random position in training, and at the center otherwise.

    Args:
        size: The output (height, width) in pixels, or one integer for a square.
    """


@gin.configurable
@dataclass(frozen=True)
class Resize(SizedStep):
    """Resizes color images bilinearly, and depth images and labels by nearest neighbor.

    Args:
        size: The output (height, width) in pixels, or one integer for a square.
    """


@gin.configurable
@dataclass(frozen=True)
class RandomFlip:
    """Flips images with probability 0.5 per axis. Other tensors, such as actions, are unchanged.

    Args:
        horizontal: Whether to flip left and right.
        vertical: Whether to flip top and bottom.
    """

    horizontal: bool = True
    vertical: bool = False


class ColorTransform(NamedTuple):
    """Per example, `pixel @ matrix + mean_pixel @ mean_matrix + offset`, for values in [0, 1]."""

    matrix: tf.Tensor
    mean_matrix: tf.Tensor
    offset: tf.Tensor

    def multiply_by(self, matrix: tf.Tensor) -> ColorTransform:
        """Returns the transform whose result is this one's, right-multiplied by `matrix`."""
        return ColorTransform(*(term @ matrix for term in self))


class ColorStep(abc.ABC):
    """A step that is affine in the pixel values, so that all such steps fuse into one pass."""

    @abc.abstractmethod
    def compose_transform(self, transform: ColorTransform, samples: tf.Tensor) -> ColorTransform:
        """Returns `transform` and then this step. `samples` is (batch, 1, 1), uniform in [0, 1)."""


@dataclass(frozen=True)
class _RandomFactorStep(ColorStep):
    lower: float = 0.5
    upper: float = 1.5

    def __post_init__(self) -> None:
        if not 0 <= self.lower <= self.upper:
            raise T2RError(f"Expected 0 <= lower <= upper, got {self}.")

    def _compute_factor(self, samples: tf.Tensor) -> tf.Tensor:
        return self.lower + (self.upper - self.lower) * samples


@gin.configurable
@dataclass(frozen=True)
class RandomBrightness(ColorStep):
    """Adds a random offset to all channels.

    Args:
        max_delta: The maximum absolute offset, as a fraction of the value range.
    """

    max_delta: float = 0.125

    @override
    def compose_transform(self, transform: ColorTransform, samples: tf.Tensor) -> ColorTransform:
        return transform._replace(offset=transform.offset + self.max_delta * (2 * samples - 1))


@gin.configurable
@dataclass(frozen=True)
class RandomContrast(_RandomFactorStep):
    """Scales each channel's deviation from its mean over the image by a random factor.

    Args:
        lower: The minimum factor, at least 0.
        upper: The maximum factor.
    """

    @override
    def compose_transform(self, transform: ColorTransform, samples: tf.Tensor) -> ColorTransform:
        factor = self._compute_factor(samples)
        mean_matrix = transform.mean_matrix + (1 - factor) * transform.matrix
        return ColorTransform(factor * transform.matrix, mean_matrix, transform.offset)


@gin.configurable
@dataclass(frozen=True)
class RandomSaturation(_RandomFactorStep):
    """Scales the chroma of each pixel by a random factor, and preserves its luma.

    Args:
        lower: The minimum factor, at least 0.
        upper: The maximum factor.
    """

    @override
    def compose_transform(self, transform: ColorTransform, samples: tf.Tensor) -> ColorTransform:
        return transform.multiply_by(_create_chroma_matrix(self._compute_factor(samples), 0))


@gin.configurable
@dataclass(frozen=True)
class RandomHue(ColorStep):
    """Rotates the chroma of each pixel by a random angle in the YIQ color space.

    Args:
        max_delta: The maximum absolute angle, as a fraction of 360 degrees.
    """

    max_delta: float = 0.05

    @override
    def compose_transform(self, transform: ColorTransform, samples: tf.Tensor) -> ColorTransform:
        angle = math.tau * self.max_delta * (2 * samples - 1)
        return transform.multiply_by(_create_chroma_matrix(tf.cos(angle), tf.sin(angle)))


@gin.configurable
@dataclass(frozen=True)
class GaussianNoise:
    """Adds independent Gaussian noise to each value of a color image.

    Args:
        stddev: The standard deviation, as a fraction of the value range.
    """

    stddev: float = 0.02


@gin.configurable
@dataclass(frozen=True)
class DepthNoise:
    """Adds multiplicative Gaussian noise to depth images. A depth of 0 is missing, and stays 0.

    Args:
        relative_stddev: The standard deviation, as a fraction of the depth.
        dropout: The probability that a pixel is set to 0.
    """

    relative_stddev: float = 0.01
    dropout: float = 0.0


ImageStep = SizedStep | RandomFlip | ColorStep | GaussianNoise | DepthNoise


def _create_chroma_matrix(cosine: tf.Tensor, sine: tf.Tensor) -> tf.Tensor:
    """Returns the RGB matrix that preserves luma, and multiplies chroma by `cosine + i * sine`."""
    luma, scaling, rotation = (
        tf.constant(_RGB_TO_YIQ @ matrix @ _YIQ_TO_RGB, tf.float32)
        for matrix in (np.diag([1, 0, 0]), np.diag([0, 1, 1]), [[0, 0, 0], [0, 0, 1], [0, -1, 0]])
    )
    return luma + cosine * scaling + sine * rotation
