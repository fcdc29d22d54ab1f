"""Validates tensors, arrays or other specs against specs."""

import collections
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from t2r.errors import find_closest_name, raise_problems
from t2r.specs.ragged import convert_to_padded
from t2r.specs.struct import TensorSpecStruct
from t2r.specs.structure import (
    flatten_spec_structure,
    flatten_specs,
    pack_flat_sequence_to_spec_structure,
)
from t2r.specs.tensor_spec import ExtendedTensorSpec
from t2r.specs.transforms import collect_auxiliary_specs, get_overlap_specs


def validate_and_flatten(
    expected_spec: object, actual_tensors_or_spec: object, ignore_batch: bool = False
) -> TensorSpecStruct:
    """Validates values and returns them flat, including undeclared values.

    Args:
        expected_spec: Nested specs.
        actual_tensors_or_spec: Nested tensors, arrays or specs.
        ignore_batch: Whether each value has a batch axis that its spec omits.

    Raises:
        T2RError: A required value is missing, or a dtype, shape or batch size differs.
    """
    values = flatten_spec_structure(actual_tensors_or_spec)
    problems = find_mismatches(expected_spec, values, ignore_batch)
    raise_problems("The values do not match their specs", problems)
    return values


def validate_and_pack(
    expected_spec: object, actual_tensors_or_spec: object, ignore_batch: bool = False
) -> Any:
    """Validates values and returns the declared values in the containers of `expected_spec`.

    Args:
        expected_spec: Nested specs.
        actual_tensors_or_spec: Nested tensors, arrays or specs.
        ignore_batch: Whether each value has a batch axis that its spec omits.

    Raises:
        T2RError: A required value is missing, or a dtype, shape or batch size differs.
    """
    values = validate_and_flatten(expected_spec, actual_tensors_or_spec, ignore_batch)
    return pack_flat_sequence_to_spec_structure(expected_spec, values)


def find_mismatches(
    expected_spec: object, actual: object, ignore_batch: bool = False
) -> Iterator[str]:
    """Yields a message for each value in `actual` that is missing or violates its spec."""
    specs = flatten_specs(expected_spec).to_dict()
    actual_specs = flatten_specs(actual).to_dict()
    keys_by_batch_size = collections.defaultdict(list)
    for key, spec in specs.items():
        shape = _get_expected_shape(spec, ignore_batch)
        shape_text = str(shape).replace("None", "batch", 1) if ignore_batch else str(shape)
        prefix = f"{key}: expected {spec.dtype.name} {shape_text}"
        if key not in actual_specs:
            if not spec.is_optional:
                match = find_closest_name(key, actual_specs.keys() - specs.keys())
                suggestion = f" (is it '{match}'?)" if match else ""
                yield f"{prefix}, but the key is missing{suggestion}"
            continue
        actual_dtype = actual_specs[key].dtype
        actual_shape = actual_specs[key].example_shape
        if actual_dtype != spec.dtype or not shape.is_compatible_with(actual_shape):
            yield f"{prefix}, found {actual_dtype.name} {actual_shape}"
        elif ignore_batch and actual_shape.rank and actual_shape[0] is not None:
            keys_by_batch_size[actual_shape[0]].append(key)
    if len(keys_by_batch_size) > 1:
        sizes = (f"{size} for {', '.join(keys)}" for size, keys in keys_by_batch_size.items())
        yield f"expected one batch size, found {'; '.join(sizes)}"


def conform_batch(
    feature_spec: object, label_spec: object, features: object, labels: object, heading: str
) -> tuple[TensorSpecStruct, TensorSpecStruct | None]:
    """Validates a batch, and returns flat structs of its declared and auxiliary tensors.

    Ragged and sparse tensors are returned padded. A size that is unknown during tracing is
    validated when the graph runs.

    Args:
        feature_spec: The nested specs of `features`.
        label_spec: The nested specs of `labels`.
        features: Nested batched tensors.
        labels: Nested batched tensors, or None.
        heading: The first line of the error message.
    """
    groups = {"features": (feature_spec, features)}
    if labels is not None:
        groups["labels"] = label_spec, labels
    specs = {}
    values = {}
    for name, (group_specs, group_values) in groups.items():
        values[name] = convert_to_padded(group_specs, group_values)
        auxiliary_specs = collect_auxiliary_specs(group_specs) | get_overlap_specs(group_specs)
        specs[name] = flatten_specs(group_specs) | {
            key: spec for key, spec in auxiliary_specs.items() if key in values[name]
        }
    raise_problems(heading, find_mismatches(specs, values, ignore_batch=True))
    results = {
        name: TensorSpecStruct(
            (key, _ensure_static_shape(values[name][key], spec))
            for key, spec in specs[name].items()
            if key in values[name]
        )
        for name in groups
    }
    return results["features"], results.get("labels")


def _ensure_static_shape(value: tf.Tensor, spec: ExtendedTensorSpec) -> tf.Tensor:
    shape = _get_expected_shape(spec, is_batched=True)
    if isinstance(value, tf.Tensor) and not value.shape.is_subtype_of(shape):
        return tf.ensure_shape(value, shape)
    return value


def _get_expected_shape(spec: ExtendedTensorSpec, is_batched: bool) -> tf.TensorShape:
    return tf.TensorShape([None] if is_batched else []).concatenate(spec.example_shape)
