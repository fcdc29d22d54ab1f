"""Makes XLA draw the same uniform and normal values as TensorFlow's own kernels.

Both generate the same Philox bits, but convert them to floats differently.
"""

import math

import numpy as np
import tensorflow as tf

_MANTISSA_BITS = {tf.float32: 23, tf.float16: 10, tf.bfloat16: 7}
_MIN_UNIFORM = 1e-7  # Bounds the logarithm in the Box-Muller transform.


def draw_uniform(op: tf.Operation) -> tf.Tensor | None:
    """Returns a replacement for the output of StatelessRandomUniformV2, or None to keep it."""
    shape, dtype = op.outputs[0].shape, op.outputs[0].dtype
    if dtype not in _MANTISSA_BITS:
        return None
    return tf.cast(_convert_to_fraction(_draw_bits(op, list(shape)), dtype), dtype)


def draw_normal(op: tf.Operation) -> tf.Tensor | None:
    """Returns a replacement for the output of StatelessRandomNormalV2, or None to keep it."""
    shape, dtype = op.outputs[0].shape, op.outputs[0].dtype
    if dtype not in _MANTISSA_BITS or not shape.num_elements():
        return None
    value_count = shape.num_elements()
    pair_count = -(-value_count // 2)
    # The leading axis divides the batch axis, so that the reshape to `shape` keeps its sharding.
    row_count = math.gcd(pair_count, shape[0]) if shape.rank and value_count % 2 == 0 else 1
    bits = _draw_bits(op, [row_count, pair_count // row_count, 2])
    radius_uniform, angle_uniform = tf.unstack(_convert_to_fraction(bits, tf.float32), axis=-1)
    radius = tf.sqrt(-2 * tf.math.log(tf.maximum(radius_uniform, _MIN_UNIFORM)))
    angle = 2 * math.pi * angle_uniform
    values = tf.reshape(tf.stack([tf.sin(angle) * radius, tf.cos(angle) * radius], -1), [-1])
    return tf.cast(tf.reshape(values[:value_count], shape), dtype)


def _draw_bits(op: tf.Operation, shape: list[int]) -> tf.Tensor:
    _, key, counter, algorithm = op.inputs
    return tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=np.array(shape, np.int32), key=key, counter=counter, alg=algorithm, dtype=tf.int32
    )


def _convert_to_fraction(bits: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Returns the low bits that fit the mantissa of `dtype`, as a float32 fraction."""
    limit = 2 ** _MANTISSA_BITS[dtype]
    return tf.cast(tf.bitwise.bitwise_and(bits, limit - 1), tf.float32) * (1 / limit)
