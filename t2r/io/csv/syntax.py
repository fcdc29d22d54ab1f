"""Finds the boundaries of CSV rows and cells, where cells may be quoted.

In an ordinary parser, one unclosed quote consumes all later rows. Here it invalidates one line, and
so does a stray quote that another stray quote closes.
"""

import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from t2r.io.csv.cells import is_number
from t2r.io.csv.lists import LIST_START_PATTERN
from t2r.io.text_files import BLOCK_BYTES

_OPEN_QUOTED_TEXT = rb'"(?:[^"]++|"")*+'  # A quoted cell without its closing quote.
_QUOTED_LIST = re.compile(b'"' + LIST_START_PATTERN.encode())


class CsvSyntax:
    """The grammar of a CSV file with the cell separator `separator`."""

    def __init__(self, separator: str) -> None:
        self._delimiter = delimiter = separator.encode()
        cell = rb' *+(?:%b" *+|(?!")[^%b\n]*+)' % (_OPEN_QUOTED_TEXT, delimiter)
        row = rb"(?:%b%b)*+%b\n" % (cell, delimiter, cell)
        incomplete_row = rb"(?:%b%b)*+ *%b\Z" % (cell, delimiter, _OPEN_QUOTED_TEXT)
        self._cell_pattern = re.compile(rb"(%b)[%b\n]" % (cell, delimiter))
        self._row_or_line_pattern = re.compile(rb"(%b)|.*\n" % row)
        self._complete_rows_pattern = re.compile(rb"(?:%b|(?!%b).*\n)*+" % (row, incomplete_row))
        simple_cell = rf'(?:"(?:[^"\n]|"")*"|[^"{separator}\n]*)'
        self._simple_text_pattern = rf"^(?:{simple_cell}[{separator}\n])*$"

    def is_simple(self, text: bytes) -> bool:
        """Returns whether each line is one row, and quotes only enclose entire cells."""
        if b'"' not in text:
            return True
        return pc.match_substring_regex(pa.scalar(text), self._simple_text_pattern).as_py()

    def measure_complete_rows(self, text: bytes) -> int:
        """Returns the size of `text` without a last row whose quote may be closed later."""
        if self.is_simple(text):
            return len(text)
        match = self._complete_rows_pattern.match(text)
        if match and (match.end() or len(text) < BLOCK_BYTES):
            return match.end()
        return text.index(b"\n") + 1  # No cell is this long, so the quote is never closed.

    def split_rows(self, text: bytes, width: int = 0) -> Iterator[tuple[int, list[bytes] | None]]:
        """Yields the index of each row's first line, and the row's cells with their quotes.

        The cells are None for a line with an unclosed quote. That includes a quote that would
        enclose several lines which are each a row of `width` cells.
        """
        line_index = position = 0
        while match := self._row_or_line_pattern.match(text, position):
            cells = [cell.strip(b" ") for cell in self._cell_pattern.findall(match[1] or b"")]
            line_count = match[0].count(b"\n")
            position = match.end()
            if line_count > 1 and width > 1 and self._has_merged_rows(cells, width):
                cells, line_count, position = [], 1, text.index(b"\n", match.start()) + 1
            yield line_index, cells or None
            line_index += line_count

    def _has_merged_rows(self, cells: list[bytes], width: int) -> bool:
        """Returns whether most lines of a row have `width` cells of the same types."""
        column = next(index for index, cell in enumerate(cells) if b"\n" in cell)
        if _QUOTED_LIST.match(cells[column]):
            return False
        first_line, *lines, last_line = cells[column].split(b"\n")
        first_row = [*cells[:column], *first_line.split(self._delimiter)]
        if len(first_row) != width:
            return False
        rows = [line.split(self._delimiter) for line in lines if line.strip()]
        rows.append([*last_line.split(self._delimiter), *cells[column + 1 :]])
        expected_types = _classify_cells(first_row, column)
        has_digits = not set(expected_types.values()) <= {"text"}

        def is_similar(row: list[bytes]) -> bool:
            types = _classify_cells(row, column) if len(row) == width else {}
            common_indices = types.keys() & expected_types.keys()
            if any(types[index] != expected_types[index] for index in common_indices):
                return False
            return any(types[index] != "text" or not has_digits for index in common_indices)

        similar_count = sum(map(is_similar, rows))
        # Two lines of prose can contain the same number of commas by chance.
        return 2 * similar_count >= len(rows) and (has_digits or similar_count > 1)


def convert_spaces_to_tabs(text: bytes) -> bytes:
    """Separates cells by one tab instead of any whitespace, and empties the comment lines."""
    if b"#" in text:
        text = re.sub(rb"(?m)^[ \t]*+#.*", b"", text)
    if text.startswith(b" ") or any(run in text for run in (b"  ", b"\n ", b" \n", b"\t")):
        return b"\n".join(b"\t".join(line.split()) for line in text.split(b"\n"))
    return text.replace(b" ", b"\t")


def unquote_cell(cell: bytes) -> str:
    """Decodes a cell, and removes its quotes and surrounding whitespace."""
    text = cell.decode(errors="replace")
    return (text[1:-1].replace('""', '"') if text.startswith('"') else text).strip()


def _classify_cells(row: list[bytes], excluded_index: int) -> dict[int, str]:
    """Returns 'number', 'id' or 'text' for the index of each nonempty cell."""
    return {
        index: "number" if is_number(text) else "id" if re.search(r"\d", text) else "text"
        for index, cell in enumerate(row)
        if index != excluded_index and (text := cell.decode(errors="replace").strip('" \t'))
    }
