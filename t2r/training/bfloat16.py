"""Checks, before the first step, that bfloat16 does not remove or distort a model's inputs."""

import contextlib
import functools
from collections.abc import Callable

import keras
import tensorflow as tf
from absl import logging

from t2r.data import AbstractInputGenerator
from t2r.errors import T2RError, raise_problems
from t2r.graphs.inspection import find_ancestor_ops
from t2r.models import BuiltModel, keep_float32
from t2r.models.core.precision import describe_removed_tensor, get_removed_paths
from t2r.modes import SAMPLING_SEED, ModeKeys
from t2r.patching import patch_attribute
from t2r.preprocessors import AbstractPreprocessor
from t2r.preprocessors.abstract_preprocessor import Batch
from t2r.specs import TensorSpecStruct, flatten_spec_structure
from t2r.specs.transforms import get_auxiliary_specs
from t2r.training.bfloat16_rounding import find_rounding_errors, is_label_path

_TRACE_ERRORS = (ValueError, TypeError, tf.errors.OpError)
_TRACE_BATCH_SIZE = 2


def prepare_bfloat16(model: BuiltModel, generator: AbstractInputGenerator) -> None:
    """Validates a new bfloat16 run against its first batches. Does nothing for a float32 run.

    If bfloat16 cannot represent a label, the output layers are switched to float32. Call this
    after the statistics are fitted, and before the step is traced.

    Args:
        model: The model.
        generator: The training data.

    Raises:
        T2RError: The model reads an optional tensor, or an input with a large rounding error.
    """
    if model.preprocessor.defers_label_cast:
        raise_problems(
            "precision='bfloat16' would change what the model learns",
            find_removed_inputs(model, model.preprocessor)
            or find_rounding_problems(model, generator),
        )


def find_removed_inputs(model: BuiltModel, preprocessor: AbstractPreprocessor) -> list[str]:
    """Reports each optional tensor that the model reads in any mode and `preprocessor` removes."""
    source = model.model.preprocessor
    problems = []
    for mode in ModeKeys:
        if not (removed_paths := get_removed_paths(source, preprocessor, mode)):
            continue
        try:
            used_paths = _find_used_paths(model, mode, source)
        except _TRACE_ERRORS:
            _find_used_paths(model, mode)  # This raises if the error has another cause.
            problems.append(describe_removed_tensor(" or ".join(removed_paths)))
            continue
        specs = source.get_out_specs(mode)
        problems += [
            describe_removed_tensor(path)
            for path in removed_paths
            if used_paths & {path, *get_auxiliary_specs(path, specs[path])}
        ]
    return list(dict.fromkeys(problems))


def find_rounding_problems(model: BuiltModel, generator: AbstractInputGenerator) -> list[str]:
    """Reports inputs with a large rounding error, and switches output layers to float32 if needed.

    Args:
        model: A model whose preprocessor casts to bfloat16, and has fitted statistics.
        generator: The training data.
    """
    preprocessor, mode = model.preprocessor, ModeKeys.TRAIN
    errors = find_rounding_errors(preprocessor, generator)
    if not errors:
        return []

    specs = preprocessor.get_out_specs(mode)
    rounded_paths = {path for path in errors if specs[path].dtype == tf.bfloat16}
    rounded_paths &= _find_used_paths(model, mode)
    if model.precision == "bfloat16":  # These labels are rounded only for the network.
        label_paths = {f"labels/{key}" for key in preprocessor.get_deferred_cast_keys(mode)}
        network_paths = _find_used_paths(model, mode, compute_fn=BuiltModel.compute_outputs)
        rounded_paths |= label_paths & network_paths
    problems = [
        f"{error} Normalize it, or bind TPUPreprocessorWrapper.keep_float32 = "
        f"['{path.partition('/')[2]}']."
        for path, error in errors.items()
        if path in rounded_paths
    ]
    label_errors = [error for path, error in errors.items() if is_label_path(path)]
    if label_errors and not problems and model.precision == "bfloat16":
        try:
            _keep_output_layers_in_float32(model)
        except _TRACE_ERRORS:
            return [
                f"{label_errors[0]} The output layers cannot compute in float32, since the model "
                "combines their results with bfloat16 tensors. Normalize the label."
            ]
        logging.info(f"{label_errors[0]} The output layers therefore compute in float32.")
    return problems


def _compute_results(model: BuiltModel, batch: Batch, mode: ModeKeys) -> object:
    """Returns the predictions, or else the loss, the metrics and all values assigned to state."""
    if mode == ModeKeys.PREDICT:
        return model.predict(batch[0])
    scores = model.compute_scores(batch, mode)
    operations = tf.compat.v1.get_default_graph().get_operations()
    return scores.means, [op.inputs[1] for op in operations if op.type.startswith("Assign")]


def _find_used_paths(
    model: BuiltModel,
    mode: ModeKeys,
    source: AbstractPreprocessor | None = None,
    compute_fn: Callable[[BuiltModel, Batch, ModeKeys], object] = _compute_results,
) -> set[str]:
    """Traces the model, and returns the input paths whose values its results depend on.

    Args:
        model: The model.
        mode: The mode to trace.
        source: Provides the out-specs of the inputs. The default is the model's preprocessor.
        compute_fn: Computes the results.
    """
    features, labels = model.create_synthetic_batch(mode, _TRACE_BATCH_SIZE, preprocessor=source)
    if mode == ModeKeys.PREDICT and model.model.samples:
        features[SAMPLING_SEED] = tf.zeros([_TRACE_BATCH_SIZE], tf.int64)
    input_labels = None if mode == ModeKeys.PREDICT else labels
    inputs = flatten_spec_structure({"features": features, "labels": input_labels})
    device_specs = model.preprocessor.get_out_specs(mode)
    used_paths: set[str] = set()

    def cast_input(path: str, tensor: tf.Tensor) -> tf.Tensor:
        if path in device_specs and tensor.dtype.is_floating:
            return tf.cast(tensor, device_specs[path].dtype)
        return tf.cast(tensor, model.precision) if tensor.dtype == tf.float32 else tensor

    def trace_model(tensors: TensorSpecStruct) -> None:
        tensors = TensorSpecStruct((path, cast_input(path, x)) for path, x in tensors.items())
        batch = tensors.features, tensors.get("labels", TensorSpecStruct())
        results = compute_fn(model, batch, mode)
        ops = find_ancestor_ops(x.op for x in tf.nest.flatten(results) if tf.is_symbolic_tensor(x))
        used_refs = {x.ref() for op in ops if op.type != "Shape" for x in (*op.inputs, *op.outputs)}
        used_paths.update(path for path, x in tensors.items() if x.ref() in used_refs)

    def reject_variable(*_: object, **options: object) -> None:
        raise T2RError(f"The model created the variable {options.get('name')} after it was built.")

    with tf.variable_creator_scope(reject_variable):
        tf.function(trace_model, autograph=False).get_concrete_function(inputs)
    return used_paths


def _keep_output_layers_in_float32(model: BuiltModel) -> None:
    """Switches the layers from the loss back to the nearest layers with weights, inclusive."""
    producers: dict[tf.Operation, keras.Layer] = {}

    def record_call(
        layer: keras.Layer, call_fn: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        # tf.identity gives each layer its own output ops, even if it returns its input.
        outputs = tf.nest.map_structure(tf.identity, call_fn(*args, **kwargs))
        producers.update({x.op: layer for x in tf.nest.flatten(outputs)})
        return outputs

    def trace_losses(batch: Batch) -> None:
        with contextlib.ExitStack() as stack:
            for layer in model.layers:
                if not isinstance(layer, keras.Model):
                    call_fn = functools.partial(record_call, layer, layer.call)
                    stack.enter_context(patch_attribute(layer, "call", call_fn))
            losses = model.compute_scores(batch, ModeKeys.TRAIN).losses
        pending_ops = [loss.op for loss in losses.values()]
        visited_ops = set()
        while pending_ops:
            if (op := pending_ops.pop()) not in visited_ops:
                visited_ops.add(op)
                if op not in producers or not keep_float32(producers[op]).trainable_weights:
                    pending_ops += [x.op for x in op.inputs]

    batch = model.create_synthetic_batch(ModeKeys.TRAIN, _TRACE_BATCH_SIZE)
    tf.function(trace_losses, autograph=False).get_concrete_function(batch)
    for mode in (ModeKeys.TRAIN, ModeKeys.EVAL):
        _find_used_paths(model, mode)  # This raises if dtypes now conflict.
