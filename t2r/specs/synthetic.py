"""Generates synthetic data that satisfies specs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from t2r.errors import T2RError
from t2r.specs.arrays import create_default_auxiliary_arrays
from t2r.specs.structure import flatten_specs, pack_flat_sequence_to_spec_structure
from t2r.specs.transforms import collect_auxiliary_specs


def make_random_numpy(
    spec_structure: object,
    batch_size: int | None = 2,
    sequence_length: int = 3,
    seed: int | np.random.Generator | None = None,
) -> Any:
    """Returns random arrays in the containers of `spec_structure`.

    Floats are in [0, 1]. uint8 and uint16 cover their full range, like pixels. Other integers are
    0 or 1, which any classifier or embedding accepts. Auxiliary arrays declare no padding.

    Args:
        spec_structure: Nested specs.
        batch_size: The size of the batch axis. None omits that axis.
        sequence_length: The size of time axes and of all other unknown axes.
        seed: A seed or a generator. The default is nondeterministic.
    """
    rng = np.random.default_rng(seed)

    def sample_values(shape: list[int], dtype: tf.DType) -> np.ndarray:
        if dtype.is_floating or dtype.is_complex:
            return rng.random(shape, np.float32)
        max_value = dtype.max if dtype in (tf.uint8, tf.uint16) else 1
        return rng.integers(0, max_value, shape, np.uint16, endpoint=True)

    return _create_arrays(spec_structure, sample_values, batch_size, sequence_length)


def make_constant_numpy(
    spec_structure: object,
    constant_value: float,
    batch_size: int | None = 2,
    sequence_length: int = 3,
) -> Any:
    """Returns constant arrays in the containers of `spec_structure`.

    Args:
        spec_structure: Nested specs.
        constant_value: The value of all elements, except in auxiliary arrays.
        batch_size: The size of the batch axis. None omits that axis.
        sequence_length: The size of time axes and of all other unknown axes.
    """
    return _create_arrays(
        spec_structure, lambda shape, _: np.full(shape, constant_value), batch_size, sequence_length
    )


def _create_arrays(
    spec_structure: object,
    create_values: Callable[[list[int], tf.DType], np.ndarray],
    batch_size: int | None,
    sequence_length: int,
) -> object:
    specs = flatten_specs(spec_structure)
    batch_shape = [] if batch_size is None else [batch_size]
    arrays = {}
    auxiliary_arrays: dict[str, np.ndarray] = {}
    for key, spec in specs.items():
        if spec.shape.rank is None:
            raise T2RError(f"Cannot generate data for '{key}', whose rank is unknown.")
        sizes = [sequence_length if size is None else size for size in spec.example_shape]
        values = np.asarray(create_values(batch_shape + sizes, spec.dtype))
        if spec.dtype == tf.string:
            values = values.astype(bytes)
        arrays[key] = values.astype(spec.dtype.as_numpy_dtype)
        auxiliary_arrays |= create_default_auxiliary_arrays(key, spec, values.shape)
    for key in collect_auxiliary_specs(specs).keys() & arrays.keys():
        arrays[key] = auxiliary_arrays[key].astype(arrays[key].dtype)
    return pack_flat_sequence_to_spec_structure(spec_structure, arrays)
