"""Converts a user's arrays and lists to the padded batch that the record parser would produce."""

from typing import Any

import numpy as np
import tensorflow as tf

from t2r.errors import T2RError
from t2r.graphs.error_tags import extract_tag
from t2r.preprocessors.abstract_preprocessor import Batch
from t2r.schema.validation import ArrayValidator, is_list_of_sequences
from t2r.specs import ExtendedTensorSpec, TensorSpecStruct, collect_auxiliary_specs
from t2r.specs.arrays import create_default_auxiliary_arrays
from t2r.specs.ragged import convert_to_padded
from t2r.specs.validation import conform_batch


def convert_examples(
    values: tuple[TensorSpecStruct, TensorSpecStruct],
    specs: Batch,
    example_count: int,
    heading: str,
) -> Batch:
    """Returns validated (features, labels), with all optional and auxiliary arrays.

    Args:
        values: The features and the labels. Each is an array, a list of examples, or a ragged or
            sparse tensor.
        specs: The feature specs and the label specs. Without label specs, labels are ignored.
        example_count: The size of the first axis.
        heading: The first line of the error for a mismatch.
    """
    features, labels = values
    feature_spec, label_spec = specs
    return conform_batch(
        feature_spec,
        label_spec,
        _convert_group(features, feature_spec, "features", example_count),
        None if label_spec is None else _convert_group(labels, label_spec, "labels", example_count),
        heading,
    )


def _convert_group(
    values: TensorSpecStruct, specs: TensorSpecStruct, group: str, example_count: int
) -> dict[str, np.ndarray | tf.Tensor]:
    auxiliary_specs = collect_auxiliary_specs(specs)
    all_specs = specs | auxiliary_specs
    columns = {
        key: _convert_column(value, all_specs[key], f"{group}/{key}")
        if key in all_specs
        else np.zeros(example_count)  # Kept, so that an error can suggest it for a misspelled key.
        for key, value in values.items()
    }
    try:
        padded_columns = convert_to_padded(specs, columns).to_dict()
    except tf.errors.InvalidArgumentError as error:
        raise T2RError(f"In the {group}, {extract_tag(error) or error.message}") from None
    columns = padded_columns | {key: columns[key] for key in auxiliary_specs if key in columns}
    for key, spec in specs.items():
        is_provided = key in columns
        if not is_provided and spec.is_optional:
            shape = [example_count, *(size or 0 for size in spec.example_shape)]
            fill_value = b"" if spec.dtype == tf.string else 0
            columns[key] = np.full(shape, fill_value, spec.array_spec.numpy_dtype)
        if key in columns and len(columns[key].shape) - 1 == spec.example_shape.rank:
            column_shape = tuple(columns[key].shape)
            columns = (
                create_default_auxiliary_arrays(key, spec, column_shape, is_provided) | columns
            )
    return columns


def _convert_column(
    examples: Any, spec: ExtendedTensorSpec, path: str
) -> np.ndarray | tf.RaggedTensor | tf.SparseTensor:
    if isinstance(examples, tf.RaggedTensor | tf.SparseTensor):
        return tf.cast(examples, spec.dtype) if examples.dtype.is_floating else examples
    validator = ArrayValidator(spec.array_spec, path)
    has_variable_length = spec.is_sequence or spec.is_varlen
    if has_variable_length and is_list_of_sequences(examples) and any(map(len, examples)):
        return tf.RaggedTensor.from_tensor(*validator.stack_examples(examples))
    return validator.convert_dtype(examples)
