"""The format-independent representation of input rows."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from t2r.batch.request import RowRequest

# A batched array or, if the rows may differ in shape, each row's array. None is an absent value.
type FeatureColumn = np.ndarray | list[np.ndarray | None]
type PassthroughColumn = pa.StringArray | list[object]


class BadRow(NamedTuple):
    """A row without an output. `position` is a line number from 1, or a record index from 0."""

    source: str
    position: int
    reason: str


@dataclasses.dataclass
class Rows:
    """Decoded rows in columnar form. The values of a row with an error are undefined.

    Attributes:
        positions: The line number or record index of each row, in increasing order.
        features: The feature columns by key.
        passthrough: The columns that are copied to the output, by output name.
        errors: Messages by position, including those of rows that are not in `positions`.
    """

    positions: np.ndarray
    features: dict[str, FeatureColumn]
    passthrough: dict[str, PassthroughColumn]
    errors: dict[int, str]

    def record_errors(self, errors: Mapping[int, str]) -> None:
        """Adds error messages by index into `positions`. A row keeps its first error."""
        for index, message in errors.items():
            self.errors.setdefault(int(self.positions[index]), message)


class Chunk(abc.ABC):
    """Consecutive rows of one source, not yet decoded.

    Attributes:
        source: The path of the file, or '' for the elements of a pipeline.
        position_unit: What a position counts, for error messages.
    """

    source = ""
    position_unit = "line"

    @abc.abstractmethod
    def decode_rows(self, request: RowRequest) -> Rows:
        """Decodes the features and passthrough columns that `request` specifies."""


def apply_with_bisection[T](
    function: Callable[[np.ndarray], T], indices: np.ndarray
) -> Iterator[tuple[np.ndarray, T | Exception]]:
    """Calls `function` on row indices, and bisects them after an exception to isolate bad rows.

    Yields:
        Consecutive subsets of `indices` with their result. An exception has exactly one index.
    """
    if not len(indices):
        return
    result: T | Exception
    try:
        result = function(indices)
    except Exception as error:
        if len(indices) == 1 and isinstance(error, MemoryError):
            raise
        result = error
    if isinstance(result, Exception) and len(indices) > 1:
        for half_indices in np.array_split(indices, 2):
            yield from apply_with_bisection(function, half_indices)
    else:
        yield indices, result
