"""Parses the text of CSV cells, with an error message for each invalid cell."""

import decimal
import math
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_SIGN = "[-+\N{MINUS SIGN}]?"
_GROUP_SEPARATOR = "[., \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"
_DIGITS = rf"(?:\d+(?:{_GROUP_SEPARATOR}\d{{3}})*(?:[.,]\d*)?|[.,]\d+)"
# Matches all text that is intended as a number, including forms that `parse_cells` rejects.
NUMBER_PATTERN = rf"(?i){_SIGN}(?:{_DIGITS}(?:e[-+]?\d+)?|nan|inf|infinity)"
GROUPED_NUMBER_PATTERNS = {
    separator: re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:[{separator}]\d{{3}})+") for separator in ".,"
}
is_number = re.compile(NUMBER_PATTERN).fullmatch

_DECIMAL_PATTERN = r"^[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?$"
_FLOAT_CAST = pc.CastOptions(pa.float64())
_BOOLEAN_VALUES = {"true": True, "false": False, "1": True, "0": False}
_CAST_CHUNK_SIZE = 4096
_SEARCH_FANOUT = 8
_MAX_CHARACTERS_SHOWN = 40


def parse_cells(
    cells: pa.Array, dtype: np.dtype, decimal_separator: str
) -> tuple[np.ndarray, dict[int, str]]:
    """Converts cells to an array.

    Args:
        cells: Strings without surrounding spaces.
        dtype: The dtype of the result. An object array contains bytes.
        decimal_separator: '.' or ','.

    Returns:
        The values, and an error message by index for each invalid cell, whose value is undefined.
    """
    if dtype.hasobject:
        return cells.view(pa.binary()).to_numpy(zero_copy_only=False), {}
    values, candidate_indices = _cast_cells(_use_decimal_point(cells, decimal_separator), dtype)
    if dtype.kind == "f":
        candidate_indices += np.flatnonzero(~np.isfinite(values)).tolist()
    else:  # Arrow reads 0xFFFFFFFF as the int32 -1.
        is_hexadecimal = pc.starts_with(cells, "0x", ignore_case=True)
        candidate_indices += pc.indices_nonzero(is_hexadecimal).to_pylist()
    errors = {}
    for index in candidate_indices:
        try:
            values[index] = _parse_cell(cells[index].as_py(), dtype, decimal_separator)
        except ValueError as error:
            errors[index] = str(error)
    return values, errors


def parse_decimals(cells: pa.Array, decimal_separator: str) -> np.ndarray:
    """Returns float64 values, which are not finite for the cells that are not plain decimals."""
    cells = _use_decimal_point(cells, decimal_separator)
    try:
        return pc.call_function("cast", [cells], _FLOAT_CAST).to_numpy()
    except pa.ArrowInvalid:
        decimals = pc.if_else(pc.match_substring_regex(cells, _DECIMAL_PATTERN), cells, None)
        return pc.call_function("cast", [decimals], _FLOAT_CAST).to_numpy(zero_copy_only=False)


def infer_dtype(cells: pa.Array) -> np.dtype:
    """Returns the dtype of most nonempty cells, so that a typo is an error."""
    nonempty_count = count_matches(cells, "(?s).+")
    number_count = count_matches(cells, NUMBER_PATTERN)
    if nonempty_count and 2 * number_count >= nonempty_count:
        is_integer = count_matches(cells, rf"{_SIGN}\d+") == number_count
        return np.dtype(np.int64 if is_integer else np.float64)
    return np.dtype(bool if 2 * count_matches(cells, "(?i)true|false") > nonempty_count else object)


def count_matches(cells: pa.Array, pattern: str) -> int:
    """Returns the number of cells that `pattern` matches entirely."""
    return pc.match_substring_regex(cells, f"^(?:{pattern})$").true_count


def format_excerpt(text: str) -> str:
    """Returns the start of a cell in quotes, for an error message."""
    is_short = len(text) <= _MAX_CHARACTERS_SHOWN
    return repr(text if is_short else f"{text[:_MAX_CHARACTERS_SHOWN]}...")


def _use_decimal_point(cells: pa.Array, decimal_separator: str) -> pa.Array:
    if decimal_separator == ".":
        return cells
    # A point may group thousands here, so a cast must reject it.
    return pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")


def _cast_cells(cells: pa.Array, dtype: np.dtype) -> tuple[np.ndarray, list[int]]:
    """Casts with Arrow, and also returns the indices of the cells that it skipped.

    Arrow is fast, but one invalid cell fails the entire cast. A range that fails is subdivided.
    """
    values = np.zeros(len(cells), dtype)
    options = pc.CastOptions(pa.from_numpy_dtype(dtype))
    skipped_indices: list[int] = []
    pending_ranges = _split_range(range(len(cells)), _CAST_CHUNK_SIZE)
    while pending_ranges:
        indices = pending_ranges.pop()
        try:
            chunk = pc.call_function("cast", [cells.slice(indices.start, len(indices))], options)
            values[indices.start : indices.stop] = chunk.to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            if len(indices) <= 2 * _SEARCH_FANOUT:
                skipped_indices += indices
            else:
                pending_ranges += _split_range(indices, math.ceil(len(indices) / _SEARCH_FANOUT))
    return values, skipped_indices


def _split_range(indices: range, part_size: int) -> list[range]:
    return [indices[start : start + part_size] for start in range(0, len(indices), part_size)]


def _parse_cell(text: str, dtype: np.dtype, decimal_separator: str) -> float:
    if not text:
        raise ValueError("the cell is empty.")
    excerpt = format_excerpt(text)
    if dtype.kind == "b":
        if text.lower() not in _BOOLEAN_VALUES:
            raise ValueError(f"{excerpt} is neither true nor false.")
        return _BOOLEAN_VALUES[text.lower()]
    group_separator = "," if decimal_separator == "." else "."
    if GROUPED_NUMBER_PATTERNS[group_separator].fullmatch(text):
        raise ValueError(
            f"the '{group_separator}' in {excerpt} may group thousands or be a decimal separator. "
            f"Write numbers without grouping, and with the decimal separator '{decimal_separator}'."
        )
    try:
        number = decimal.Decimal(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except decimal.InvalidOperation:
        raise ValueError(f"{excerpt} is not a valid number.") from None
    if not number.is_finite():
        raise ValueError(f"{excerpt} is not a finite number.")
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    if not np.array(limits.min).item() <= number <= np.array(limits.max).item():
        raise ValueError(f"{excerpt} is outside the range of {dtype.name}.")
    if dtype.kind == "f":
        return float(number)
    if number != int(number):
        raise ValueError(f"{excerpt} is not an integer.")
    return int(number)
