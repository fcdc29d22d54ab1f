"""Migrates the quantile sketches of statistics format 1.

Format 1 stores Apache DataSketches t-digests, in serial version 1. A model trained with such
digests depends on their exact quantiles, which were linear between 2,001 evenly spaced ranks.
Even a rounding error in a bin edge would move all values that equal the edge to another bin.
"""

import base64
import struct
from collections.abc import Sequence

import numpy as np

from t2r.preprocessors.quantile_sketch import QuantileSketch

_GRID_INTERVAL_COUNT = 2000
# Preamble length, serial version, sketch type, compression, flags and two unused bytes.
_PREAMBLE = struct.Struct("<BBBHB2x")
# Centroid count, buffered value count, minimum and maximum.
_HEADER = struct.Struct("<IIdd")
_CENTROID = np.dtype([("mean", "<f8"), ("weight", "<u8")])
_SERIAL_VERSION, _T_DIGEST_TYPE, _SINGLE_VALUE_FLAG = 1, 20, 0b10


def migrate_sketches(texts: Sequence[str]) -> tuple[list[QuantileSketch], np.ndarray]:
    """Converts the base64-encoded t-digests of format 1, one for each dimension.

    Returns:
        Sketches with the same centroids, and the quantile grid, of the shape (2001, dimensions).
    """
    digests = [_parse_centroids(base64.b64decode(text, validate=True)) for text in texts]
    grid = np.column_stack([np.sort(_evaluate_grid(*digest)) for digest in digests])
    return [QuantileSketch(np.column_stack(digest)) for digest in digests], grid


def _parse_centroids(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Returns the means and weights. Format 1 stored only non-empty, compressed digests."""
    _, serial_version, sketch_type, _, flags = _PREAMBLE.unpack_from(data)
    if (serial_version, sketch_type) != (_SERIAL_VERSION, _T_DIGEST_TYPE):
        raise ValueError(
            f"a sketch has type {sketch_type}, version {serial_version}: not a t-digest"
        )
    if flags & _SINGLE_VALUE_FLAG:
        return np.frombuffer(data, "<f8", 1, _PREAMBLE.size), np.ones(1)
    centroid_count, *_ = _HEADER.unpack_from(data, _PREAMBLE.size)
    centroids = np.frombuffer(data, _CENTROID, centroid_count, _PREAMBLE.size + _HEADER.size)
    return centroids["mean"], centroids["weight"].astype(np.float64)


def _evaluate_grid(means: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns the estimates that DataSketches 5.2 gives at the grid's ranks.

    A centroid of weight 1 is an exact value, and so are the first and the last. Between two
    centroids, that release interpolates from the right mean to the left one, hence the sorting.
    """
    if len(means) == 1:
        return np.full(_GRID_INTERVAL_COUNT + 1, means[0])
    positions = np.linspace(0, 1, _GRID_INTERVAL_COUNT + 1) * weights.sum()
    centers = np.cumsum(weights) - weights / 2
    right = np.clip(np.searchsorted(centers, positions, "right"), 1, len(means) - 1)
    left = right - 1
    exact_half_widths = np.where(weights == 1, 0.5, 0)
    from_left = positions - centers[left] - exact_half_widths[left]
    to_right = centers[right] - positions - exact_half_widths[right]
    with np.errstate(invalid="ignore", divide="ignore"):  # Two exact values have no gap.
        estimates = (means[left] * from_left + means[right] * to_right) / (from_left + to_right)
    is_last = positions > weights.sum() - 1
    return np.select(
        [positions < 1, is_last, from_left < 0, (weights[right] == 1) & (to_right <= 0)],
        [means[0], means[-1], means[left], means[right]],
        estimates,
    )
