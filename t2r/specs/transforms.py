"""Derives new specs from declared specs. No function modifies its arguments."""

from typing import Any

import tensorflow as tf

from t2r.schema.auxiliary_keys import Auxiliary
from t2r.specs.struct import TensorSpecStruct
from t2r.specs.structure import flatten_specs, map_with_keys
from t2r.specs.tensor_spec import ExtendedTensorSpec


def replace_dtype(
    tensor_spec_struct: object, from_dtype: tf.DType, to_dtype: tf.DType
) -> TensorSpecStruct:
    """Returns flat specs with one dtype replaced.

    Args:
        tensor_spec_struct: Nested specs.
        from_dtype: The dtype to replace.
        to_dtype: The replacement.
    """
    specs = flatten_specs(tensor_spec_struct)
    return specs | {
        key: ExtendedTensorSpec.from_spec(spec, dtype=to_dtype)
        for key, spec in specs.items()
        if spec.dtype == tf.as_dtype(from_dtype)
    }


def filter_required_flat_tensor_spec(flat_tensor_spec: object) -> TensorSpecStruct:
    """Returns flat specs without the optional specs.

    Args:
        flat_tensor_spec: Flat or nested specs.
    """
    specs = flatten_specs(flat_tensor_spec)
    return TensorSpecStruct((key, spec) for key, spec in specs.items() if not spec.is_optional)


def copy_tensorspec(spec_structure: object, prefix: str = "", batch_size: int | None = None) -> Any:
    """Copies specs into the same containers.

    Args:
        spec_structure: Nested specs.
        prefix: If set, each name becomes `<prefix>/<name>`, or `<prefix>/<key>` without a name.
        batch_size: A positive value prepends an axis of that size, and -1 of unknown size.
    """

    def copy_spec(key: str, spec: tf.TensorSpec) -> ExtendedTensorSpec:
        name = f"{prefix}/{spec.name or key}" if prefix else spec.name
        return ExtendedTensorSpec.from_spec(spec, batch_size, name=name)

    return map_with_keys(copy_spec, spec_structure)


def add_sequence_length_specs(spec_structure: object) -> TensorSpecStruct:
    """Returns flat specs with a `<key>_length` spec for each sequence.

    Args:
        spec_structure: Nested specs. A length that they already declare is kept.
    """
    specs = flatten_specs(spec_structure)
    for key, spec in list(specs.items()):
        if spec.is_sequence:
            length_key = Auxiliary.LENGTH.build_key(key)
            specs.setdefault(length_key, get_auxiliary_specs(key, spec)[length_key])
    return specs


def get_auxiliary_specs(key: str, spec: ExtendedTensorSpec) -> dict[str, ExtendedTensorSpec]:
    """Returns, by key, the auxiliary specs of one tensor. Readers provide them even undeclared."""
    return {
        kind.build_key(key): ExtendedTensorSpec.from_array_spec(auxiliary_spec)
        for kind, auxiliary_spec in spec.array_spec.get_auxiliary_specs().items()
    }


def get_overlap_specs(spec_structure: object) -> dict[str, ExtendedTensorSpec]:
    """Returns the undeclared `<key>_overlap` specs, which only chunks of sequences have."""
    specs = flatten_specs(spec_structure)
    keys = [Auxiliary.OVERLAP.build_key(key) for key, spec in specs.items() if spec.is_unbounded]
    return {key: ExtendedTensorSpec((), tf.int64) for key in keys if key not in specs}


def collect_auxiliary_specs(spec_structure: object) -> dict[str, ExtendedTensorSpec]:
    """Returns, by key, the specs of all auxiliary tensors, such as `<key>_length`.

    Args:
        spec_structure: Nested specs. A declared auxiliary tensor keeps its declaration. If it is
            declared with a different `name`, it is an ordinary feature and is omitted.
    """
    specs = flatten_specs(spec_structure).to_dict()
    return {
        key: specs.get(key, auxiliary_spec)
        for owner_key, spec in specs.items()
        for key, auxiliary_spec in get_auxiliary_specs(owner_key, spec).items()
        if specs.get(key, auxiliary_spec).name in (None, key, auxiliary_spec.name)
    }


def add_auxiliary_specs(spec_structure: object) -> TensorSpecStruct:
    """Returns flat specs that include those of all auxiliary tensors."""
    return flatten_specs(spec_structure) | collect_auxiliary_specs(spec_structure)


def remove_auxiliary_specs(spec_structure: object) -> dict[str, ExtendedTensorSpec]:
    """Returns flat specs without those of declared auxiliary tensors."""
    auxiliary_specs = collect_auxiliary_specs(spec_structure)
    specs = flatten_specs(spec_structure)
    return {key: spec for key, spec in specs.items() if key not in auxiliary_specs}
