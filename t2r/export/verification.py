"""Compares the outputs of an exported model with those of the model in memory."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from t2r.errors import T2RError
from t2r.export.serving_graph import RECORD_SIGNATURE, TENSOR_SIGNATURE
from t2r.export.warm_up import write_warm_up_request
from t2r.predictors.abstract_predictor import Outputs
from t2r.schema.manifest import Manifest

_TOLERANCE = 1e-3  # A fraction of the largest absolute value of each output.
_MIN_SCALE = 1e-3


@dataclasses.dataclass(frozen=True)
class ReferenceBatch:
    """A few training examples, and the outputs of the original model for them.

    Attributes:
        inputs: The batched inputs, in the order of the manifest's `input_names`.
        outputs: The expected outputs for `inputs`.
        records: The examples as serialized records, or empty if they have no record encoding.
        record_outputs: The expected outputs for `records`.
        is_random: Whether the model uses stateful random ops, so that only shapes are comparable.
    """

    inputs: list[np.ndarray]
    outputs: Outputs
    records: list[bytes]
    record_outputs: Outputs
    is_random: bool


def verify_saved_model(directory: Path, manifest: Manifest, reference: ReferenceBatch) -> None:
    """Loads a SavedModel, compares its signatures with `reference`, and adds a warm-up request.

    Raises:
        T2RError: An output differs from `reference`.
    """
    root = tf.saved_model.load(str(directory))
    signature = root.signatures[TENSOR_SIGNATURE]
    tensors = map(tf.constant, reference.inputs)
    inputs = dict(zip(manifest.input_names.values(), tensors, strict=True))
    compare_outputs("SavedModel", signature(**inputs), reference.outputs, reference.is_random)
    if reference.records:
        outputs = root.signatures[RECORD_SIGNATURE](records=tf.constant(reference.records))
        compare_outputs("record signature", outputs, reference.record_outputs, reference.is_random)
    write_warm_up_request(directory, signature, inputs)


def compare_outputs(
    description: str,
    outputs: Mapping[str, np.ndarray | tf.Tensor],
    expected_outputs: Outputs,
    shapes_only: bool,
) -> None:
    """Raises a T2RError that names `description` unless `outputs` match `expected_outputs`.

    Floats may differ by 0.1% of the largest expected value. Other dtypes must be equal.
    """
    for key, expected in expected_outputs.items():
        actual = np.asarray(outputs[key])
        prefix = f"The {description} differs from the original model in the output '{key}'"
        if actual.shape != expected.shape:
            raise T2RError(f"{prefix}: expected the shape {expected.shape}, got {actual.shape}.")
        if expected.dtype.kind == "f":
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=_MIN_SCALE)
            is_equal = np.allclose(actual, expected, rtol=0, atol=_TOLERANCE * scale)
        else:
            is_equal = np.array_equal(actual, expected)
        if not is_equal and not shapes_only:
            raise T2RError(f"{prefix}: expected {expected.ravel()[:3]}, got {actual.ravel()[:3]}.")
