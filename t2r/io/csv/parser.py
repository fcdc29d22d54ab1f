"""Splits blocks of CSV text into cells."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from t2r.io.csv.layout import CsvLayout
from t2r.io.csv.syntax import CsvSyntax
from t2r.io.text_files import INVALID_UTF8_MESSAGE, TextBlock, is_utf8

_SUBTOTAL_LABEL = r"(?i)^(?:sub|grand)[- ]?totals?:?$"
_NUMERIC_COLUMN_TOTAL_LABEL = r"(?i)\b(?:sub)?totals?\b"


class CsvRows(NamedTuple):
    """The rows of one block, without blank rows and subtotals.

    Attributes:
        line_numbers: The first line of each well-formed row.
        cells: The strings of those rows by column name, without surrounding spaces.
        errors: A message for each malformed row, by line number.
    """

    line_numbers: np.ndarray
    cells: dict[str, pa.Array]
    errors: dict[int, str]


class CsvParser:
    """Parses the text below the header of any file with `layout`. Use `get_parser`.

    Attributes:
        columns: The nonempty names in the header.
        column_indices: The first index of each name in the header.
        delimiter: The character between the cells of a block.
        syntax: The grammar of the rows.
    """

    def __init__(self, layout: CsvLayout) -> None:
        self.layout = layout
        self.columns = [name for name in layout.header if name]
        self.column_indices: dict[str, int] = {}
        for index, name in enumerate(layout.header):
            if name:
                self.column_indices.setdefault(name, index)
        self.delimiter = "\t" if layout.separator == " " else layout.separator
        self.syntax = CsvSyntax(self.delimiter)
        self._width = len(layout.header)
        self._whitespace = " \t".replace(self.delimiter, "")

    def parse_columns(self, block: TextBlock, columns: Iterable[str]) -> CsvRows:
        """Splits `block` into rows, and returns the cells of `columns`."""
        names = list(columns)
        indices = [self.column_indices[name] for name in names]
        line_numbers, cells, errors = self._parse_fields(block, indices)
        return CsvRows(line_numbers, dict(zip(names, cells, strict=True)), errors)

    def split_cells(self, block: TextBlock) -> tuple[np.ndarray, pa.Array, dict[int, str]]:
        """Like `parse_columns`, but returns the cells of all columns in one row-major array."""
        if (cells := self._split_unquoted_text(block.text)) is not None:
            return block.first_line + np.arange(len(cells) // self._width), cells, {}
        line_numbers, columns, errors = self._parse_fields(block, range(self._width))
        order = np.arange(self._width * len(line_numbers)).reshape(self._width, -1).T.ravel()
        return line_numbers, pa.concat_arrays(columns).take(order), errors

    def _split_unquoted_text(self, text: bytes) -> pa.Array | None:
        """Returns the cells if each line is a data row without quotes, and otherwise None.

        Arrow's reader has a cost per call and per column, which dominates for a short file.
        """
        if b'"' in text or _has_total_label(text) or not is_utf8(text):
            return None
        characters = np.frombuffer(text, np.uint8)
        is_line_end = characters == ord("\n")
        ends = (is_line_end | (characters == ord(self.delimiter))).nonzero()[0]
        has_all_cells = len(ends) == self._width * np.count_nonzero(is_line_end)
        if not (has_all_cells and is_line_end[ends[self._width - 1 :: self._width]].all()):
            return None
        offsets = np.zeros(len(ends) + 1, np.int32)
        offsets[1:] = ends - np.arange(len(ends))
        data = text.translate(None, f"\n{self.delimiter}".encode())
        cells = pa.StringArray.from_buffers(len(ends), pa.py_buffer(offsets), pa.py_buffer(data))
        if any(character in text for character in self._whitespace.encode()):
            cells = pc.ascii_trim(cells, self._whitespace)
            offsets = np.frombuffer(cells.buffers()[1], np.int32, len(offsets))
        row_offsets = offsets[:: self._width]
        return None if (row_offsets[1:] == row_offsets[:-1]).any() else cells

    def _parse_fields(
        self, block: TextBlock, indices: Sequence[int]
    ) -> tuple[np.ndarray, list[pa.Array], dict[int, str]]:
        """Returns the members of `CsvRows`, with the cells in the order of `indices`."""
        errors: dict[int, str] = {}
        text = block.text
        line_numbers = row_texts = None
        if not (self.syntax.is_simple(text) and is_utf8(text)):
            line_numbers, row_texts, errors = self._normalize_rows(block)
            text = b"".join(row_texts)
        needs_first_column = _has_total_label(text) or not indices
        parsed_indices = sorted({0, *indices} if needs_first_column else set(indices))
        table, invalid_rows = self._parse_with_arrow(text, parsed_indices)
        if line_numbers is None:
            line_numbers = block.first_line + np.arange(table.num_rows + len(invalid_rows))
        for index, row in invalid_rows.items():
            if not (self._is_blank(row.text.encode()) or row.text.startswith("# ")):
                owner = "the header has" if self.layout.has_header else "most rows have"
                errors[int(line_numbers[index])] = (
                    f"{owner} {self._width} cells, and this row has {row.actual_columns}."
                )
        row_indices = np.delete(np.arange(len(line_numbers)), list(invalid_rows))
        columns = [column.chunk(0) for column in table.columns]
        if any(character in text for character in self._whitespace.encode()):
            columns = [pc.ascii_trim(column, self._whitespace) for column in columns]
        skipped_indices = self._find_subtotals(columns[0]) if needs_first_column else []
        for index in _find_empty_rows(columns, len(row_indices)):
            # Such a row is blank unless it has a value in a column that was not requested.
            row_texts = row_texts or text.split(b"\n")
            is_cell = len(self.columns) == 1 and line_numbers[row_indices[index]] not in errors
            if not is_cell and self._is_blank(row_texts[row_indices[index]]):
                skipped_indices.append(index)
        if skipped_indices:
            kept_indices = np.delete(np.arange(len(row_indices)), skipped_indices)
            row_indices = row_indices[kept_indices]
            columns = [column.take(kept_indices) for column in columns]
        columns_by_index = dict(zip(parsed_indices, columns, strict=True))
        return line_numbers[row_indices], [columns_by_index[index] for index in indices], errors

    def _find_subtotals(self, first_cells: pa.Array) -> list[int]:
        """Returns the indices of the rows whose label cannot be data."""
        is_numeric = self.layout.has_numeric_first_column
        if not is_numeric and self._width == 1:
            return []
        pattern = _NUMERIC_COLUMN_TOTAL_LABEL if is_numeric else _SUBTOTAL_LABEL
        return pc.indices_nonzero(pc.match_substring_regex(first_cells, pattern)).to_pylist()

    def _normalize_rows(self, block: TextBlock) -> tuple[np.ndarray, list[bytes], dict[int, str]]:
        """Returns the rows' line numbers, their texts with quotes as Arrow expects, and errors."""
        line_numbers = []
        row_texts = []
        errors = {}
        for line_index, cells in self.syntax.split_rows(block.text, self._width):
            line_number = block.first_line + line_index
            text = self.delimiter.encode().join(cells or [])
            if cells is None:
                errors[line_number] = "a quote is not closed at the end of its cell."
            elif not is_utf8(text):
                errors[line_number] = f"the row {INVALID_UTF8_MESSAGE}"
            line_numbers.append(line_number)
            row_texts.append(b"\n" if line_number in errors else text + b"\n")
        return np.array(line_numbers), row_texts, errors

    def _parse_with_arrow(
        self, text: bytes, indices: list[int]
    ) -> tuple[pa.Table, dict[int, csv.InvalidRow]]:
        """Returns the rows that have as many cells as the header, and the other rows by index."""
        invalid_rows = {}

        def skip_invalid_row(row: csv.InvalidRow) -> str:
            invalid_rows[row.number - 1] = row
            return "skip"

        all_names = list(map(str, range(self._width)))
        field_names = list(map(str, indices))
        table = csv.read_csv(
            pa.py_buffer(text),
            csv.ReadOptions(column_names=all_names, use_threads=False, block_size=len(text) + 1),
            csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=skip_invalid_row,
            ),
            csv.ConvertOptions(
                include_columns=field_names,
                column_types=dict.fromkeys(field_names, pa.string()),
                check_utf8=False,
            ),
        )
        return table.combine_chunks(), invalid_rows

    def _is_blank(self, row_text: bytes) -> bool:
        return not row_text.strip(b' \t\n"' + self.delimiter.encode())


@functools.lru_cache(16)
def get_parser(layout: CsvLayout) -> CsvParser:
    """Returns a parser, which files with equal layouts share."""
    return CsvParser(layout)


def _has_total_label(text: bytes) -> bool:
    # A search for one byte is many times faster than a search for a substring.
    return (b"o" in text and b"otal" in text) or (b"O" in text and b"OTAL" in text)


def _find_empty_rows(columns: Iterable[pa.Array], row_count: int) -> np.ndarray:
    """Returns the indices of the rows whose cells are empty in all `columns`."""
    indices = np.arange(row_count)
    for column in columns:
        if len(indices):
            indices = indices[pc.binary_length(column).to_numpy()[indices] == 0]
    return indices
