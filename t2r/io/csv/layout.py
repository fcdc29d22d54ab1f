"""Detects the separator, the decimal separator and the header of a CSV file from its first rows."""

import collections
import dataclasses
import itertools
import re
import statistics

from t2r.errors import T2RError
from t2r.io.csv import IMAGE_SUFFIXES, MAX_COLUMNS
from t2r.io.csv.cells import GROUPED_NUMBER_PATTERNS, is_number
from t2r.io.csv.lists import NUMERIC_LIST_PATTERN
from t2r.io.csv.syntax import CsvSyntax, unquote_cell
from t2r.io.text_files import INVALID_UTF8_MESSAGE, is_utf8

_SEPARATORS = "\t;,"  # In order of precedence: a comma is the most likely to occur inside a cell.
_MIN_SAMPLE_ROWS = 10
_MAX_SAMPLE_ROWS = 200
_MAX_SAMPLE_BYTES = 2**16
_QUOTED_TEXT_OR_LIST = re.compile(rb'"[^"]*+"|\[[^\[\]]*+\]')
_LIST_OR_TIME = re.compile(rf"{NUMERIC_LIST_PATTERN}.*[\])]|\d{{4}}-\d\d-\d\d[T ]\d\d:.*", re.S)


@dataclasses.dataclass(frozen=True)
class CsvLayout:
    """The dialect and the header of a CSV file.

    Attributes:
        separator: The character between cells. A space denotes any amount of whitespace.
        decimal_separator: '.' or ','. It determines the meaning of 1,234 and 1.234.
        header: The name of each column. It is '' for an unnamed column.
        first_line: The number of the first line that can contain data.
        has_header: Whether the file names its columns. Otherwise they are column_0, column_1, ...
        has_numeric_first_column: Whether most rows start with a number.
    """

    separator: str
    decimal_separator: str
    header: tuple[str, ...]
    first_line: int
    has_header: bool
    has_numeric_first_column: bool


def detect_layout(path: str, text: bytes) -> CsvLayout:
    """Returns the layout of the file at `path`, whose first lines are `text`.

    Raises:
        T2RError: The file is empty or has more than `MAX_COLUMNS` columns, or its header is
            ambiguous or not UTF-8.
    """
    lines = text.split(b"\n", _MAX_SAMPLE_ROWS)[:-1]
    for line in lines[:_MIN_SAMPLE_ROWS]:  # Splitting such lines into cells would be slow.
        if len(line) >= MAX_COLUMNS:
            line = _QUOTED_TEXT_OR_LIST.sub(b"", line)
            _validate_width(path, 1 + max(map(line.count, _SEPARATORS.encode())))
    if layout := _detect_whitespace_layout(lines):
        _validate_width(path, len(layout.header))
        return layout
    separators = [char for char in _SEPARATORS if char == "," or char.encode() in text]
    sample = max((_Sample(text, char) for char in separators), key=_Sample.compute_score)
    if not sample.rows:
        raise T2RError(f"{path} is empty: it has no header.")
    if not is_utf8(b"".join(text.split(b"\n", sample.header_line)[:-1])):
        raise T2RError(f"{path} {INVALID_UTF8_MESSAGE}")
    _validate_width(path, sample.width)
    if has_header := sample.has_header(path):
        names = sample.header[: _get_trimmed_width(sample.header)]
        names[0] = names[0].removeprefix("# ")  # np.savetxt writes its header as a comment.
        first_line = sample.header_line + 1
    else:
        rows = [row for row in sample.rows.values() if len(row) == sample.width]
        names = _create_column_names(max(map(_get_trimmed_width, rows)))
        first_line = sample.find_first_data_line(path)
    number_count = sum(bool(is_number(row[0])) for row in sample.rows.values())
    return CsvLayout(
        sample.separator,
        sample.detect_decimal_separator(),
        (*names, *[""] * (sample.width - len(names))),
        first_line,
        has_header,
        has_numeric_first_column=2 * number_count >= len(sample.rows),
    )


def _detect_whitespace_layout(lines: list[bytes]) -> CsvLayout | None:
    """Recognizes numbers that are separated by spaces, which np.savetxt writes by default."""
    names: list[str] = []
    rows = ((number, line.decode(errors="replace").strip()) for number, line in enumerate(lines, 1))
    for line_number, line in rows:
        cells = line.split(maxsplit=MAX_COLUMNS * 10)
        if cells and all(map(is_number, cells)):
            is_plain_header = names[:1] not in ([], ["#"])
            if len(cells) < 2 or " " not in line or "," in line or "\t" in line:
                return None
            if not is_plain_header:
                names = names[1:]
            if is_plain_header and len(names) != len(cells):
                return None
            has_header = len(names) == len(cells)
            header = names if has_header else _create_column_names(len(cells))
            return CsvLayout(" ", ".", tuple(header), line_number, has_header, True)
        if line.startswith("#"):
            separator = "," if "," in line else None
            names = ["#", *(name.strip() for name in line[1:].split(separator))]
        elif cells and (any(map(is_number, cells)) or re.search(f"[{_SEPARATORS}]", line)):
            return None
        elif cells:
            names = cells
    return None


class _Sample:
    """The first nonblank rows of a file, split at one candidate separator."""

    def __init__(self, text: bytes, separator: str) -> None:
        self.separator = separator
        self.rows: dict[int, list[str]] = {}  # By the number of the row's last line.
        self._first_lines: dict[int, int] = {}  # The first line of each of `rows`.
        self._malformed_lines = []
        byte_count = 0
        rows = CsvSyntax(separator).split_rows(text)
        for line_index, cells in itertools.islice(rows, _MAX_SAMPLE_ROWS):
            row_text = b"".join(cells or [])
            if cells is None:
                self._malformed_lines.append(line_index + 1)
            elif any(values := [unquote_cell(cell) for cell in cells]):
                last_line = line_index + 1 + row_text.count(b"\n")
                self.rows[last_line] = values
                self._first_lines[last_line] = line_index + 1
            byte_count += len(row_text)
            if byte_count > _MAX_SAMPLE_BYTES and len(self.rows) > _MIN_SAMPLE_ROWS:
                break
        cell_counts_by_width: collections.Counter[int] = collections.Counter()
        for row in self.rows.values():
            cell_counts_by_width[len(row)] += len(row)
        self.width = max(cell_counts_by_width, key=cell_counts_by_width.__getitem__, default=0)
        self.numbers = [cell for row in self.rows.values() for cell in row if is_number(cell)]
        self.header_line = self._find_header_line() if self.rows else 0
        self.header = self.rows.get(self.header_line, [])

    def compute_score(self) -> tuple[bool, bool, int]:
        """Returns a sort key that is highest for the most plausible separator."""
        if self.width < 2:
            return False, self.separator == ",", bool(self.rows)
        return True, not any(map(is_number, self.header)), len(self.numbers)

    def detect_decimal_separator(self) -> str:
        """Returns the more frequent of '.' and ',', ignoring possible thousands separators."""
        counts = collections.Counter(
            separator
            for number in self.numbers
            for separator in ".,"
            if separator in number and not GROUPED_NUMBER_PATTERNS[separator].fullmatch(number)
        )
        return max(",." if self.separator == ";" else ".,", key=counts.__getitem__)

    def has_header(self, path: str) -> bool:
        """Returns whether `header` contains names, and raises a T2RError if that is ambiguous."""
        values = list(filter(_is_value, self.header))
        if not values:
            return True
        rows = [row for line, row in self.rows.items() if line > self.header_line]
        columns = list(zip(*(row for row in rows if len(row) == len(self.header)), strict=True))
        has_name_above_values = any(
            cell and not _is_value(cell) and 2 * sum(map(_is_value, column)) > len(column)
            for cell, column in zip(self.header, columns, strict=False)
        )
        is_mostly_values = 2 * len(values) >= _get_trimmed_width(self.header)
        if values == list(map(str, range(len(values)))):  # The default column names of pandas.
            has_fractions = any(re.search("[.,eE]", number) for number in self.numbers)
            if has_fractions or has_name_above_values or not (self.header[0] and is_mostly_values):
                return True
        elif not has_name_above_values:
            return not is_mostly_values and all(map(str.isdigit, values))
        elif not is_mostly_values:
            return True
        raise T2RError(
            f"{path}, line {self.header_line}: this row contains numbers, and could be either the "
            f"header or data. Add a header with {len(self.header)} non-numeric column names."
        )

    def find_first_data_line(self, path: str) -> int:
        """Returns the first line of a file without a header, after any comments."""
        line = next((line for line, row in self.rows.items() if not row[0].startswith("#")), 0)
        line = line or self.header_line
        if not any(map(_is_value, self.rows[line])):
            raise T2RError(
                f"{path}, line {line}: the header has {len(self.rows[line])} cells, and line "
                f"{self.header_line} has {len(self.header)}. If it is a title, start it with '#'."
            )
        return min([self._first_lines[line], *self._malformed_lines])

    def _find_header_line(self) -> int:
        """Skips titles and notes, which are narrower than the table or mostly empty."""
        rows = self.rows
        median_width = statistics.median_low(
            _get_trimmed_width(row) for row in rows.values() if len(row) == self.width
        )
        wide_lines = [line for line, row in rows.items() if _get_trimmed_width(row) >= median_width]
        dense_lines = [
            line for line in wide_lines if 2 * sum(map(bool, rows[line])) >= median_width
        ]
        line, *later_lines = dense_lines or wide_lines
        while later_lines and rows[line][0].startswith("#") and self._is_header(later_lines[0]):
            line = later_lines.pop(0)
        # A header that does not name its last column is narrower than the rows below it.
        previous_line = max((number for number in rows if number < line), default=line)
        if self._is_header(previous_line) and not self._is_header(line):
            return previous_line
        return line

    def _is_header(self, line: int) -> bool:
        row = self.rows[line]
        is_dense = len(row) == self.width and 2 * sum(map(bool, row)) > self.width
        return is_dense and not any(map(_is_value, row))


def _is_value(cell: str) -> bool:
    """Returns whether `cell` is a number, a list, a time or an image path."""
    is_path = cell.lower().endswith(IMAGE_SUFFIXES) and re.search(r"\d|[/\\]", cell)
    return bool(is_number(cell) or _LIST_OR_TIME.fullmatch(cell) or is_path)


def _create_column_names(width: int) -> list[str]:
    return [f"column_{index}" for index in range(width)]


def _validate_width(path: str, width: int) -> None:
    if width > MAX_COLUMNS:
        raise T2RError(f"{path} has {width:,} columns, but the limit is {MAX_COLUMNS:,}.")


def _get_trimmed_width(row: list[str]) -> int:
    """Returns the number of cells without the trailing empty cells."""
    return max(width for width, cell in enumerate(row, 1) if cell)
