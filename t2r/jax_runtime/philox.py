"""Philox 4x32-10 (Salmon et al. 2011) as elementwise ops, which XLA can partition.

XLA replicates `rng_bit_generator`, so each device would generate the bits of the global batch.
These are the same bits, and each device generates only those of its shard.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

_MULTIPLIERS = np.array([0xD2511F53, 0xCD9E8D57], np.uint64)
_KEY_INCREMENTS = np.array([0x9E3779B9, 0xBB67AE85], np.uint32)
_ROUND_COUNT = 10


def generate_bits(
    state: jax.Array, shape: tuple[int, ...], dtype: np.dtype
) -> tuple[jax.Array, jax.Array]:
    """Computes the same result as XLA's `rng_bit_generator` with the algorithm PHILOX.

    Args:
        state: Three uint64 values: the key, and the low and high half of the counter.
        shape: The shape of the random bits.
        dtype: The unsigned integer dtype of the random bits.

    Returns:
        The next state, and the random bits.
    """
    block_size = 2 if dtype.itemsize == 8 else 4
    row_size = math.prod(shape[1:])
    if row_size % block_size == 0:
        blocks = _enumerate_elements((shape[0], row_size // block_size))
        bits = jnp.stack(_generate_block(state, blocks, dtype), -1).reshape(shape)
    else:  # A block can span two rows, so each element computes its entire block.
        blocks, offsets = jnp.divmod(_enumerate_elements(shape), np.uint64(block_size))
        bits = jax.lax.select_n(offsets.astype(np.int32), *_generate_block(state, blocks, dtype))
    block_count = jnp.uint64(-(-math.prod(shape) // block_size))
    return jnp.stack([state[0], *_advance_counter(state, block_count)]), bits


def _enumerate_elements(shape: tuple[int, ...]) -> jax.Array:
    """Returns the row-major index of each element."""
    indices = jnp.zeros(shape, np.uint64)
    for axis, size in enumerate(shape):
        indices = indices * np.uint64(size) + jax.lax.broadcasted_iota(np.uint64, shape, axis)
    return indices


def _advance_counter(state: jax.Array, offset: jax.Array) -> tuple[jax.Array, jax.Array]:
    low_half = state[1] + offset
    return low_half, state[2] + (low_half < offset)


def _generate_block(state: jax.Array, offset: jax.Array, dtype: np.dtype) -> list[jax.Array]:
    words = [word for half in _advance_counter(state, offset) for word in _split_words(half)]
    keys = _split_words(state[0])
    for _ in range(_ROUND_COUNT):
        low_0, high_0 = _split_words(words[0].astype(np.uint64) * _MULTIPLIERS[0])
        low_1, high_1 = _split_words(words[2].astype(np.uint64) * _MULTIPLIERS[1])
        words = [high_1 ^ words[1] ^ keys[0], low_1, high_0 ^ words[3] ^ keys[1], low_0]
        keys = [keys[0] + _KEY_INCREMENTS[0], keys[1] + _KEY_INCREMENTS[1]]
    words = [word.astype(dtype) for word in words]
    if dtype.itemsize == 8:
        return [words[0] | words[1] << 32, words[2] | words[3] << 32]
    return words


def _split_words(values: jax.Array) -> list[jax.Array]:
    return [values.astype(np.uint32), (values >> 32).astype(np.uint32)]
