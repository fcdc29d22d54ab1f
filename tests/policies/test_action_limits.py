import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from t2r.errors import T2RError
from tests.policies.fakes import create_echo_policy, create_echo_predictor


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [-1.2, 110, 0.3]),
        ({"action_margin": 0}, [-1, 100, 0.3]),
        ({"action_margin": np.inf}, [-5, 500, 0.3]),
        ({"action_margin": None}, [-5, 500, 0.79]),
        ({"action_key": "other"}, [-5, 500, 0.79]),
    ],
)
def test_action_is_bounded_to_training_range(options, expected):
    action = create_echo_policy(**options).select_action([-5, 500, 0.79])
    np.testing.assert_array_equal(action, np.float32(expected), strict=True)


def test_integer_action_stays_within_limits():
    action_range = {"low": [1, -9, 3], "high": [9, -1, 3]}
    policy = create_echo_policy(action_range, tf.int32, max_action_change=2.5)
    actions = [policy.select_action(x).tolist() for x in ([-5, 5, 0], [9, -9, 9])]
    assert actions == [[1, -1, 3], [3, -3, 3]]


def test_change_limit_applies_within_episode():
    policy = create_echo_policy(max_action_change=[0.25, 40, 1])
    policy.select_action([0, 0, 0])[:] = 50  # The caller may modify the returned array.
    actions = [policy.select_action([-1, 100, 0])[:2].tolist() for _ in range(3)]
    assert actions == [[-0.25, 40], [-0.5, 80], [-0.75, 100]]
    policy.reset()
    assert policy.select_action([1, 0, 0])[:2].tolist() == [1, 0]


@given(st.integers(0, 2**32), st.floats(0, 2), st.floats(0, 50))
def test_actions_satisfy_all_limits(seed, margin, max_change):
    policy = create_echo_policy(action_margin=margin, max_action_change=max_change)
    requests = np.random.default_rng(seed).normal(0, 200, (6, 4, 3))
    actions = np.stack([policy.select_action(batch) for batch in requests])
    assert np.abs(actions[..., 0]).max() <= 1 + 2 * margin + 1e-4
    assert np.abs(actions[..., 1] - 50).max() <= 50 + 100 * margin + 1e-4
    assert (actions[..., 2] == np.float32(0.3)).all()
    assert np.abs(np.diff(actions, axis=0)).max() <= max_change + 1e-4


def test_action_range_follows_restored_model():
    policy = create_echo_policy(action_margin=0)
    policy.predictor._model = create_echo_predictor({"low": [2] * 3, "high": [3] * 3})._model
    assert policy.select_action([0, 0, 9]).tolist() == [2, 2, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action_margin": -0.1}, "action_margin must be at least 0"),
        ({"action_margin": np.nan}, "action_margin must be at least 0"),
        ({"max_action_change": np.nan}, "max_action_change must be at least 0"),
        ({"max_action_change": [1, 2]}, "one for each dimension"),
        ({"action_range": {"low": [1] * 3, "high": [0] * 3}}, "low <= high"),
        ({"action_range": {"low": [1] * 3}}, "must have 'low' and 'high'"),
    ],
)
def test_invalid_limits_are_rejected(options, message):
    with pytest.raises(T2RError, match=message):
        create_echo_policy(**options)
