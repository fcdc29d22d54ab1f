"""The golden-ratio low-discrepancy sequence."""

from typing import TypeVar

import numpy as np

_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2

_Indices = TypeVar("_Indices", float, np.ndarray)


def hash_to_unit_interval(indices: _Indices, phase: float = 0) -> _Indices:
    """Maps integers to [0, 1), so that any range of consecutive integers covers it evenly."""
    return (phase + indices * _INVERSE_GOLDEN_RATIO) % 1
