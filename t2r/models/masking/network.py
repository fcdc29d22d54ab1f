"""Calls a Keras network on padded sequences, so that the padding does not affect the outputs.

Keras drops a mask at an embedding or a convolution. So Sequential and functional models are run
layer by layer, and each tensor carries its sequence lengths in addition to any Keras mask.
"""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import TypeGuard

import keras
import tensorflow as tf
from keras import layers, tree

from t2r import keras_internals
from t2r.errors import T2RError
from t2r.models.core.tracking import find_instances
from t2r.models.masking import temporal_layers
from t2r.models.masking.padded_tensor import PaddedTensor, shift_steps

type Operation = keras.Operation | Callable[..., tf.Tensor]

_NONCAUSAL_LAYERS = (
    *(layers.MultiHeadAttention, layers.GroupQueryAttention, layers.Attention),
    *(layers.Bidirectional, layers.GlobalAveragePooling1D, *temporal_layers.GLOBAL_MAX_POOLS),
)


def call_masked(network: Operation, frames: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """Returns the outputs that `network` would compute for each sequence without its padding.

    Args:
        network: A Keras layer or model, or any callable. It may return a structure of tensors.
        frames: A tensor of shape `(batch, time, ...)`.
        lengths: The unpadded number of steps of each row.

    Raises:
        T2RError: A layer requires a mask after an unknown layer has changed the number of steps.
    """
    with warnings.catch_warnings():  # Keras also warns about layers that do use the mask.
        warnings.filterwarnings("ignore", ".* was passed an input with a mask")
        return _unwrap_tensors(_call_operation(network, PaddedTensor.create(frames, lengths)))


def _call_operation(operation: Operation, *args: object, **kwargs: object) -> object:
    """Calls `operation` on structures of PaddedTensor, and returns such a structure."""
    if isinstance(operation, keras.Sequential) and type(operation).call is keras.Sequential.call:
        outputs = args[0]
        for layer in operation.layers:
            outputs = _call_operation(layer, outputs)
        return outputs
    if keras_internals.is_functional_model(operation):
        tensors = keras_internals.standardize_inputs(operation, _unwrap_tensors(args[0]))
        pairs = zip(tensors, tree.flatten(args[0]), strict=True)
        inputs = [_wrap_tensor(tensor, [source]) for tensor, source in pairs]
        return keras_internals.run_functional_graph(operation, inputs, _call_operation)

    sequences = [x for x in tree.flatten((args, kwargs)) if _has_time_axis(x)]
    if sequences and not any(map(_has_valid_lengths, sequences)) and _is_noncausal(operation):
        raise T2RError(
            f"{operation} follows a layer that changes the number of steps in an unknown way, so "
            "its mask cannot be computed. Override a_func, and pass the layer a mask."
        )
    sequence = args[0] if args and _has_valid_lengths(args[0]) else None
    if sequence and (
        outputs := temporal_layers.call_temporal_layer(operation, sequence, *args[1:])
    ):
        return outputs
    outputs = _call_with_masks(operation, sequence, args, kwargs)
    if isinstance(operation, layers.GlobalAveragePooling1D):  # With keepdims, its rank stays 3.
        sequences = []
    return tree.map_structure(lambda x: _wrap_tensor(x, sequences), outputs)


def _call_with_masks(
    operation: Operation,
    sequence: PaddedTensor | None,
    args: Sequence[object],
    kwargs: dict[str, object],
) -> object:
    """Calls `operation` with the conjunction of the padding mask and Keras's own masks.

    `sequence` is `args[0]` if that has valid lengths, and otherwise None.
    """
    other_args, plain_kwargs = _unwrap_tensors((args[1:], kwargs))
    if sequence and isinstance(operation, layers.Softmax | layers.TimeDistributed):
        values = sequence.values
        if find_instances(operation, layers.BatchNormalization):
            # A batch norm that runs once per step cannot exclude padding from its statistics.
            values = temporal_layers.repeat_unpadded_steps(sequence)
        # The `mask` argument of these layers does not select steps, so the mask bypasses them.
        outputs = operation(_copy_with_mask(values, None), *other_args, **plain_kwargs)
        if (mask := keras_internals.get_mask(sequence.values)) is None:
            return outputs
        return tree.map_structure(lambda x: _copy_with_mask(x, mask), outputs)

    # The class has the original signature, since MAML and the fused batch norm replace `call`.
    parameters = inspect.signature(getattr(type(operation), "call", operation)).parameters
    if sequence and "mask" in parameters:
        return _call_with_mask_argument(operation, sequence, other_args, plain_kwargs)
    if any(map(_is_noncausal, find_instances(operation, keras.Layer).values())):
        args, kwargs = tree.map_structure(_attach_mask, (args, kwargs))
    return operation(*_unwrap_tensors(args), **_unwrap_tensors(kwargs))


def _call_with_mask_argument(
    operation: Operation, sequence: PaddedTensor, args: Sequence[object], kwargs: dict[str, object]
) -> object:
    values = sequence.values
    rank = values.shape.rank
    if isinstance(operation, layers.BatchNormalization) and rank != 3:
        if rank < 3 or operation.axis not in (-1, rank - 1):
            return operation(_copy_with_mask(values, None), *args, **kwargs)
        mask = tf.broadcast_to(sequence.get_mask(rank - 1), tf.shape(values)[:-1])
        outputs = operation(values, *args, **kwargs | {"mask": mask})
        return _copy_with_mask(outputs, keras_internals.get_mask(values))
    mask = _combine_masks(sequence, kwargs.get("mask"))
    outputs = operation(values, *args, **kwargs | {"mask": mask})
    if isinstance(operation, layers.RNN) and operation.go_backwards and operation.return_sequences:
        # The output is reversed in time, so its padding precedes its data.
        steps, *states = tree.flatten(outputs)
        return tree.pack_sequence_as(outputs, [shift_steps(steps, sequence.get_lengths()), *states])
    return outputs


def _combine_masks(sequence: PaddedTensor, mask: tf.Tensor | None = None) -> tf.Tensor:
    """Returns the conjunction of the padding mask and `mask`, which defaults to the Keras mask."""
    mask = keras_internals.get_mask(sequence.values) if mask is None else mask
    if mask is None:
        return sequence.get_mask()
    mask = tf.cast(mask, tf.bool)
    if mask.shape.rank != 2:  # A step of several values, such as token ids, is masked if all are.
        mask = tf.reduce_any(mask, list(range(2, mask.shape.rank)))
    return sequence.get_mask() & mask


def _attach_mask(value: object) -> object:
    if not _has_valid_lengths(value):
        return value
    return _copy_with_mask(value.values, _combine_masks(value))


def _copy_with_mask(values: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Sets the Keras mask on a copy of `values`, since other layers may read the original."""
    copy = tf.identity(values)
    keras_internals.set_mask(copy, mask)
    return copy


def _wrap_tensor(output: tf.Tensor, inputs: Sequence[object]) -> PaddedTensor:
    """Assigns `output` the lengths of the input whose time axis it has preserved, if any."""
    candidates = [
        dataclasses.replace(source, values=output)
        for source in inputs
        if _has_time_axis(source)
        and tf.is_tensor(output)
        and output.shape.rank >= min(source.values.shape.rank, 3)
    ]
    return max(candidates, key=_has_valid_lengths, default=PaddedTensor(output))


def _unwrap_tensors[T](structure: T) -> T:
    return tree.map_structure(lambda x: x.values if isinstance(x, PaddedTensor) else x, structure)


def _has_time_axis(value: object) -> TypeGuard[PaddedTensor]:
    return isinstance(value, PaddedTensor) and value.lengths is not None


def _has_valid_lengths(value: object) -> TypeGuard[PaddedTensor]:
    return isinstance(value, PaddedTensor) and value.has_valid_lengths


def _is_noncausal(layer: object) -> bool:
    """Returns whether an output of `layer` can depend on later steps, and so on the padding."""
    if isinstance(layer, layers.RNN):
        return layer.go_backwards or not layer.return_sequences
    return isinstance(layer, _NONCAUSAL_LAYERS)
