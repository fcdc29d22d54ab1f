"""The interface of arrays that have one row per step, which several formats store."""

import abc
from collections.abc import Mapping

import numpy as np

from t2r.episodes.limits import validate_step_shape


class Table(abc.ABC):
    """Named arrays whose first axis is the steps of one or more episodes.

    Attributes:
        location: Names the table in errors, and prefixes the locations of its episodes.
        shapes: The shape of each array, from metadata.
        is_one_episode: Whether the format defines the table as exactly one episode.
        step_count: The number of steps, if the format stores it. By default it is inferred.
    """

    location: str
    shapes: Mapping[str, tuple[int, ...]]
    is_one_episode: bool = False
    step_count: int | None = None

    @abc.abstractmethod
    def read_array(self, key: str, index: tuple[int | slice, ...]) -> np.ndarray:
        """Returns `array[index]` for one of `shapes`, without a reference to the entire array."""

    def verify_rows(self, key: str, rows: range) -> None:  # noqa: B027
        """Raises an error if `rows` of `key` refer to files that are missing."""

    def describe_row(self, row: int) -> str:
        """Returns the position of a row for error messages, such as 'line 12'."""
        return f"row {row}"

    def read_column(self, key: str) -> np.ndarray:
        """Returns an entire array, after it has checked the array's size."""
        validate_step_shape(self.shapes[key][1:])
        return self.read_array(key, ())
