"""Traces a variant of the serving graph that LiteRT supports, and converts it."""

import dataclasses
import re
import zlib
from pathlib import Path

import tensorflow as tf

from t2r.export.assertions import ASSERTION_OPS, NestedAssertionError, collect_assertions
from t2r.export.serving_graph import TENSOR_SIGNATURE, ConcreteFunction, ServingGraph, Tensors
from t2r.export.verification import ReferenceBatch, compare_outputs
from t2r.graphs.inspection import get_op_types
from t2r.predictors.litert import load_litert
from t2r.schema.manifest import ASSERTIONS_OUTPUT, LITERT_MODEL, Manifest

_LITERT_SIGNATURE = "litert"
_MAX_REASON_LENGTH = 300


@dataclasses.dataclass(frozen=True)
class LiteRTSource:
    """The SavedModel signature to convert to LiteRT.

    Attributes:
        signature: The name of the signature.
        batch_size: Its static batch size, or None if that is dynamic.
        assertions: The message for each element of its output `ASSERTIONS_OUTPUT`.
        skip_reason: The reason not to convert the model, or None.
    """

    signature: str = TENSOR_SIGNATURE
    batch_size: int | None = None
    assertions: tuple[str, ...] = ()
    skip_reason: str | None = None


def trace_litert_function(graph: ServingGraph) -> tuple[LiteRTSource, ConcreteFunction]:
    """Returns the function to convert: `graph.tensor_function`, unless that needs changes."""
    op_types = get_op_types(graph.tensor_function)
    # LiteRT converts a loop, such as that of a recurrent layer, only for a static batch size.
    batch_size = 1 if "TensorListReserve" in op_types else None
    if batch_size is None and not op_types & ASSERTION_OPS:
        return LiteRTSource(), graph.tensor_function
    messages: list[str] = []

    def add_assertion_output(outputs: Tensors) -> Tensors:
        conditions, messages[:] = collect_assertions(tf.compat.v1.get_default_graph())
        flags = [tf.cast(condition, tf.int32) for condition in conditions]
        return outputs | {ASSERTIONS_OUTPUT: tf.stack(flags)} if flags else outputs

    try:
        function = graph.trace_tensor_function(batch_size, add_assertion_output)
    except NestedAssertionError as error:
        return LiteRTSource(skip_reason=str(error)), graph.tensor_function
    return LiteRTSource(_LITERT_SIGNATURE, batch_size, tuple(messages)), function


def add_litert_model(
    directory: Path, manifest: Manifest, source: LiteRTSource, reference: ReferenceBatch
) -> Manifest:
    """Adds a verified LiteRT model to an export, and returns the updated manifest.

    If conversion or verification fails, no model is added, and the manifest has the reason.
    """
    reason = source.skip_reason
    if not reason:
        try:
            return _convert_and_verify(directory, manifest, source, reference)
        except Exception as error:
            reason = _summarize_conversion_error(error)
    (directory / LITERT_MODEL).unlink(missing_ok=True)
    return dataclasses.replace(manifest, litert={"absent_because": reason})


def _convert_and_verify(
    directory: Path, manifest: Manifest, source: LiteRTSource, reference: ReferenceBatch
) -> Manifest:
    content = tf.lite.TFLiteConverter.from_saved_model(str(directory), [source.signature]).convert()
    (directory / LITERT_MODEL).write_bytes(content)
    metadata: dict[str, object] = {"crc32": zlib.crc32(content), "batch_size": source.batch_size}
    if source.assertions:
        metadata["assertions"] = list(source.assertions)
    manifest = dataclasses.replace(manifest, litert=metadata)
    model = load_litert(directory, manifest)
    for row_count in (None, 1):  # The entire batch, and a single example.
        outputs = model.run([array[:row_count] for array in reference.inputs])
        expected_outputs = {key: array[:row_count] for key, array in reference.outputs.items()}
        compare_outputs("LiteRT model", outputs, expected_outputs, reference.is_random)
    return manifest


def _summarize_conversion_error(error: Exception) -> str:
    """Quotes the unsupported ops or the first error line from the converter's long message."""
    message = str(error)
    if op_types := sorted(set(re.findall(r"'tf\.(\w+)' op is neither", message))):
        return f"LiteRT does not support the ops {', '.join(op_types)}."
    lines = re.findall(r"error: (.*)", message) or message.splitlines() or [type(error).__name__]
    return lines[0][:_MAX_REASON_LENGTH]
