import numpy as np
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from t2r.layers import CrossEntropyMethod


@settings(max_examples=15)
@given(st.lists(st.floats(-4, 4), min_size=2, max_size=2), st.integers(0, 2**40))
def test_maximize_returns_nearest_action_within_bounds(goal, seed):
    scores_by_round = []

    def score_actions(actions):
        scores_by_round.append(-tf.norm(actions - goal, axis=-1))
        return scores_by_round[-1]

    cem = CrossEntropyMethod(256, 25, 6)
    action, value = cem.maximize(score_actions, [-1, 0], [1, 3], tf.constant([seed, 5], tf.int64))
    np.testing.assert_allclose(action, [np.clip(goal, [-1, 0], [1, 3])] * 2, atol=0.1)
    np.testing.assert_equal(value.numpy(), np.max(scores_by_round, (0, 2)))


def test_maximize_keeps_best_action_of_earlier_round():
    penalties = iter([0, 10, 20])
    action, value = CrossEntropyMethod().maximize(
        lambda actions: actions[..., 0] - next(penalties), [0], [1], tf.constant([0])
    )
    assert 0.9 < value[0] == action[0, 0] <= 1
