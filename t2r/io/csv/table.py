"""Loads an entire CSV file, and converts its columns to arrays."""

import collections
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from t2r.errors import T2RError
from t2r.io.csv.cells import infer_dtype, parse_cells
from t2r.io.csv.grid import Grid, parse_grid
from t2r.io.csv.lists import LIST_START_PATTERN, has_lists, parse_lists
from t2r.io.csv.reader import CsvFile
from t2r.io.csv.totals import find_footer

_MAX_EXACT_INTEGER = 2**53
_LIST_START = re.compile(LIST_START_PATTERN)


class CsvTable:
    """The columns of a file. An invalid column is an error only if it is read.

    Attributes:
        path: The location of the file.
        line_numbers: The first line of each row.
        size: The approximate number of bytes in memory.

    Raises:
        T2RError: A row is malformed or an unconfirmed totals row, or there are no rows.
    """

    def __init__(self, file: CsvFile) -> None:
        self.path = file.path
        self._decimal_separator = file.layout.decimal_separator
        parser = file.parser
        self._indices = parser.column_indices
        self._duplicates = set()
        if len(parser.columns) > len(self._indices):
            counts = collections.Counter(parser.columns)
            self._duplicates = {name for name in counts if counts[name] > 1}
        grids, row_count = _read_grids(file)
        self.line_numbers = _concatenate([grid.line_numbers for grid in grids])[:row_count]
        self._numbers = _concatenate([grid.numbers for grid in grids])[:row_count]
        self._arrays: dict[str, np.ndarray] = {}
        self._cells: dict[str, pa.Array] = {}  # The columns that are not in `_numbers`.
        if not (is_exact := np.abs(self._numbers) < _MAX_EXACT_INTEGER).all():
            for index in np.flatnonzero(~is_exact.all(0)).tolist():
                if name := file.layout.header[index]:
                    cells = pa.concat_arrays([grid.get_column(index) for grid in grids])
                    self._cells[name] = cells[:row_count]
        # A column of text needs a Python object per cell.
        text_size = sum(cells.nbytes + 48 * row_count for cells in self._cells.values())
        self.size = self._numbers.nbytes + self.line_numbers.nbytes + text_size

    def get_column(self, name: str) -> np.ndarray:
        """Returns a column, which the caller must not modify.

        Numbers are float64, because a column of integers may contain fractions in the next file,
        unless only int64 is exact. Other columns are bool or bytes. Lists add axes.

        Raises:
            KeyError: No column has exactly this name.
            T2RError: Several columns have it, or a cell is invalid.
        """
        if name in self._duplicates:
            raise T2RError(f"In {self.path}, '{name}' is ambiguous: several columns have the name.")
        if name not in self._cells:
            return self._numbers[:, self._indices[name]]
        if name not in self._arrays:
            self._arrays[name] = self._parse_column(name)
        return self._arrays[name]

    def find_list_columns(self) -> list[str]:
        """Returns the columns whose first cell starts like a list."""
        return [name for name, cells in self._cells.items() if _LIST_START.match(cells[0].as_py())]

    def describe_cell(self, name: str, row: int) -> str:
        """Returns the file, the line and the column, for an error message."""
        return f"{self.path}, line {self.line_numbers[row]}, column '{name}'"

    def _parse_column(self, name: str) -> np.ndarray:
        cells = self._cells[name]
        if pc.match_substring_regex(cells, r"[\])]$").true_count and has_lists(cells):
            values, errors = _stack_lists(cells)
        else:
            values, errors = parse_cells(cells, infer_dtype(cells), self._decimal_separator)
        if errors:
            row, message = min(errors.items())
            raise T2RError(f"{self.describe_cell(name, row)}: {message}")
        if values.dtype.kind == "i" and np.abs(values.astype(float)).max() < _MAX_EXACT_INTEGER:
            return values.astype(float)
        return values


def _read_grids(file: CsvFile) -> tuple[list[Grid], int]:
    """Returns the nonempty blocks of `file`, and the number of their rows that are data."""
    grids = []
    for block in file.read_body():
        grid = parse_grid(file.parser, block)
        if grid.errors:
            line_number, message = min(grid.errors.items())
            raise T2RError(f"{file.path}, line {line_number}: {message}")
        if len(grid.line_numbers):
            grids.append(grid)
    if not grids:
        raise T2RError(f"{file.path} has no rows below its header.")
    row_count = sum(len(grid.line_numbers) for grid in grids)
    tail = grids[0]
    if len(grids) > 1:  # The last block may have a single row.
        line_numbers, cells, numbers, _ = zip(*grids[-2:], strict=True)
        tail = Grid(_concatenate(line_numbers), pa.concat_arrays(cells), _concatenate(numbers), {})
    previous_numbers = [grid.numbers for grid in grids[:-2]]
    if footer := find_footer(tail, previous_numbers.copy if previous_numbers else None):
        if footer.error:
            raise T2RError(f"{file.path}, line {footer.line_number}: {footer.error}")
        row_count -= int((tail.line_numbers >= footer.line_number).sum())
    return grids, row_count


def _stack_lists(cells: pa.Array) -> tuple[np.ndarray, dict[int, str]]:
    """Returns one array with a row per list, and an error message by index for invalid cells."""
    values, _, shapes, errors = parse_lists(cells)
    [(expected_shape, _)] = collections.Counter(shapes).most_common(1)
    for row, shape in enumerate(shapes):
        if shape != expected_shape and expected_shape:
            errors.setdefault(
                row, f"the list has the shape {shape}, but most have {expected_shape}."
            )
    return values if errors else values.reshape(len(cells), *expected_shape), errors


def _concatenate(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
