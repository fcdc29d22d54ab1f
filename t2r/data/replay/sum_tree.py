"""Samples indices in proportion to their weights, and updates weights, in O(log n)."""

import math

import numpy as np

# Each level costs several NumPy calls regardless of its width, so the tree is wide and has no root.
_BRANCHING_FACTOR = 16
_MAX_TOP_LEVEL_SIZE = 4096
_EXCLUSIVE_SUM_MATRIX = np.triu(np.ones((_BRANCHING_FACTOR, _BRANCHING_FACTOR)), 1)
_ONES = np.ones(_BRANCHING_FACTOR)


class SumTree:
    """An array of `size` weights. Updates recompute the sums, so that they do not drift."""

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []  # The leaves come first. Siblings share a row.
        while not self._levels or size > _MAX_TOP_LEVEL_SIZE:
            size = math.ceil(size / _BRANCHING_FACTOR)
            self._levels.append(np.zeros((size, _BRANCHING_FACTOR)))
        self._top_level = np.zeros(size)

    @property
    def total(self) -> float:
        """The sum of all weights."""
        return float(self._top_level.sum())

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return self._levels[0].take(indices)

    def __setitem__(self, indices: np.ndarray, weights: np.ndarray | float) -> None:
        for level in self._levels:
            level.put(indices, weights)
            if len(indices) > len(level):
                indices = np.arange(len(level))
            else:
                indices = indices // _BRANCHING_FACTOR
            weights = level.take(indices, 0) @ _ONES
        self._top_level[indices] = weights

    def find_indices(self, fractions: np.ndarray) -> np.ndarray:
        """Returns the first index whose cumulative weight exceeds each fraction of the total."""
        sums = self._top_level.cumsum()
        remainders = np.minimum(fractions * sums[-1], np.nextafter(sums[-1], 0))
        nodes = sums.searchsorted(remainders, "right")
        remainders = np.maximum(remainders - np.append(0, sums)[nodes], 0)
        row_starts = np.arange(0, len(fractions) * _BRANCHING_FACTOR, _BRANCHING_FACTOR)
        for level in reversed(self._levels):
            weights = level.take(nodes, 0)
            prefix_sums = weights @ _EXCLUSIVE_SUM_MATRIX
            # Selecting the last candidate ensures a positive weight despite rounding errors.
            is_candidate = (prefix_sums <= remainders[:, None]) & (weights > 0)
            children = _BRANCHING_FACTOR - 1 - is_candidate[:, ::-1].argmax(1)
            remainders -= prefix_sums.take(row_starts + children)
            nodes = nodes * _BRANCHING_FACTOR + children
        return nodes
