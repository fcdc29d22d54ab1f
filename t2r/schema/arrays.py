"""Converts values to a dtype without losing information."""

import numpy as np

from t2r.errors import T2RError


def convert_to_array(
    value: object, dtype: object, description: str, allow_integral_floats: bool = False
) -> np.ndarray:
    """Returns `value` as an array of `dtype`. Rounding of floats is the only permitted change.

    Args:
        value: An array, a list or a scalar.
        dtype: A NumPy or TensorFlow dtype. Strings become bytes in an object array.
        description: The prefix of error messages.
        allow_integral_floats: Whether floats such as 255.0 convert to an integer or bool dtype.

    Raises:
        T2RError: `value` is ragged, has an incompatible dtype, or does not fit in `dtype`.
    """
    numpy_dtype = np.dtype(getattr(dtype, "as_numpy_dtype", dtype))  # type: ignore[call-overload]
    try:
        array = np.asarray(value, object if numpy_dtype.hasobject else None)
    except ValueError as error:
        raise T2RError(f"{description}: expected an array, found rows of unequal length") from error
    if numpy_dtype.hasobject:
        if not all(isinstance(item, str | bytes) for item in array.flat):
            raise T2RError(f"{description}: expected strings, found {np.asarray(value).dtype.name}")
        encoded_items = [item.encode() if isinstance(item, str) else item for item in array.flat]
        return np.array(encoded_items, object).reshape(array.shape)
    if array.dtype == numpy_dtype:
        return array
    return _cast_numbers(array, numpy_dtype, description, allow_integral_floats)


def _cast_numbers(
    array: np.ndarray, dtype: np.dtype, description: str, allow_integral_floats: bool
) -> np.ndarray:
    is_integral = dtype.kind in "biu"
    if is_integral and not allow_integral_floats:
        widest_source_dtype = "int64"
    else:
        widest_source_dtype = "complex128" if dtype.kind == "c" else "float64"
    if array.size and not np.can_cast(array.dtype, widest_source_dtype, "same_kind"):
        raise T2RError(f"{description}: expected {dtype.name}, found {array.dtype.name}")
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(dtype)
    is_changed = result != array if is_integral else np.isinf(result) & np.isfinite(array)
    if is_changed.any():
        invalid_value = array[is_changed][0]
        raise T2RError(f"{description}: expected {dtype.name}, found the value {invalid_value}")
    return result
