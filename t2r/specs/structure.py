"""Converts between nested structures and flat structs."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from t2r.errors import T2RError, format_suggestion, raise_problems
from t2r.specs.struct import TensorSpecStruct, get_named_children
from t2r.specs.tensor_spec import ExtendedTensorSpec


def flatten_spec_structure(spec_structure: object, filter_none: bool = True) -> TensorSpecStruct:
    """Flattens a nested structure to `a/b` keys, in order.

    Args:
        spec_structure: Nested dicts, named tuples and lists of specs, tensors or arrays.
        filter_none: Whether to omit leaves that are None.

    Raises:
        T2RError: `spec_structure` is not a container, or a leaf has no shape or dtype.
    """
    if not _is_container(spec_structure):
        raise T2RError(
            "Expected specs or tensors in a TensorSpecStruct, dict, named tuple or list, "
            f"found a bare {type(spec_structure).__name__}."
        )
    leaves = list(_iterate_leaves(spec_structure, ""))
    raise_problems(
        "Every entry must be a spec, a tensor or an array",
        (
            f"{key}: found {type(leaf).__name__}"
            for key, leaf in leaves
            if leaf is not None and not (hasattr(leaf, "shape") and hasattr(leaf, "dtype"))
        ),
    )
    return TensorSpecStruct(pair for pair in leaves if not (filter_none and pair[1] is None))


def flatten_specs(spec_structure: object) -> TensorSpecStruct:
    """Flattens a nested structure, and converts each leaf to an ExtendedTensorSpec.

    Args:
        spec_structure: Nested specs, tensors or arrays. None gives an empty struct.
    """
    leaves = flatten_spec_structure({} if spec_structure is None else spec_structure)
    return TensorSpecStruct((key, _convert_to_spec(leaf)) for key, leaf in leaves.items())


def pack_flat_sequence_to_spec_structure(spec_structure: object, flat_sequence: object) -> Any:
    """Arranges values in the containers of `spec_structure`, matching them by key.

    Args:
        spec_structure: Nested specs.
        flat_sequence: The values, flat or nested. Values without a spec are omitted.

    Returns:
        A structure like `spec_structure`. An optional spec without a value becomes None.

    Raises:
        T2RError: A required spec has no value.
    """
    values = flatten_spec_structure(flat_sequence).to_dict()
    raise_problems(
        "Required keys have no value",
        (
            f"{key}: {format_suggestion(key, values)}"
            for key, spec in flatten_specs(spec_structure).items()
            if not spec.is_optional and key not in values
        ),
    )
    return map_with_keys(lambda key, _: values.get(key), spec_structure)


def map_with_keys(fn: Callable[[str, tf.Tensor], object], structure: Any, prefix: str = "") -> Any:
    """Returns the same containers, with `fn(flat_key, leaf)` for each leaf that is not None."""
    if not _is_container(structure):
        return None if structure is None else fn(prefix[:-1], structure)
    results = {
        key: map_with_keys(fn, child, f"{prefix}{key}/") for key, child in _get_items(structure)
    }
    if get_named_children(structure) is None:
        return type(structure)(results.values())
    if isinstance(structure, tuple):
        return type(structure)(**results)
    return type(structure)(results)


def _convert_to_spec(leaf: tf.TensorSpec | tf.Tensor) -> ExtendedTensorSpec:
    if isinstance(leaf, ExtendedTensorSpec):
        return leaf
    if isinstance(leaf, tf.TensorSpec):
        return ExtendedTensorSpec.from_spec(leaf)
    return ExtendedTensorSpec.from_tensor(leaf)


def _is_container(value: object) -> bool:
    return isinstance(value, list | tuple) or get_named_children(value) is not None


def _get_items(container: Any) -> Iterable[tuple[Any, object]]:
    children = get_named_children(container)
    return enumerate(container) if children is None else children.items()


def _iterate_leaves(container: object, prefix: str) -> Iterator[tuple[str, object]]:
    for key, child in _get_items(container):
        if _is_container(child):
            yield from _iterate_leaves(child, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", child
