"""Creates the auxiliary arrays of an unpadded array."""

import numpy as np

from t2r.specs.tensor_spec import ExtendedTensorSpec


def create_default_auxiliary_arrays(
    key: str, spec: ExtendedTensorSpec, shape: tuple[int, ...], is_present: bool = True
) -> dict[str, np.ndarray]:
    """Returns, by key, the auxiliary arrays of an array that has no padding.

    Args:
        key: The key of the array.
        spec: The spec of the array.
        shape: The shape of the array, including any batch axes.
        is_present: If False, the array has no data, so all lengths and flags are zero.
    """
    batch_rank = len(shape) - spec.example_shape.rank
    arrays = {}
    for kind, auxiliary_spec in spec.array_spec.get_auxiliary_specs().items():
        axis = batch_rank + auxiliary_spec.is_sequence
        value = shape[axis] if is_present and auxiliary_spec.dtype != "bool" else is_present
        arrays[kind.build_key(key)] = np.full(
            (*shape[:axis], *(size or 0 for size in auxiliary_spec.step_shape)),
            value,
            auxiliary_spec.numpy_dtype,
        )
    return arrays
