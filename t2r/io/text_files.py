"""Reads a text file of any size in blocks of complete rows."""

import codecs
import posixpath
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from t2r.errors import T2RError
from t2r.io import filesystem

BLOCK_BYTES = 2**21
MAX_ROW_BYTES = 64 * 2**20
INVALID_UTF8_MESSAGE = (
    "is not UTF-8 text. Spreadsheets also write UTF-16 and Windows-1252: save the file as UTF-8."
)

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}


class TextBlock(NamedTuple):
    """Consecutive lines in UTF-8, each ending with a line feed. Line numbers start at 1."""

    first_line: int
    text: bytes

    def slice_lines(self, start: int, stop: int | None = None) -> TextBlock:
        """Returns the lines whose numbers are in [start, stop)."""
        start = max(start, self.first_line)
        text = self.text.split(b"\n", start - self.first_line)[-1]
        if stop is not None:
            remainder = text.split(b"\n", max(stop - start, 0))[-1]
            text = text[: len(text) - len(remainder)]
        return TextBlock(start, text)


def is_utf8(text: bytes) -> bool:
    """Returns whether `text` is valid UTF-8."""
    return text.isascii() or text.decode(errors="ignore").encode() == text


def get_compression(path: str) -> str | None:
    """Returns the name of the Arrow codec that the suffix of `path` denotes, or None."""
    return _COMPRESSIONS.get(posixpath.splitext(path)[1])


def read_blocks(
    path: str,
    encoding: str = "utf-8",
    max_lines: int = sys.maxsize,
    measure_complete_rows: Callable[[bytes], int] = len,
) -> Iterator[TextBlock]:
    """Yields the text of a file in blocks.

    Args:
        path: A path or a URL. A suffix such as `.gz` or `.zst` selects decompression.
        encoding: The encoding of the file.
        max_lines: The maximum number of lines in a block, unless its first row has more.
        measure_complete_rows: Takes some lines, and returns the size in bytes of the complete rows
            at their start. By default, each line is a row.

    Raises:
        T2RError: The file cannot be read or decoded, or a row exceeds `MAX_ROW_BYTES`.
    """
    line_number = 1
    buffer = b""
    for data in _read_normalized_bytes(path, encoding):
        buffer += data
        line_ends = np.flatnonzero(np.frombuffer(buffer, np.uint8) == ord("\n")) + 1
        start = consumed_line_count = 0
        line_limit = max_lines
        while consumed_line_count < len(line_ends):
            last_index = min(consumed_line_count + line_limit, len(line_ends)) - 1
            text = buffer[start : line_ends[last_index]]
            if size := measure_complete_rows(text):
                yield TextBlock(line_number + consumed_line_count, text[:size])
                start += size
                line_limit = max_lines
                consumed_line_count = int(np.searchsorted(line_ends, start, "right"))
            elif last_index < len(line_ends) - 1:
                line_limit *= 2
            else:
                break
        line_number += consumed_line_count
        buffer = buffer[start:]
        if len(buffer) > MAX_ROW_BYTES:
            raise T2RError(
                f"{path}, line {line_number}: the row exceeds the limit of {MAX_ROW_BYTES:,} bytes."
            )
    if buffer:
        yield TextBlock(line_number, buffer)


def _read_normalized_bytes(path: str, encoding: str) -> Iterator[bytes]:
    """Yields the file's content in UTF-8, in which every line ends with one line feed."""
    try:
        with filesystem.open_file(path) as file:
            stream = file
            if (compression := get_compression(path)) or encoding != "utf-8":
                decompressed_stream = pa.input_stream(file, compression)
                stream = pa.transcoding_input_stream(decompressed_stream, encoding, "utf-8")
            data = stream.read(BLOCK_BYTES).removeprefix(codecs.BOM_UTF8)
            while data:
                next_data = stream.read(BLOCK_BYTES)
                if next_data and data.endswith(b"\r"):  # The line ending may continue.
                    size = len(data) - (2 if data.endswith(b"\r\r") else 1)
                    data, next_data = data[:size], data[size:] + next_data
                if b"\r" in data:
                    # On Windows, Python's csv module writes CR CR LF to a file in text mode.
                    for line_ending in (b"\r\r\n", b"\r\n", b"\r"):
                        data = data.replace(line_ending, b"\n")
                yield data if next_data or data.endswith(b"\n") else data + b"\n"
                data = next_data
    except (OSError, UnicodeError, LookupError) as error:
        raise T2RError(f"{path} cannot be read: {error}") from error
