"""Tensor specs, and functions that validate values and derive other specs."""

from t2r.specs import keras_support  # noqa: F401  Registers TensorSpecStruct with Keras.
from t2r.specs.masks import data_mask, mean_over_data
from t2r.specs.struct import TensorSpecStruct
from t2r.specs.structure import (
    flatten_spec_structure,
    flatten_specs,
    pack_flat_sequence_to_spec_structure,
)
from t2r.specs.synthetic import make_constant_numpy, make_random_numpy
from t2r.specs.tensor_spec import ExtendedTensorSpec
from t2r.specs.transforms import (
    add_sequence_length_specs,
    collect_auxiliary_specs,
    copy_tensorspec,
    filter_required_flat_tensor_spec,
    replace_dtype,
)
from t2r.specs.validation import validate_and_flatten, validate_and_pack

__all__ = [
    "ExtendedTensorSpec",
    "TensorSpecStruct",
    "add_sequence_length_specs",
    "collect_auxiliary_specs",
    "copy_tensorspec",
    "data_mask",
    "filter_required_flat_tensor_spec",
    "flatten_spec_structure",
    "flatten_specs",
    "make_constant_numpy",
    "make_random_numpy",
    "mean_over_data",
    "pack_flat_sequence_to_spec_structure",
    "replace_dtype",
    "validate_and_flatten",
    "validate_and_pack",
]
