"""Progress bars for both terminals and log files."""

import os
import sys
from typing import Any, override

from tqdm import tqdm


class _LogFileBar(tqdm):
    """Writes one line per update, since a file cannot be redrawn."""

    @override
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:
            line_end = "" if self.disable else "\n"  # `close` writes its own newline.
            print(self, end=line_end, file=sys.stderr)

    @override
    def clear(self, nolock: bool = False) -> None:
        pass


def create_progress_bar(description: str, unit: str, *, keep: bool = False, **options: Any) -> tqdm:
    """Returns a progress bar that writes to stderr.

    Args:
        description: The label of the bar.
        unit: The plural name of the counted items.
        keep: Whether to show the bar immediately and leave it on the screen. By default it appears
            after a delay, so that short jobs print nothing.
        **options: Further arguments of `tqdm`.
    """
    options |= {"desc": description, "unit": f" {unit}", "leave": keep, "miniters": 1}
    if _is_terminal():
        return tqdm(delay=0 if keep else 1, dynamic_ncols=True, **options)
    return _LogFileBar(delay=0 if keep else 10, mininterval=10, ascii=True, **options)


def write_status(line: str) -> None:
    """Writes `line` to stderr, above any active progress bar."""
    if _is_terminal():
        tqdm.write(line, file=sys.stderr)
    else:
        print(line, file=sys.stderr)


def _is_terminal() -> bool:
    # tqdm draws nothing on a terminal that reports 0 columns, as those of some containers do.
    return sys.stderr.isatty() and os.get_terminal_size(sys.stderr.fileno()).columns > 0
