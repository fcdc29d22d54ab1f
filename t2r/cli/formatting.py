"""Formats tables and numbers for the console."""

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Aligns cells in columns. Control characters, which names in a file may have, are escaped."""
    rows = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)


def format_number(value: float) -> str:
    """Formats a float with four significant digits, and an integer exactly."""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def format_range(bounds: Sequence[float]) -> str:
    """Returns 'low to high', or one number if the bounds are equal."""
    return " to ".join(dict.fromkeys(map(format_number, bounds)))


def format_count(count: int, noun: str) -> str:
    """Returns text such as '1 file' or '1,200 files'."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
