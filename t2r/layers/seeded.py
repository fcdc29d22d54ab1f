"""Random sampling that is determined by one integer seed per example.

TensorFlow's stateless ops take one seed for a whole batch, and LiteRT has none. These samplers
use integer arithmetic, so an example gets the same values in any batch and in any runtime.
"""

import math
from collections.abc import Sequence

import tensorflow as tf

# Cubing permutes the integers below a prime that is 2 modulo 3. Their products fit in 63 bits.
_PRIME = 2_147_483_579
_ROUND_KEYS = (1_013_904_223, 374_761_393, 668_265_263)
_STREAM_SIZE = 2**22


def sample_uniform(seeds: tf.Tensor, shape: Sequence[int], stream: int = 0) -> tf.Tensor:
    """Returns float32 samples in (0, 1), with the shape (batch, *shape).

    Args:
        seeds: One integer per example.
        shape: The shape of the samples of one example.
        stream: Selects one of several independent sequences for the same seeds.
    """
    counters = tf.range(math.prod(shape), dtype=tf.int64) + stream * _STREAM_SIZE
    hashes = _hash_integers(_hash_integers(tf.cast(seeds, tf.int64))[:, None] + counters)
    return tf.reshape((tf.cast(hashes % 2**23, tf.float32) + 0.5) / 2**23, [-1, *shape])


def sample_normal(seeds: tf.Tensor, shape: Sequence[int], stream: int = 0) -> tf.Tensor:
    """Returns standard normal samples, by the Box-Muller transform. See `sample_uniform`."""
    radial, angular = tf.unstack(sample_uniform(seeds, [2, *shape], stream), axis=1)
    return tf.sqrt(-2 * tf.math.log(radial)) * tf.cos(2 * math.pi * angular)


def sample_categorical(seeds: tf.Tensor, logits: tf.Tensor, stream: int = 0) -> tf.Tensor:
    """Returns indices into the last axis, sampled with the probabilities `softmax(logits)`."""
    gumbel = -tf.math.log(-tf.math.log(sample_uniform(seeds, logits.shape[1:], stream)))
    return tf.argmax(logits + gumbel, -1, tf.int32)


def derive_example_seeds(values: tf.Tensor) -> tf.Tensor:
    """Returns one seed per example, which depends only on the float values of that example."""
    bits = tf.cast(tf.bitcast(tf.cast(values, tf.float32), tf.int32), tf.int64)
    return tf.reduce_sum(bits, list(range(1, values.shape.rank))) % _PRIME


def _hash_integers(values: tf.Tensor) -> tf.Tensor:
    for key in _ROUND_KEYS:
        values = (values + key) % _PRIME
        values = values * values % _PRIME * values % _PRIME
    return values
