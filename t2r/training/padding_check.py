"""Detects a loss that depends on the amount of sequence padding, whichever layer causes that."""

import math

import tensorflow as tf

from t2r.data import AbstractInputGenerator
from t2r.errors import T2RError
from t2r.models import BuiltModel
from t2r.modes import ModeKeys
from t2r.schema.auxiliary_keys import Auxiliary
from t2r.specs import TensorSpecStruct, flatten_spec_structure

_BATCH_SIZE = 2
_PADDING_LENGTH = 13
_TOLERANCES = {"float32": 1e-3, "bfloat16": 3e-2}


def require_padding_invariance(model: BuiltModel, generator: AbstractInputGenerator) -> None:
    """Raises a T2RError if padding changes the loss of a batch of synthetic sequences."""
    specs = model.preprocessor.get_out_specs(ModeKeys.EVAL)
    sequence_paths = [path for path, spec in specs.items() if spec.is_unbounded]
    has_padding = generator.batch_size > 1 or generator.has_buckets
    if not sequence_paths or not has_padding:
        return
    features, labels = model.create_synthetic_batch(ModeKeys.EVAL, _BATCH_SIZE)
    batch = flatten_spec_structure({"features": features, "labels": labels})
    time_axis_paths = {  # Each sequence that has a length, and its per-step auxiliary tensors.
        key
        for path in sequence_paths
        if Auxiliary.LENGTH.build_key(path) in batch
        for key in (path, Auxiliary.PRESENT.build_key(path), Auxiliary.STEP_LENGTH.build_key(path))
    }
    padded_batch = TensorSpecStruct(
        (path, _pad_time_axis(x) if path in time_axis_paths and x.shape.rank >= 2 else x)
        for path, x in batch.items()
    )

    def compute_loss(tensors: TensorSpecStruct) -> float:
        inputs = tensors.features, tensors.get("labels", TensorSpecStruct())
        return float(model.compute_scores(inputs, ModeKeys.EVAL).means["loss"])

    try:
        expected, actual = compute_loss(batch), compute_loss(padded_batch)
    except ValueError, tf.errors.OpError:
        return  # The model has a maximum length, which the data need not exceed.
    is_close = math.isclose(actual, expected, rel_tol=_TOLERANCES[model.precision], abs_tol=1e-7)
    if not is_close and compute_loss(batch) == expected:  # Excludes a stochastic loss.
        raise T2RError(
            f"The loss depends on padding: it is {expected:.6g} without padding, and {actual:.6g} "
            "with padding. Average by data_mask, and use layers that are causal or take a mask. If "
            "all sequences have the same length, declare it in the spec's shape."
        )


def _pad_time_axis(tensor: tf.Tensor) -> tf.Tensor:
    padding = tf.zeros([tensor.shape[0], _PADDING_LENGTH, *tensor.shape[2:]], tensor.dtype)
    return tf.concat([tensor, padding], 1)
