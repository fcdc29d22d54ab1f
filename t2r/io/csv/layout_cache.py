"""Reuses the layout of a CSV file for the other files of a dataset that have the same header."""

import collections
import re

from t2r.io.csv.cells import is_number
from t2r.io.csv.layout import CsvLayout, detect_layout

_MAX_LAYOUTS = 16
_QUOTED_DECIMAL_COMMA = re.compile(rb'"[-+]?\d*+,\d++"')


class LayoutCache:
    """The most recently detected layouts. Detection takes longer than parsing a short file."""

    def __init__(self) -> None:
        self._entries: collections.deque[tuple[CsvLayout, object]]
        self._entries = collections.deque(maxlen=_MAX_LAYOUTS)

    def get_layout(self, path: str, text: bytes) -> CsvLayout:
        """Like `detect_layout`, but returns a previous layout if `text` matches it."""
        for layout, signature in tuple(self._entries):
            if _compute_signature(layout, text) == signature:
                return layout
        layout = detect_layout(path, text)
        if signature := _compute_signature(layout, text):
            self._entries.appendleft((layout, signature))
        return layout


def _compute_signature(layout: CsvLayout, text: bytes) -> object:
    """Returns a value that is equal for files with `layout`, or None if `text` is too short."""
    *lines, remainder = text.split(b"\n", layout.first_line)
    if len(lines) < layout.first_line:
        return None
    first_row = lines.pop()
    separator = None if layout.separator == " " else layout.separator
    cells = first_row.decode(errors="replace").split(separator)
    if layout.has_header:  # The title lines above a header often contain a date.
        header: object = lines[-1].strip() or lines
    else:
        header = lines, [bool(is_number(cell.strip())) for cell in cells]
    # Cells with the other decimal separator, or quoted numbers, could change the detection.
    if separator == ",":
        decimal_separators = [b'"' in text and bool(_QUOTED_DECIMAL_COMMA.search(text))]
    else:
        decimal_separators = [char in remainder or char in first_row for char in (b".", b",")]
    starts_with_number = bool(cells and is_number(cells[0].strip('" ')))
    return header, len(cells), starts_with_number, decimal_separators
