import collections
import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from t2r.data.ordering import IndexRange, Mixture, create_training_order, shuffle_with_buffer


@given(st.lists(st.integers(0, 300), max_size=200), st.integers(0, 2000))
def test_shuffle_with_buffer_permutes_within_byte_limit(sizes, max_bytes):
    items = [bytes([index]) * size for index, size in enumerate(sizes)]
    buffered_bytes = 0

    def generate_items():
        nonlocal buffered_bytes
        for item in items:
            assert buffered_bytes <= max_bytes
            buffered_bytes += len(item)
            yield item

    shuffled_items = []
    for item in shuffle_with_buffer(generate_items(), len, max_bytes, np.random.default_rng(0)):
        buffered_bytes -= len(item)
        shuffled_items.append(item)
    assert collections.Counter(shuffled_items) == collections.Counter(items)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(0, 100), st.integers(0, 5))
def test_training_order_resumes_at_any_position(sizes, start, seed):
    sources = [IndexRange(10 * index, 10 * index + size) for index, size in enumerate(sizes)]
    expected = itertools.islice(create_training_order(sources, sizes, seed, 0), start, start + 20)
    actual = itertools.islice(create_training_order(sources, sizes, seed, start), 20)
    assert list(actual) == list(expected)


def test_mixture_keeps_weights_on_each_host_and_across_hosts():
    choices = np.array(
        [Mixture([3, 1], 0, (index, 8)).assign_sources(0, 400) for index in range(8)]
    )
    np.testing.assert_array_equal(choices.sum(axis=0), 2)
    np.testing.assert_allclose(choices.mean(axis=1), 0.25, atol=0.01)
