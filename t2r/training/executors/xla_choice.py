"""Decides whether XLA compiles the training step.

The decision depends on the step's ops and not on timings, so it is reproducible.
"""

import re

import keras
import tensorflow as tf

from t2r.graphs.inspection import has_stateful_random_ops
from t2r.models import BuiltModel
from t2r.preprocessors.abstract_preprocessor import Batch

_SLOW_CPU_OPS = re.compile(r"Conv[23]?D?|Conv[23]D.+|DepthwiseConv.*|(Max|Avg)Pool.*|Resize.*")
_HOST_OPS = {"Assert", "CheckNumerics", "PrintV2", "PyFunc", "PyFuncStateless", "EagerPyFunc"}


def find_reason_against_xla(
    op_types: set[str], batch_spec: Batch, device_kind: str, built_model: BuiltModel
) -> str | None:
    """Returns the reason to disable XLA for a step with `op_types`, or None to enable it."""
    if not all(spec.shape.is_fully_defined() for spec in tf.nest.flatten(batch_spec)):
        return "batch shapes vary, and each shape would be compiled"
    if host_ops := op_types & _HOST_OPS:
        return f"it would ignore or reject the op {min(host_ops)}"
    if has_stateful_random_ops(op_types):
        return "it would ignore the seed of tf.random's stateful ops"
    if device_kind != "cpu":
        return None
    if any(map(_SLOW_CPU_OPS.fullmatch, op_types)):
        return "its convolutions and image ops are slow on a CPU"
    has_embedding = any(isinstance(layer, keras.layers.Embedding) for layer in built_model.layers)
    if has_embedding or "UnsortedSegmentSum" in op_types:
        return "it would not report an embedding index that is out of range"
    return None
