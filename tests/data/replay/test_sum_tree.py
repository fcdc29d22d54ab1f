import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from t2r.data.replay.sum_tree import SumTree


@given(st.integers(1, 700) | st.just(70_000), st.integers(0, 2**30))
def test_sum_tree_matches_a_cumulative_sum(size, seed):
    rng = np.random.default_rng(seed)
    tree = SumTree(size)
    weights = np.zeros(size)
    for _ in range(3):
        indices = rng.permutation(size)[: rng.integers(1, size + 1)]
        weights[indices] = rng.integers(0, 4, len(indices))
        weights[indices[0]] += 1
        tree[indices] = weights[indices]
    fractions = np.append(rng.random(50), [0, np.nextafter(1, 0)])
    targets = np.minimum(fractions * weights.sum(), weights.sum() - 1e-9)
    expected = np.searchsorted(weights.cumsum(), targets, "right")
    np.testing.assert_equal(tree.find_indices(fractions), expected)
    np.testing.assert_equal(tree[np.arange(size)], weights)
