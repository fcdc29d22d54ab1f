import numpy as np
import pytest
import tensorflow as tf

from t2r.errors import T2RError
from t2r.policies import RegressionPolicy
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.predictors import create_predictor
from tests.policies.fakes import create_echo_policy

REJECTED_STATE = 99  # The model returns NaN for this state.


def create_chunk_policy():
    """Action i of a chunk of 3 is the sum of the last two states, plus i, plus a seeded draw."""

    def compute_chunk(batch):
        total = np.where(batch["state"] == REJECTED_STATE, np.nan, batch["state"]).sum(1)
        offsets = np.arange(3)[:, None] + batch["sampling_seed"][:, None, None] % 1000 / 1000
        return {"action": total[:, None] + offsets}

    features = {
        "state": Spec([2, 1], window=(-1, 0)),
        "gripper": Spec([2]),
        "force": Spec([1], name="wrist/load", is_optional=True),
        "sampling_seed": Spec([], tf.int64),
    }
    outputs = {"action": Spec([3, 1], window=range(3))}
    return RegressionPolicy(create_predictor(compute_chunk, features, outputs), seed=0)


def create_observation(state):
    return {"state": [state], "gripper": [0, 0]}


@pytest.mark.parametrize(
    ("invalid_observation", "message"),
    [
        ({}, "state: expected float32 .* the key is missing"),
        ({"stat": [7], "gripper": [0, 0]}, "is it 'stat'"),
        ({"state": [7], "gripper": [0, 0], "forces": [1]}, "found 'forces'"),
        ({"state": [7], "gripper": [0, 0], "wrist/loads": [1]}, "found 'wrist/loads'"),
        ({"state": [7, 7], "gripper": [0, 0]}, r"found \(2,\)"),
        ({"state": [7], "gripper": [0]}, r"found \(1,\)"),
        ({"state": [np.nan], "gripper": [0, 0]}, "'state': expected finite"),
        ({"state": [7], "gripper": [0, np.inf]}, "'gripper': expected finite"),
        ({"state": [[7]], "gripper": [[0, 0]]}, "earlier steps"),
        ([7], "Expected a dict"),
    ],
)
def test_rejected_observation_changes_no_state(invalid_observation, message):
    policy = create_chunk_policy()
    actions = []
    for state in range(1, 8):
        actions.append(policy.select_action(create_observation(state)).item())
        with pytest.raises(T2RError, match=message):
            policy.select_action(invalid_observation)
    assert np.floor(actions).tolist() == [2, 3, 4, 7, 8, 9, 13]


def test_rejected_output_changes_no_state():
    policy, reference_policy = create_chunk_policy(), create_chunk_policy()
    for step in range(7):
        if step % 3 == 0:
            with pytest.raises(T2RError, match="output 'action': expected finite"):
                policy.select_action(create_observation(REJECTED_STATE))
        observation = create_observation(step)
        assert policy.select_action(observation) == reference_policy.select_action(observation)


def test_stateless_policy_accepts_varying_batch_size():
    policy = create_echo_policy()
    assert [len(policy.select_action(np.zeros((size, 3)))) for size in (1, 2)] == [1, 2]


def test_reset_fixes_batch_size():
    policy = create_echo_policy()
    policy.reset(4)
    with pytest.raises(T2RError, match=r"batch shape \(4,\), but the observation has \(\)"):
        policy.select_action(np.zeros(3))


def test_stateful_policy_rejects_changed_batch_size():
    policy = create_echo_policy(max_action_change=1)
    policy.select_action(np.zeros((2, 3)))
    with pytest.raises(T2RError, match="batch shape"):
        policy.select_action(np.zeros(3))


def create_length_predictor(max_length):
    features = {"x": Spec([max_length], varlen_default_value=float("nan"))}
    return create_predictor(lambda batch: {"action": batch["x_length"]}, features, {})


def test_policy_accepts_restored_model_with_same_specs_during_episode():
    policy = RegressionPolicy(create_length_predictor(3))
    policy.select_action([1])
    policy.predictor._model = create_length_predictor(3)._model
    assert policy.select_action([1, 2]) == 2


def test_policy_rejects_restored_model_with_other_specs_during_episode():
    policy = RegressionPolicy(create_length_predictor(3))
    policy.select_action([1])
    policy.predictor._model = create_length_predictor(4)._model
    with pytest.raises(T2RError, match="other specs"):
        policy.select_action([1])
