"""The cells of consecutive rows, with their numeric values."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from t2r.io.csv.cells import is_number, parse_decimals
from t2r.io.csv.parser import CsvParser
from t2r.io.text_files import TextBlock


class Grid(NamedTuple):
    """The rows of one block, with all columns.

    Attributes:
        line_numbers: The first line of each well-formed row.
        cells: The strings of those rows in row-major order.
        numbers: float64 (rows, columns). It is not finite for a cell that is not a decimal number,
            and for a column that starts with text.
        errors: A message for each malformed row, by line number.
    """

    line_numbers: np.ndarray
    cells: pa.Array
    numbers: np.ndarray
    errors: dict[int, str]

    def get_row(self, index: int) -> list[str]:
        """Returns the cells of a row."""
        width = self.numbers.shape[1]
        return self.cells.slice(index * width, width).to_pylist()

    def get_column(self, index: int) -> pa.Array:
        """Returns the cells of a column."""
        return self.cells.take(np.arange(index, len(self.cells), self.numbers.shape[1]))


def parse_grid(parser: CsvParser, block: TextBlock) -> Grid:
    """Splits `block` into cells, and converts all numeric columns in one call."""
    line_numbers, cells, errors = parser.split_cells(block)
    shape = len(line_numbers), len(parser.layout.header)
    first_row = zip(parser.layout.header, cells.slice(0, shape[1]).to_pylist(), strict=False)
    indices = [
        index
        for index, (name, cell) in enumerate(first_row)
        if is_number(cell) or (name and not cell)
    ]
    decimal_separator = parser.layout.decimal_separator
    if len(indices) == shape[1]:
        numbers = parse_decimals(cells, decimal_separator).reshape(shape)
    else:
        cell_indices = np.add.outer(np.arange(0, len(cells), shape[1]), np.array(indices, int))
        values = parse_decimals(cells.take(cell_indices.ravel()), decimal_separator)
        numbers = np.full(shape, np.nan)
        numbers[:, indices] = values.reshape(cell_indices.shape)
    return Grid(line_numbers, cells, numbers, errors)
