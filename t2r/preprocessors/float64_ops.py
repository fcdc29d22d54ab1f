"""Float64 arithmetic that converts to LiteRT, which can only cast and bitcast float64 tensors.

Near an offset, a float64 value is an int64 multiple of a power of two, so sums are exact in int64.
Elsewhere, and for NaN and infinity, float32 arithmetic gives the result.
"""

import numpy as np
import tensorflow as tf

_MANTISSA_BITS = 52
_FIXED_POINT_BITS = 60  # Bits of an offset. A value of 1.5 times the offset still fits in int64.


def subtract_offset(values: tf.Tensor, offset: np.ndarray) -> tf.Tensor:
    """Returns float64 `values` minus `offset` along the last axis, rounded once to float32."""
    float32_result = tf.cast(values, tf.float32) - offset.astype(np.float32)
    exponent, fixed_offset = _convert_to_fixed_point(offset)
    scaled_bits = tf.bitcast(values, tf.int64) + (exponent << _MANTISSA_BITS)
    fixed_values = tf.cast(tf.bitcast(scaled_bits, tf.float64), tf.int64)
    difference = tf.cast(fixed_values - fixed_offset, tf.float32)
    exact_result = difference * np.ldexp(np.float32(1), -exponent)
    return tf.where(_is_near_offset(float32_result, offset), exact_result, float32_result)


def add_offset(values: tf.Tensor, offset: np.ndarray) -> tf.Tensor:
    """Returns float32 `values` plus `offset` along the last axis, as float64."""
    float32_result = tf.cast(values + offset.astype(np.float32), tf.float64)
    exponent, fixed_offset = _convert_to_fixed_point(offset)
    total = tf.cast(values * np.ldexp(np.float32(1), exponent), tf.int64) + fixed_offset
    exact_bits = tf.bitcast(tf.cast(total, tf.float64), tf.int64) - (exponent << _MANTISSA_BITS)
    float32_bits = tf.bitcast(float32_result, tf.int64)
    bits = tf.where(_is_near_offset(values, offset), exact_bits, float32_bits)
    return tf.bitcast(bits, tf.float64)


def replace_dimensions(values: tf.Tensor, mask: np.ndarray, constants: np.ndarray) -> tf.Tensor:
    """Returns `values` with `constants` at the indices of the last axis where `mask` is true."""
    if values.dtype != tf.float64:
        return tf.where(mask, tf.constant(constants, values.dtype), values)
    bits = tf.where(mask, constants.view(np.int64), tf.bitcast(values, tf.int64))
    return tf.bitcast(bits, tf.float64)


def _convert_to_fixed_point(offset: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns int64 arrays `exponent` and `offset * 2**exponent`."""
    exponent = _FIXED_POINT_BITS - np.frexp(offset)[1].astype(np.int64)
    return exponent, np.ldexp(offset, exponent).astype(np.int64)


def _is_near_offset(differences: tf.Tensor, offset: np.ndarray) -> tf.Tensor:
    return tf.abs(differences) < np.abs(offset / 2).astype(np.float32)
