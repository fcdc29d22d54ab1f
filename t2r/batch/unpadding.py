"""Converts a batch of padded arrays to Arrow columns of nested lists."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from t2r.schema.auxiliary_keys import LENGTH_KINDS, Auxiliary, find_auxiliary_keys


def remove_padding(arrays: Mapping[str, np.ndarray]) -> dict[str, pa.Array]:
    """Truncates each array to its lengths, and makes it null where it is not present.

    The result omits the auxiliary arrays that were applied, which are then redundant.
    """
    columns = {}
    applied_keys = set()
    for key, values in arrays.items():
        auxiliary_arrays = {}
        for kind, auxiliary_key in find_auxiliary_keys(key, arrays).items():
            if _is_applicable(arrays[auxiliary_key], kind, values):
                auxiliary_arrays[kind] = arrays[auxiliary_key]
                applied_keys.add(auxiliary_key)
        lengths = [auxiliary_arrays.get(kind) for kind in LENGTH_KINDS]
        columns[key] = _create_nested_lists(
            values, lengths, auxiliary_arrays.get(Auxiliary.PRESENT)
        )
    return {key: column for key, column in columns.items() if key not in applied_keys}


def _is_applicable(
    auxiliary_array: np.ndarray, auxiliary_kind: Auxiliary, values: np.ndarray
) -> bool:
    """Returns whether the dtype and shape fit `auxiliary_kind`. Any output may have such a key."""
    if auxiliary_array.shape != values.shape[: auxiliary_array.ndim]:
        return False
    if auxiliary_kind in LENGTH_KINDS:
        axis = LENGTH_KINDS.index(auxiliary_kind) + 1
        return auxiliary_array.dtype.kind in "iu" and auxiliary_array.ndim == axis < values.ndim
    return auxiliary_kind == Auxiliary.PRESENT and auxiliary_array.dtype == bool


def _create_nested_lists(
    values: np.ndarray, lengths: list[np.ndarray | None], is_present: np.ndarray | None
) -> pa.Array:
    """`lengths` has an entry for each axis after the first. It is None for an unpadded axis."""
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], -1)
    is_null = ~is_present if is_present is not None and is_present.ndim == 1 else None
    if values.ndim == 1:
        if values.dtype.name in ("float16", "bfloat16"):
            values = values.astype(np.float32)
        return pa.array(values, pa.binary() if values.dtype.hasobject else None, is_null)
    outer_lengths, *inner_lengths = lengths or [None]
    row_count, padded_length = values.shape[:2]
    if outer_lengths is None:
        sizes = np.full(row_count, padded_length)
        is_data = None
    else:
        sizes = np.clip(outer_lengths, 0, padded_length)
        is_data = np.arange(padded_length) < sizes[:, None]

    def merge_first_axes(array: np.ndarray) -> np.ndarray:
        if is_data is None:
            return array.reshape(row_count * padded_length, *array.shape[2:])
        return array[is_data]

    items = _create_nested_lists(
        merge_first_axes(values),
        [None if array is None else merge_first_axes(array) for array in inner_lengths],
        None if is_present is None or is_present.ndim == 1 else merge_first_axes(is_present),
    )
    offsets = np.append(0, np.cumsum(sizes)).astype(np.int32)
    return pa.ListArray.from_arrays(
        offsets, items, mask=None if is_null is None else pa.array(is_null)
    )
