import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies

from t2r.jax_runtime.philox import generate_bits
from t2r.training import reserve_logical_cpus

WORDS = strategies.sampled_from([0, 2**32 - 1, 2**64 - 1]) | strategies.integers(0, 2**64 - 1)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 2, 6), "uint32"),
        ((5, 3), "uint32"),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [((), "uint32"), ((3, 2), "uint64"), ((7,), "uint64"), ((2, 4), "uint16")]
        ),
    ],
)
@hypothesis.given(words=strategies.tuples(WORDS, WORDS, WORDS))
def test_generate_bits_equals_xla_philox(shape, dtype, words):
    reserve_logical_cpus()  # JAX cannot add devices for later tests after its first computation.
    with jax.enable_x64():
        state = jax.numpy.array(np.array(words, np.uint64))
        algorithm = jax.lax.RandomAlgorithm.RNG_PHILOX
        expected = jax.lax.rng_bit_generator(state.view(np.uint32)[:4], shape, dtype, algorithm)
        # JAX's state has two words, and XLA then takes the key as the counter's high half.
        state = state.at[2].set(state[0])
        actual = jax.jit(generate_bits, static_argnums=(1, 2))(state, shape, np.dtype(dtype))
        np.testing.assert_array_equal(actual[1], expected[1])
        np.testing.assert_array_equal(actual[0][:2].view(np.uint32), expected[0])
