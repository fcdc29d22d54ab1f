"""Derives the invertible map that Normalize applies to each dimension from its statistics."""

import dataclasses
from typing import Self

import numpy as np
import tensorflow as tf

from t2r.preprocessors.float64_ops import replace_dimensions
from t2r.preprocessors.statistics import Statistics

Ranks = tuple[float, float]

# A dimension is near-constant if its scale is below either limit. The ratio is to its magnitude.
_NEAR_CONSTANT_RATIO = 1e-3
_NEAR_CONSTANT_SCALE = 1e-4
# A near-constant feature stays linear for this fraction of its range beyond each end of that range.
_RANGE_MARGIN = 0.1
# Beyond that, and for a constant, one normalized unit is this fraction of the magnitude, or 1.
_DEVIATION_RATIO = 0.1
# A tail that would exceed _TAIL_LIMIT is compressed to the interval [_TAIL_START, _TAIL_END].
_TAIL_LIMIT, _TAIL_START, _TAIL_END = 10, 2, 3
_CONSTANT_RANGE_IN_EPSILONS = 4
_FORMAT_1_ROUNDING = 1e-6
_UNBOUNDED = float(np.finfo(np.float32).max)
_SIGNS = np.array([[-1], [1]])


@dataclasses.dataclass(frozen=True)
class Scaling:
    """Maps `x` to `(x - center) / scale`, and continues with a smaller slope beyond two bounds.

    Attributes:
        center: The value that maps to 0, with the shape (dimensions,).
        scale: The positive divisor, with the shape (dimensions,).
        is_constant: Which dimensions have one value in the training data.
        bounds: The lower and upper ends of the linear part, in normalized units: (2, dimensions).
        tail_slopes: The slopes below and above `bounds`, relative to the slope between them.
    """

    center: np.ndarray
    scale: np.ndarray
    is_constant: np.ndarray
    bounds: np.ndarray
    tail_slopes: np.ndarray

    @classmethod
    def from_statistics(
        cls,
        statistics: Statistics,
        ranks: Ranks | None,
        dtype: tf.DType,
        is_feature: bool,
        offset: np.ndarray,
    ) -> Self:
        """Returns the scaling of one tensor.

        Statistics cannot distinguish a small signal from sensor noise. A near-constant feature
        therefore keeps its full scale inside the training range, and is compressed outside it.

        Args:
            statistics: The statistics of the training data.
            ranks: The quantiles that map to -1 and 1, or None for mean 0 and standard deviation 1.
            dtype: The dtype of the data.
            is_feature: False for a label.
            offset: The value that an earlier preprocessor subtracted from each dimension.
        """
        if statistics.is_format_1:
            return cls._from_format_1(statistics, ranks, dtype)
        extremes = np.stack([statistics.min, statistics.max])
        value_range = statistics.max - statistics.min
        center, scale = statistics.mean, statistics.std
        if ranks:
            quantiles = statistics.estimate_quantiles(ranks)
            center, scale = _get_midpoint_and_radius(quantiles)
            # A dimension that rarely changes, such as a gripper's, has only noise between its
            # quantiles, and is scaled by its range. A signal with rare outliers varies there.
            magnitude = np.minimum(_get_magnitude(center + offset, scale), value_range)
            is_flat = scale <= _NEAR_CONSTANT_RATIO * magnitude
            center, scale = _get_midpoint_and_radius(np.where(is_flat, extremes, quantiles))

        epsilon = np.finfo(dtype.as_numpy_dtype).eps
        is_constant = value_range <= _CONSTANT_RANGE_IN_EPSILONS * epsilon * np.abs(center)
        is_constant |= scale == 0
        center = np.clip(center, *extremes)
        magnitude = _get_magnitude(center + offset, scale)
        deviation_scale = np.maximum(_DEVIATION_RATIO * magnitude, 1)
        scale = np.where(is_constant, deviation_scale, scale)

        distances = np.abs(extremes - center) / scale
        limits, slopes = np.full_like(distances, _UNBOUNDED), np.ones_like(distances)
        if ranks:
            is_long_tail = distances > _TAIL_LIMIT
            limits[is_long_tail] = _TAIL_START
            slopes[is_long_tail] = (_TAIL_END - _TAIL_START) / (
                distances[is_long_tail] - _TAIL_START
            )
        if is_feature:
            is_small = scale < np.maximum(_NEAR_CONSTANT_RATIO * magnitude, _NEAR_CONSTANT_SCALE)
            range_limits = distances + _RANGE_MARGIN * value_range / scale
            limits = np.where(is_small, np.minimum(limits, range_limits), limits)
            slopes = np.where(is_small, np.minimum(slopes, scale / deviation_scale), slopes)
        return cls(center, scale, is_constant, _SIGNS * limits, slopes)

    @classmethod
    def _from_format_1(cls, statistics: Statistics, ranks: Ranks | None, dtype: tf.DType) -> Self:
        """Returns the linear scaling that weights trained with statistics format 1 depend on."""
        center, scale = statistics.mean, statistics.std
        if ranks:
            low, high = statistics.estimate_quantiles(ranks)
            is_flat = high - low <= _FORMAT_1_ROUNDING * np.abs(high)
            ends = np.where(is_flat, [statistics.min, statistics.max], [low, high])
            center, scale = _get_midpoint_and_radius(ends)
        noise = _FORMAT_1_ROUNDING * np.abs(center) * (1e-9 if dtype == tf.float64 else 1)
        slopes = np.ones((2, len(center)))
        is_constant = statistics.min == statistics.max
        bounds = _SIGNS * _UNBOUNDED * slopes
        return cls(center, np.where(scale > noise, scale, 1), is_constant, bounds, slopes)

    def normalize(self, values: tf.Tensor) -> tf.Tensor:
        """Maps values from the units of the data to normalized units."""
        center, scale = (tf.constant(x, values.dtype) for x in (self.center, self.scale))
        return self._scale_tails((values - center) / scale, self.tail_slopes)

    def denormalize(self, values: tf.Tensor, restore_constants: bool) -> tf.Tensor:
        """Inverts `normalize`. With `restore_constants`, constant dimensions ignore `values`."""
        center, scale = (tf.constant(x, values.dtype) for x in (self.center, self.scale))
        values = self._scale_tails(values, 1 / self.tail_slopes) * scale + center
        if restore_constants and self.is_constant.any():
            # The LiteRT converter would fold a multiplication by 0 into an empty batch.
            return replace_dimensions(values, self.is_constant, self.center)
        return values

    def _scale_tails(self, values: tf.Tensor, slopes: np.ndarray) -> tf.Tensor:
        if (slopes == 1).all():
            return values
        low, high, low_slope, high_slope = (
            tf.constant(row, values.dtype) for row in (*self.bounds, *slopes)
        )
        clipped_values = tf.minimum(tf.maximum(values, low), high)
        excess = values - clipped_values
        return clipped_values + excess * tf.where(excess > 0, high_slope, low_slope)


def _get_midpoint_and_radius(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    low, high = ends
    return (low + high) / 2, (high - low) / 2


def _get_magnitude(center: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Returns each dimension's distance from 0, or the tensor's largest scale if that is larger."""
    return np.maximum(np.abs(center), scale.max())
