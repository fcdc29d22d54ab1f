"""Measures the error that rounding to bfloat16 would cause in the training data."""

import collections
import itertools

import numpy as np
import tensorflow as tf

from t2r.data import AbstractInputGenerator
from t2r.modes import ModeKeys
from t2r.preprocessors import AbstractPreprocessor
from t2r.specs import ExtendedTensorSpec, TensorSpecStruct, data_mask, flatten_spec_structure

# As fractions of the standard deviation. Normalized values are rounded by about 0.2% of it.
_MAX_LABEL_ERROR, _MAX_FEATURE_ERROR = 0.02, 0.25
# A sensor may be constant in the first batches and vary later, so a larger sample must confirm.
_SAMPLE_BATCH_COUNTS = (8, 1024)
_MAX_VALUES_PER_TENSOR = 2**23


def find_rounding_errors(
    preprocessor: AbstractPreprocessor, generator: AbstractInputGenerator
) -> dict[str, str]:
    """Describes each float32 tensor that bfloat16 would round significantly, by path.

    Args:
        preprocessor: Casts to bfloat16, and has fitted statistics.
        generator: The training data.
    """
    source = preprocessor.unwrap_bfloat16_cast()
    source_specs = source.get_out_specs(ModeKeys.TRAIN)
    specs = preprocessor.get_out_specs(ModeKeys.TRAIN)
    paths = [path for path in specs if source_specs[path].dtype == tf.float32]
    for batch_count in _SAMPLE_BATCH_COUNTS:
        max_value_count = _MAX_VALUES_PER_TENSOR // batch_count
        samples = collections.defaultdict(list)
        batches = generator.read_one_pass(source, ModeKeys.TRAIN)
        for features, labels in itertools.islice(batches, batch_count):
            batch = flatten_spec_structure({"features": features, "labels": labels})
            for path in paths:
                rows = _get_rows(batch, path, specs[path])
                samples[path].append(rows[:: rows.size // max_value_count + 1].copy())
        errors = {path: _describe_error(path, np.concatenate(x)) for path, x in samples.items()}
        paths = [path for path in errors if errors[path]]
        if not paths:
            break
    return {path: errors[path] for path in paths}


def is_label_path(path: str) -> bool:
    """Returns whether `path` is a label, or a label of a meta-learning condition set."""
    return path.startswith(("labels/", "features/condition/labels/"))


def _get_rows(batch: TensorSpecStruct, path: str, spec: ExtendedTensorSpec) -> np.ndarray:
    """Returns a tensor's values without padding, with a column for each dimension."""
    column_count = 1 if spec.is_varlen or not spec.shape.rank else spec.shape[-1] or 1
    values, mask = batch[path].numpy(), data_mask(batch, path)
    return (values if mask is None else values[mask]).reshape(-1, column_count)


def _describe_error(path: str, rows: np.ndarray) -> str:
    """Describes the rounding error if it exceeds the tolerance in any column, or returns ''."""
    if not rows.size:
        return ""
    exact_values = np.ma.masked_invalid(rows.astype(np.float64))
    rounded_values = rows.astype(tf.bfloat16.as_numpy_dtype).astype(np.float64)
    errors = np.abs(exact_values - rounded_values)
    std = exact_values.std(0)
    tolerances = _MAX_FEATURE_ERROR * std
    if is_label_path(path):  # Integer columns may be class indices, which must be exact.
        tolerances = _MAX_LABEL_ERROR * std * (exact_values != exact_values.round()).any(0)
    rms_errors = np.sqrt((errors**2).mean(0))
    is_excessive = ((rms_errors > tolerances) & (exact_values.ptp(0) > 0)).filled(False)
    if not is_excessive.any():
        return ""
    column = is_excessive.argmax()
    index = errors[:, column].argmax(), column
    return (
        f"bfloat16 would round {path} significantly: {exact_values[index]:.6g} becomes "
        f"{rounded_values[index]:.6g}, and its standard deviation is {std[column]:.3g}."
    )
