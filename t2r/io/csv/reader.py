"""Reads CSV files in the dialects that spreadsheets and loggers write."""

import collections
import functools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from t2r.io.csv.grid import parse_grid
from t2r.io.csv.layout_cache import LayoutCache
from t2r.io.csv.parser import CsvParser, CsvRows, get_parser
from t2r.io.csv.syntax import convert_spaces_to_tabs
from t2r.io.csv.totals import Footer, find_footer
from t2r.io.filesystem import PathLike
from t2r.io.text_files import TextBlock, read_blocks
from t2r.schema.key_resolver import KeyResolver

_MAX_RETAINED_BYTES = 2**17  # A file up to this size is read only once.
_MIN_TAIL_BYTES = 2**18
_MIN_TAIL_LINES = 20


class CsvBlock(NamedTuple):
    """Complete rows of a file. If `error` is set, the first row is invalid for that reason."""

    lines: TextBlock
    error: str = ""


class CsvFile:
    """A table whose separator, decimal separator, header and any title lines are detected.

    Args:
        path: A path or a URL. A suffix such as `.gz` selects decompression.
        encoding: The encoding of the file.
        layouts: The layouts of the other files of the dataset.

    Attributes:
        layout: The detected dialect.

    Raises:
        T2RError: The file cannot be read, or as for `detect_layout`.
    """

    def __init__(
        self, path: PathLike, encoding: str = "utf-8", layouts: LayoutCache | None = None
    ) -> None:
        self.path = os.fspath(path)
        self._encoding = encoding
        blocks = read_blocks(self.path, encoding)
        first_block = next(blocks, TextBlock(1, b""))
        self.layout = (layouts or LayoutCache()).get_layout(self.path, first_block.text)
        is_complete = len(first_block.text) <= _MAX_RETAINED_BYTES and not next(blocks, None)
        self._only_block = first_block if is_complete else None

    @property
    def parser(self) -> CsvParser:
        """The parser of the blocks of this file."""
        return get_parser(self.layout)

    @functools.cached_property
    def resolver(self) -> KeyResolver:
        """Resolves names to the columns."""
        header = f"header on line {self.layout.first_line - 1}"
        description = f"{self.path} ({header if self.layout.has_header else 'no header'})"
        return KeyResolver(self.parser.columns, description)

    def read_blocks(self, max_lines: int = sys.maxsize) -> Iterator[CsvBlock]:
        """Yields the data rows, without totals rows, in blocks that can be parsed independently."""
        tail: collections.deque[TextBlock] = collections.deque()
        tail_bytes = 0
        is_entire_file = True
        for block in self.read_body(max_lines):
            tail.append(block)
            tail_bytes += len(block.text)
            while (
                tail_bytes - len(tail[0].text) >= _MIN_TAIL_BYTES
                and block.first_line - tail[1].first_line + _count_lines(block) >= _MIN_TAIL_LINES
            ):
                tail_bytes -= len(tail[0].text)
                is_entire_file = False
                yield CsvBlock(tail.popleft())
        footer = self._find_footer(tail, is_entire_file) if tail else None
        for block in tail:
            if footer:
                block = block.slice_lines(0, footer.line_number)
            if block.text:
                yield CsvBlock(block)
        if footer and footer.error:
            yield CsvBlock(TextBlock(footer.line_number, b"\n"), footer.error)

    def read_body(self, max_lines: int = sys.maxsize) -> Iterator[TextBlock]:
        """Yields the text from below the header to the last nonblank line, in complete rows."""
        parser = self.parser
        blocks: Iterable[TextBlock]
        if self._only_block and max_lines == sys.maxsize:
            blocks = [self._only_block]
        else:
            measure_rows = parser.syntax.measure_complete_rows
            blocks = read_blocks(self.path, self._encoding, max_lines, measure_rows)
        blank_line_count = 0
        for block in blocks:
            first_line, text = block.slice_lines(self.layout.first_line)
            if self.layout.separator == " ":
                text = convert_spaces_to_tabs(text)
            content_size = len(text.rstrip(b" \t\n" + parser.delimiter.encode()))
            end = text.index(b"\n", content_size) + 1 if content_size else 0
            if end:
                # In a file with one column, the blank lines between rows are empty cells.
                blank_lines = b"\n" * blank_line_count if len(parser.columns) == 1 else b""
                yield TextBlock(first_line - len(blank_lines), blank_lines + text[:end])
                blank_line_count = 0
            blank_line_count += text.count(b"\n", end)

    def parse_block(self, block: CsvBlock, columns: Iterable[str]) -> CsvRows:
        """Splits `block` into rows, and returns the cells of `columns`."""
        rows = self.parser.parse_columns(block.lines, columns)
        if block.error:
            cells = {name: column[:0] for name, column in rows.cells.items()}
            return CsvRows(rows.line_numbers[:0], cells, {block.lines.first_line: block.error})
        return rows

    def _find_footer(self, tail: Iterable[TextBlock], is_entire_file: bool) -> Footer | None:
        first_block, *later_blocks = tail
        text = bytearray(first_block.text)
        line_number = first_block.first_line + _count_lines(first_block)
        for block in later_blocks:  # `read_body` omits some blank lines between the blocks.
            text += b"\n" * (block.first_line - line_number) + block.text
            line_number = block.first_line + _count_lines(block)

        def read_previous_numbers() -> Iterator[np.ndarray]:
            for block in self.read_body():
                if (previous_lines := block.slice_lines(0, first_block.first_line)).text:
                    yield parse_grid(self.parser, previous_lines).numbers

        grid = parse_grid(self.parser, TextBlock(first_block.first_line, bytes(text)))
        return find_footer(grid, None if is_entire_file else read_previous_numbers)


def _count_lines(block: TextBlock) -> int:
    return block.text.count(b"\n")
