"""Size limits of episode datasets. Readers apply them to metadata, before they allocate memory."""

import math
from collections.abc import Sequence

from t2r.io.csv import MAX_COLUMNS

MAX_EPISODES = 5_000_000  # In a dataset with random access.
MAX_STEPS = 100_000_000  # In one episode, or in one table of concatenated episodes.
MAX_STEP_VALUES = 2**25  # In one step of one key. A 4K RGB frame has 24,883,200.
MAX_KEYS = MAX_COLUMNS  # The keys or columns of a dataset.


def validate_count(count: int, limit: int, noun: str) -> None:
    """Raises ValueError if `count` is negative or exceeds `limit`. `noun` is plural."""
    if not 0 <= count <= limit:
        raise ValueError(f"it declares {count:,} {noun}, but the limit is {limit:,}")


def validate_step_shape(shape: Sequence[int]) -> None:
    """Raises ValueError if one step of `shape` has more than `MAX_STEP_VALUES` values."""
    validate_count(math.prod(shape), MAX_STEP_VALUES, "values per step")
