"""Detects NaN and infinity in arrays."""

from collections.abc import Mapping

import numpy as np

from t2r.errors import T2RError
from t2r.schema.auxiliary_keys import LENGTH_KINDS, Auxiliary

_FLOAT_KINDS = "fcV"  # bfloat16 has the kind 'V'.


def is_finite(array: np.ndarray) -> bool:
    """Returns whether `array` has no NaN and no infinity."""
    # A byte search avoids the fixed cost of a NumPy reduction, which dominates for small arrays.
    return array.dtype.kind not in _FLOAT_KINDS or 0 not in np.isfinite(array).tobytes()


def require_finite(array: np.ndarray, description: str) -> None:
    """Raises a T2RError that starts with `description` if `array` has a NaN or an infinity."""
    if not is_finite(array):
        value = array[~np.isfinite(array)][0]
        raise T2RError(f"{description}: expected finite numbers, found {value}")


def select_unpadded_values(batch: Mapping[str, np.ndarray], key: str) -> np.ndarray:
    """Returns the values of `batch[key]` that its presence flag and lengths do not mark as padding.

    Args:
        batch: Batched arrays, including any auxiliary arrays of `key`.
        key: The array to select from.
    """
    array = batch[key]
    is_data = np.ones(array.shape, bool)
    for kind in (Auxiliary.PRESENT, *LENGTH_KINDS):
        mask = batch.get(kind.build_key(key))
        if mask is None or mask.shape != array.shape[: mask.ndim]:
            continue
        if kind in LENGTH_KINDS:
            if mask.ndim == array.ndim:
                continue
            mask = np.arange(array.shape[mask.ndim]) < mask[..., None]
        is_data &= mask.astype(bool).reshape(mask.shape + (1,) * (array.ndim - mask.ndim))
    return array[is_data]
