"""Parses cells that contain numeric lists, in JSON or as Python, NumPy and PyTorch print them."""

import json
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from t2r.io.csv.cells import count_matches, format_excerpt, infer_dtype, parse_cells

LIST_START_PATTERN = r"(?:(?:np\.)?array\(|tensor\()?[\[(]"
_FIRST_ELEMENT = r"(?:[-+]?\.?\d|(?i:-?inf|nan|true|false|null|none)\b|np\.)"
# Matches the start of a list whose first element is a number, unlike the text '[left] arm'.
NUMERIC_LIST_PATTERN = rf"(?:{LIST_START_PATTERN}\s*)+{_FIRST_ELEMENT}"

_ELEMENT = r"[^\[\],]+"
# Each replacement is applied if its first item occurs in any cell.
_WRAPPER_REPLACEMENTS = (
    ("=", r",\s*(?:(?:dtype|device|requires_grad|grad_fn)=[^,()]*|shape=\([\d, ]*\))", ""),
    ("np.", r"np\.(?:float|u?int)\d+\(([^()]*)\)|np\.(True|False)_", r"\1\2"),
    ("(", r"(?:(?:np\.)?array|tensor)\(([^()]*)\)", r"\1"),
    ("(", r"\(", "["),
    (")", r"\)", "]"),
)


class ListCells(NamedTuple):
    """The parsed lists of a column.

    Attributes:
        values: The elements of all cells, concatenated.
        offsets: The start of each cell in `values`, followed by the length of `values`.
        shapes: The shape of each cell's list.
        errors: A message by index for each invalid cell, whose shape and values are undefined.
    """

    values: np.ndarray
    offsets: np.ndarray
    shapes: list[tuple[int, ...]]
    errors: dict[int, str]

    def get_array(self, index: int) -> np.ndarray:
        """Returns the list of one valid cell."""
        values = self.values[self.offsets[index] : self.offsets[index + 1]]
        return values.reshape(self.shapes[index])


def has_lists(cells: pa.Array) -> bool:
    """Returns whether most nonempty cells are numeric lists."""
    list_count = count_matches(cells, rf"(?s){NUMERIC_LIST_PATTERN}.*[\])]")
    return 2 * list_count > count_matches(cells, "(?s).+") - count_matches(cells, r"\[\]|\(\)")


def parse_lists(cells: pa.Array, dtype: np.dtype | None = None) -> ListCells:
    """Parses cells such as '[1, 2]', '(1, 2)', '[[0. 2.] [1. 3.]]' and 'array([1., 2.])'.

    Args:
        cells: Strings without surrounding spaces.
        dtype: The numeric or boolean dtype of the elements. By default it is inferred.
    """
    texts = _normalize_lists(cells)
    # The cells of a column usually have one structure, which is then validated only once.
    structures = pc.replace_substring_regex(texts, _ELEMENT, "0").dictionary_encode()
    structure_shapes = list(map(_measure_shape, structures.dictionary.to_pylist()))
    shapes = [structure_shapes[index] for index in structures.indices.to_pylist()]
    texts = pc.replace_substring(pc.replace_substring(texts, "[", ""), "]", "")
    element_lists = pc.split_pattern(texts, ",")
    elements = element_lists.flatten()
    is_element = pc.binary_length(elements).to_numpy() > 0
    offsets = np.append(0, is_element.cumsum())[element_lists.offsets.to_numpy()]
    elements = elements.filter(is_element)
    if dtype is None:
        dtype = infer_dtype(elements)
        dtype = np.dtype(float) if dtype.hasobject else dtype
    values, element_errors = parse_cells(elements, dtype, ".")
    errors: dict[int, str] = {}
    for element_index, message in sorted(element_errors.items()):
        if elements[element_index].as_py() == "...":
            message = "the list is abbreviated with '...'. Write it with json.dumps(x.tolist())."
        errors.setdefault(int(np.searchsorted(offsets, element_index, "right")) - 1, message)
    for index, shape in enumerate(shapes):
        if shape is None and not (text := cells[index].as_py()):
            errors[index] = "the cell is empty."
        elif shape is None and "..." not in text:
            errors[index] = f"{format_excerpt(text)} is not a list, or its sublists are ragged."
        elif shape is None:
            errors.setdefault(index, f"{format_excerpt(text)} is not a complete list.")
    return ListCells(values, offsets, [shape or () for shape in shapes], errors)


def _normalize_lists(cells: pa.Array) -> pa.Array:
    """Returns the lists with square brackets and commas, and without optional whitespace."""
    for substring, pattern, replacement in _WRAPPER_REPLACEMENTS:
        if pc.match_substring(cells, substring).true_count:
            cells = pc.replace_substring_regex(cells, pattern, replacement)
    has_commas = pc.match_substring(cells, ",")
    if has_commas.false_count:  # NumPy separates elements with whitespace.
        texts = pc.replace_substring_regex(cells, r"\[\s+", "[")
        cells = pc.if_else(has_commas, cells, pc.replace_substring_regex(texts, r"\s+", ","))
    cells = pc.replace_substring(cells, ", ", ",")
    if pc.match_substring_regex(cells, r"\s").true_count:
        cells = pc.replace_substring_regex(cells, r"\s*([\[\],])\s*", r"\1")
    return pc.replace_substring(cells, ",]", "]")


def _measure_shape(structure: str) -> tuple[int, ...] | None:
    """Returns the shape of a list such as '[[0,0]]', or None if it is malformed or ragged."""
    try:
        return np.shape(json.loads(structure)) or None
    except ValueError, RecursionError:
        return None
