"""Tests how RegressionPolicy stacks a history of observations and executes a chunk of actions."""

import numpy as np
import pytest

from t2r import T2RError
from t2r.policies import RegressionPolicy
from t2r.predictors.abstract_predictor import LoadedModel
from t2r.predictors.checkpoint_predictor import LivePredictor
from t2r.schema.manifest import Manifest
from t2r.schema.spec import ArraySpec


def create_summing_policy(action_window, **options):
    """Returns a policy, and a list that records the inputs of its model.

    Each action is the sum of the observation window plus the index of the action in the chunk.
    """
    model_inputs = []
    manifest = Manifest(
        0,
        {"state": ArraySpec((2, 1), "float32", window=(-2, 0))},
        {"state": "a", "state_in_episode": "b"},
        {"state_in_episode": ArraySpec((2,), "bool")},
        outputs={"action": ArraySpec((len(action_window), 1), "float32", window=action_window)},
    )

    def run_model(arrays):
        model_inputs.append([array[0].ravel().tolist() for array in arrays])
        return {"action": arrays[0].sum(1, keepdims=True) + np.arange(len(action_window))[:, None]}

    predictor = LivePredictor(LoadedModel(manifest, run_model))
    return RegressionPolicy(predictor, **options), model_inputs


def run_episode(policy, shape):
    """Returns the actions for the observations 100, ..., 500, which all reuse one buffer."""
    policy.reset()
    observation = np.zeros(shape)
    actions = []
    for step in range(1, 6):
        observation[:] = 100 * step
        actions.append(policy.select_action(observation))
    return actions


@pytest.mark.parametrize("shape", [(1,), (4, 1)])
def test_select_action_predicts_new_chunk_after_execute_steps(shape):
    policy, _ = create_summing_policy((0, 1, 2, 3), execute_steps=3)
    expected = [np.full(shape, value) for value in (200, 201, 202, 600, 601)]
    np.testing.assert_equal([run_episode(policy, shape) for _ in range(2)], [expected] * 2)


@pytest.mark.parametrize("shape", [(1,), (4, 1)])
def test_select_action_passes_history_of_current_episode(shape):
    policy, model_inputs = create_summing_policy((0, 1, 2, 3), execute_steps=3)
    for _ in range(2):
        run_episode(policy, shape)
    assert model_inputs == [[[100, 100], [False, True]], [[200, 400], [True, True]]] * 2


def test_select_action_repeats_strided_action():
    policy, _ = create_summing_policy((0, 2))
    assert [policy.select_action([0]).item() for _ in range(5)] == [0, 0, 1, 1, 0]


def test_constructor_rejects_execute_steps_beyond_chunk():
    with pytest.raises(T2RError, match="4 steps"):
        create_summing_policy((0, 2), execute_steps=5)
