"""Single-pass, mergeable statistics with bounded memory use."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from t2r.preprocessors.quantile_sketch import QuantileSketch
from t2r.preprocessors.sketch_migration import migrate_sketches

_REPORTED_QUANTILES = (0.01, 0.25, 0.5, 0.75, 0.99)


class Statistics:
    """The moments, range and quantiles of each dimension of a tensor's last axis.

    Args:
        dimension_count: The size of the last axis.

    Attributes:
        count: The number of values in each dimension.
        mean: The mean of each dimension, as a float64 array.
        min: The minimum of each dimension.
        max: The maximum of each dimension.
    """

    def __init__(self, dimension_count: int) -> None:
        self.count = 0
        self.mean = np.zeros(dimension_count)
        self.min, self.max = np.full(dimension_count, np.inf), np.full(dimension_count, -np.inf)
        # The sum of the squared deviations from the mean.
        self._sum_of_squares = np.zeros(dimension_count)
        self._sketches = [QuantileSketch() for _ in range(dimension_count)]
        self._format_1_quantile_grid: np.ndarray | None = None

    @property
    def std(self) -> np.ndarray:
        """The population standard deviation of each dimension."""
        return np.sqrt(self._sum_of_squares / max(self.count, 1))

    @property
    def is_format_1(self) -> bool:
        """Whether they were stored in format 1, whose normalization trained weights depend on."""
        return self._format_1_quantile_grid is not None

    def estimate_quantiles(self, ranks: ArrayLike) -> np.ndarray:
        """Returns the estimated values at `ranks` in [0, 1], with the shape (ranks, dimensions)."""
        if self._format_1_quantile_grid is not None:
            return np.quantile(self._format_1_quantile_grid, np.asarray(ranks, float), 0)
        dimensions = zip(self._sketches, self.min, self.max, strict=True)
        return np.column_stack(
            [sketch.estimate_quantiles(ranks, low, high) for sketch, low, high in dimensions]
        )

    def add(self, rows: np.ndarray) -> None:
        """Adds finite values with the shape (row count, dimensions)."""
        if len(rows):
            columns = np.array(rows.T, np.float64, order="C")
            mean = columns.mean(1)
            sum_of_squares = np.square(columns - mean[:, None]).sum(1)
            self._add_moments(len(rows), mean, sum_of_squares, columns.min(1), columns.max(1))
            for sketch, column in zip(self._sketches, columns, strict=True):
                sketch.add_values(column)

    def merge(self, other: Statistics) -> None:
        """Adds the values that `other` summarizes."""
        if other.count:
            self._add_moments(other.count, other.mean, other._sum_of_squares, other.min, other.max)
            for sketch, other_sketch in zip(self._sketches, other._sketches, strict=True):
                sketch.merge(other_sketch)

    def to_json(self) -> dict[str, Any]:
        """Returns the human-readable values, and each dimension's `centroids` for `from_json`."""
        quantile_rows = self.estimate_quantiles(_REPORTED_QUANTILES).tolist()
        return {
            "count": self.count,
            **{name: getattr(self, name).tolist() for name in ("mean", "std", "min", "max")},
            "quantiles": dict(zip(map(str, _REPORTED_QUANTILES), quantile_rows, strict=True)),
            "centroids": [sketch.encode() for sketch in self._sketches],
        }

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        """Inverts `to_json`. An entry of format 1 has `sketches` instead of `centroids`.

        Raises:
            ValueError: `entry` is corrupt.
        """
        statistics = cls(len(entry["mean"]))
        statistics.count = entry["count"]
        arrays = [np.array(entry[name], np.float64) for name in ("mean", "min", "max", "std")]
        statistics.mean, statistics.min, statistics.max, std = arrays
        statistics._sum_of_squares = np.square(std) * statistics.count
        if "sketches" in entry:
            sketches, statistics._format_1_quantile_grid = migrate_sketches(entry["sketches"])
        else:
            sketches = [QuantileSketch.decode(text) for text in entry["centroids"]]
        statistics._sketches = sketches
        if len(lengths := {len(sketches), *map(len, arrays)}) > 1:
            raise ValueError(f"expected lists of equal length, got the lengths {sorted(lengths)}")
        if np.isnan(arrays).any():
            raise ValueError("mean, std, min or max contains null or NaN")
        return statistics

    def _add_moments(
        self,
        row_count: int,
        mean: np.ndarray,
        square_sum: ArrayLike,
        low: ArrayLike,
        high: ArrayLike,
    ) -> None:
        self._format_1_quantile_grid = None
        total_count = self.count + row_count
        mean_difference = mean - self.mean
        correction = np.square(mean_difference) * (self.count * row_count / total_count)
        self._sum_of_squares = np.add(self._sum_of_squares, square_sum) + correction
        self.mean = self.mean + mean_difference * (row_count / total_count)
        self.count = total_count
        self.min, self.max = np.minimum(self.min, low), np.maximum(self.max, high)
