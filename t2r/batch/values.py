"""Converts the JSON or Python values of rows to feature columns."""

import contextlib
import math
from collections.abc import Sequence

import numpy as np

from t2r.batch.rows import FeatureColumn
from t2r.errors import T2RError
from t2r.schema.finite import require_finite
from t2r.schema.spec import ArraySpec
from t2r.schema.validation import ArrayValidator


def create_feature_column(
    values: Sequence[object], key: str, spec: ArraySpec
) -> tuple[FeatureColumn, dict[int, str]]:
    """Converts one value per row to the dtype and rank of `spec`. The model validates the sizes.

    Args:
        values: Arrays, lists or scalars. None is an absent value.
        key: The feature's key, for error messages.
        spec: The feature's spec.

    Returns:
        The column, and an error message by index for each invalid value.
    """
    validator = ArrayValidator(spec, key)
    with contextlib.suppress(ValueError):
        batch = validator.convert_dtype(values)
        require_finite(batch, key)
        if batch.ndim == len(spec.example_shape) + 1:
            return batch, {}
    arrays: list[np.ndarray | None] = [None] * len(values)
    errors = {}
    for index, value in enumerate(values):
        try:
            arrays[index] = None if value is None else _convert_row_value(value, validator)
        except ValueError as error:
            errors[index] = f"{error}."
    return arrays, errors


def unflatten_last_axis(array: np.ndarray, spec: ArraySpec) -> np.ndarray:
    """Reshapes the last axis of `array` to an example of `spec`, if the sizes allow it."""
    *batch_shape, value_count = array.shape
    if not spec.example_shape:
        return array.reshape(batch_shape) if value_count == 1 else array
    inner_shape = [size or 0 for size in spec.example_shape[1:]]
    inner_size = math.prod(inner_shape)
    if not inner_size or value_count % inner_size:
        return array
    return array.reshape([*batch_shape, value_count // inner_size, *inner_shape])


def _convert_row_value(value: object, validator: ArrayValidator) -> np.ndarray:
    array = validator.convert_dtype(value)
    require_finite(array, validator.description)
    shape = validator.spec.example_shape
    if array.ndim <= 1 and array.ndim != len(shape):
        array = unflatten_last_axis(array.reshape(-1), validator.spec)
    if array.ndim != len(shape):
        raise T2RError(f"{validator.description}: expected the shape {shape}, found {array.shape}")
    return array
