"""Runs Keras operations that combine time steps and take no mask, so that they ignore padding."""

import tensorflow as tf
from keras import layers

from t2r.graphs.rows import expand_to_rank
from t2r.keras_internals import (
    GetItemOperation,
    MaxOperation,
    MeanOperation,
    MinOperation,
    SumOperation,
)
from t2r.models.masking.padded_tensor import PaddedTensor, gather_steps, get_step_count, shift_steps

_CONVOLUTIONS = (
    *(layers.Conv1D, layers.DepthwiseConv1D, layers.SeparableConv1D),
    *(layers.Conv2D, layers.DepthwiseConv2D, layers.SeparableConv2D, layers.Conv3D),
)
_TRANSPOSED_CONVOLUTIONS = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_AVERAGE_POOLS = (layers.AveragePooling1D, layers.AveragePooling2D, layers.AveragePooling3D)
_MAX_POOLS = (layers.MaxPooling1D, layers.MaxPooling2D, layers.MaxPooling3D)
_GLOBAL_AVERAGE_POOLS = (layers.GlobalAveragePooling2D, layers.GlobalAveragePooling3D)
_REDUCTIONS = (MeanOperation, SumOperation, MaxOperation, MinOperation)
GLOBAL_MAX_POOLS = (layers.GlobalMaxPooling1D, layers.GlobalMaxPooling2D, layers.GlobalMaxPooling3D)


def call_temporal_layer(layer: object, inputs: PaddedTensor, *args: object) -> PaddedTensor | None:
    """Returns the output of `layer` for each unpadded sequence, or None for an unsupported type."""
    values = inputs.values
    if getattr(layer, "data_format", None) == "channels_first":
        return None
    if isinstance(layer, (*_CONVOLUTIONS, *_AVERAGE_POOLS, *_MAX_POOLS)):
        return _call_sliding_window(layer, inputs)
    if isinstance(layer, GetItemOperation):
        return _call_get_item(layer, inputs, *args)
    if isinstance(layer, GLOBAL_MAX_POOLS):
        return PaddedTensor(layer(inputs.fill_padding(values[:, :1])))
    if isinstance(layer, _GLOBAL_AVERAGE_POOLS):
        return PaddedTensor(_call_average_pool(layer, inputs))
    if isinstance(layer, layers.Softmax) and _includes_time_axis(layer.axis, values.shape.rank):
        outputs = layer(values, mask=inputs.get_mask(values.shape.rank))
        return PaddedTensor.create(outputs, inputs.get_lengths())
    if isinstance(layer, _REDUCTIONS) and _includes_time_axis(layer.axis, values.shape.rank):
        if isinstance(layer, MeanOperation):
            return PaddedTensor(_call_average_pool(layer, inputs))
        fill_value = 0 if isinstance(layer, SumOperation) else values[:, :1]
        return PaddedTensor(layer(inputs.fill_padding(fill_value)))
    if isinstance(layer, layers.UpSampling1D):
        return PaddedTensor.create(layer(values), inputs.get_lengths() * layer.size)
    if isinstance(layer, (*_TRANSPOSED_CONVOLUTIONS, layers.ZeroPadding1D, layers.Cropping1D)):
        outputs = layer(inputs.fill_padding(0))
        stride = getattr(layer, "strides", [1])[0]
        padding_counts = get_step_count(values) - inputs.get_lengths()
        return PaddedTensor.create(outputs, get_step_count(outputs) - stride * padding_counts)
    return None


def _call_get_item(
    operation: GetItemOperation, inputs: PaddedTensor, key: object
) -> PaddedTensor | None:
    """Resolves a negative time index, as in `x[:, -1]`, against each row's unpadded length."""
    index = key[1] if isinstance(key, tuple) and len(key) > 1 and key[0] == slice(None) else None
    if not (isinstance(index, int) and index < 0):
        return None
    offsets = get_step_count(inputs.values) - inputs.get_lengths()
    return PaddedTensor(operation(shift_steps(inputs.values, offsets), key))


def repeat_unpadded_steps(inputs: PaddedTensor) -> tf.Tensor:
    """Returns the values with each row's padding replaced by repetitions of its other steps."""
    lengths = tf.maximum(tf.expand_dims(inputs.get_lengths(), 1), 1)
    indices = tf.range(get_step_count(inputs.values)) % lengths
    return gather_steps(inputs.values, indices)


def _call_sliding_window(layer: layers.Layer, inputs: PaddedTensor) -> PaddedTensor:
    """Calls a convolution or a pooling layer whose first spatial axis is time."""
    if isinstance(layer, _CONVOLUTIONS):
        window_size = (layer.kernel_size[0] - 1) * layer.dilation_rate[0] + 1
    else:
        window_size = layer.pool_size[0]
    stride = layer.strides[0]
    lengths = inputs.get_lengths()
    if layer.padding == "valid":
        lengths = tf.maximum((lengths - window_size) // stride + 1, 0)
        return PaddedTensor.create(layer(inputs.values), lengths)
    output_lengths = (lengths + stride - 1) // stride
    if layer.padding == "causal":
        return PaddedTensor.create(layer(inputs.values), output_lengths)

    fill_value = inputs.values.dtype.min if isinstance(layer, _MAX_POOLS) else 0

    def call_layer(values: tf.Tensor) -> tf.Tensor:
        """Calls the layer on `values` whose padding is `fill_value`."""
        if stride == 1 or window_size <= 2:
            return layer(values)
        return _call_strided_window(layer, values, lengths, window_size, stride, fill_value)

    outputs = call_layer(inputs.fill_padding(fill_value))
    if isinstance(layer, _AVERAGE_POOLS):
        outputs = tf.math.divide_no_nan(outputs, call_layer(_create_float_mask(inputs)))
    if isinstance(layer, _MAX_POOLS):  # The dtype's minimum would overflow in a later layer.
        outputs = PaddedTensor.create(outputs, output_lengths).fill_padding(0)
    return PaddedTensor.create(outputs, output_lengths)


def _call_strided_window(
    layer: layers.Layer,
    values: tf.Tensor,
    lengths: tf.Tensor,
    window_size: int,
    stride: int,
    fill_value: float,
) -> tf.Tensor:
    """Shifts each row, since the left padding of a strided 'same' window depends on the length."""

    def get_left_padding(length: int | tf.Tensor) -> tf.Tensor:
        return tf.maximum(window_size - (length - 1) % stride - 1, 0) // 2

    step_count = get_step_count(values)
    output_count = (step_count + stride - 1) // stride
    offsets = get_left_padding(lengths) - get_left_padding(stride)
    indices = tf.range((output_count + 1) * stride) - tf.expand_dims(offsets, 1)
    # After a dynamic tf.pad, the LiteRT converter would not know the number of channels.
    values = gather_steps(values, tf.clip_by_value(indices, 0, step_count - 1))
    is_in_range = (indices >= 0) & (indices < step_count)
    values = tf.where(expand_to_rank(is_in_range, values.shape.rank), values, fill_value)
    return layer(values)[:, :output_count]


def _call_average_pool(layer: layers.Layer, inputs: PaddedTensor) -> tf.Tensor:
    return tf.math.divide_no_nan(layer(inputs.fill_padding(0)), layer(_create_float_mask(inputs)))


def _create_float_mask(inputs: PaddedTensor) -> tf.Tensor:
    """Returns 1 for data and 0 for padding, in the shape of the values."""
    return tf.where(inputs.get_mask(inputs.values.shape.rank), tf.ones_like(inputs.values), 0)


def _includes_time_axis(axes: int | list[int] | None, rank: int) -> bool:
    return axes is not None and any(axis % rank == 1 for axis in tf.nest.flatten(axes))
