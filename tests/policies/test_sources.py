import pytest

from t2r.errors import T2RError
from t2r.policies import RegressionPolicy
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.predictors import create_predictor


def select_state(observation, name=None, **other_specs):
    """Returns the feature 'state' that a policy builds from `observation`."""
    features = {"state": Spec([2], name=name), **other_specs}
    predictor = create_predictor(lambda batch: {"action": batch["state"]}, features, {})
    return RegressionPolicy(predictor).select_action(observation).tolist()


@pytest.mark.parametrize(
    ("name", "observation"),
    [
        (None, {"observation.state": [1, 2]}),
        (None, {"obs": {"State": [1, 2]}}),
        (None, {"observation.state_1": 2, "observation.state_0": 1}),
        (None, {"state": [1, 2], "observation.state": [8, 9]}),
        ("observation/joints", {"joints": [1, 2]}),
        ("joints", {"observation.state": [1, 2]}),
        ("joints[1:]", {"obs/joints": [0, 1, 2]}),
    ],
)
def test_policy_resolves_keys_like_training(name, observation):
    assert select_state(observation, name) == [1, 2]


def test_policy_stacks_batched_indexed_keys():
    assert select_state({"state_0": [1, 3, 5], "state_1": [2, 4, 6]}) == [[1, 2], [3, 4], [5, 6]]


def test_policy_rejects_indexed_keys_with_different_shapes():
    with pytest.raises(T2RError, match=r"\['state_0', 'state_1'\] cannot be read"):
        select_state({"state_0": [1, 3], "state_1": 2})


def test_policy_lists_ambiguous_keys():
    with pytest.raises(T2RError, match=r"ambiguous.*\['obs/state', 'observation.state'\]"):
        select_state({"obs/state": [1, 2], "observation.state": [1, 2]})


def test_policy_does_not_substitute_entry_of_other_feature():
    with pytest.raises(T2RError, match="state: expected .* the key is missing"):
        select_state({"obs/state": [1, 2]}, other=Spec([2], name="obs/state"))


def test_policy_slices_entry_of_other_feature():
    assert select_state({"joints": [1, 2, 3]}, "joints[:2]", joints=Spec([3])) == [1, 2]
