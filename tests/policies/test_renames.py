"""Policies accept the dataset's keys for the features that a generator's `rename` provided."""

import functools

import numpy as np
import pytest

from t2r.data import EpisodeInputGenerator
from t2r.errors import T2RError
from t2r.export import export_model
from t2r.layers import ResidualMLP
from t2r.models import BehaviorCloningModel
from t2r.policies import RegressionPolicy
from t2r.predictors import CheckpointPredictor
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.training import train_eval_model
from tests.fixtures.predictors import create_predictor

RENAME = {"position": "state[1:]", "velocity": ["vx", "vy"], "force": "wrench"}
DATASET_STEP = {"state": [9, 0.1, 0.2], "vx": 0.3, "vy": 0.4, "force": [9.0], "wrench": [0.5]}
NAMED_STEP = {"position": [0.1, 0.2], "velocity": [0.3, 0.4], "force": [0.5]}


def create_policy(*renames, features=None, labels=None, shadowed_names=()):
    """Returns a policy whose action is its feature 'x'."""
    description = {"renames": renames, "shadowed_names": shadowed_names}
    predictor = create_predictor(
        lambda batch: {"action": batch["x"]},
        features or {"x": Spec([2])},
        {},
        labels,
        policy={"dataset": description},
    )
    return RegressionPolicy(predictor)


@pytest.mark.parametrize(
    ("keys", "observation"),
    [
        (["a"], {"x": [1, 2]}),
        (["a"], {"a": [1, 2]}),
        (["observation.a"], {"obs": {"a": [1, 2]}}),
        (["a"], {"a_0": 1, "a_1": 2}),
        (["a"], {"x": [1, 2], "a": [8, 9]}),
        (["a[1:]"], {"a": [0, 1, 2]}),
        (["a[1:]"], np.array([0, 1, 2])),
        (["a[1:]"], np.array([1, 2])),
        (["x[1:]"], {"x": [0, 1, 2]}),
        (["x[1:]"], {"x": [1, 2]}),
        (["a", "b"], {"a": 1, "b": 2}),
        (["a", "b"], {"a": [1], "b": [2]}),
        (["a[2]", "b"], {"a": [0, 0, 1], "b": 2}),
        (["x", "b"], {"x": [1], "b": 2}),
        (["x", "b"], {"x": [1, 2], "b": 9}),
    ],
)
def test_policy_accepts_spec_name_or_dataset_keys(keys, observation):
    assert create_policy({"x": keys}).select_action(observation).tolist() == [1, 2]


@pytest.mark.parametrize("batch_size", [1, 2, 3])
@pytest.mark.parametrize("shapes", [[(), ()], [(1,), ()], [(1,), (1,)], [(2,), ()], [(2,), (3,)]])
def test_policy_concatenates_batched_values(shapes, batch_size):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(99, size=(batch_size, *shape)) for shape in shapes)
    expected = np.column_stack([a, b])
    policy = create_policy({"x": ["a", "b"]}, features={"x": Spec(expected.shape[1:])})
    policy.reset(batch_size)
    assert policy.select_action({"a": a, "b": b}).tolist() == expected.tolist()


@pytest.mark.parametrize(("key", "value"), [("a", [0, 7]), ("x", [0, 7]), ("x", 7)])
def test_policy_selects_scalar_feature(key, value):
    policy = create_policy({"x": [f"{key}[1]"]}, features={"x": Spec([])})
    assert policy.select_action({key: value}).tolist() == 7


def test_policy_slices_bare_array_into_several_features():
    features = {"x": Spec([2]), "y": Spec([1])}
    policy = create_policy({"x": ["a[1:]"], "y": ["a[:1]"]}, features=features)
    assert policy.select_action(np.array([0, 1, 2])).tolist() == [1, 2]


@pytest.mark.parametrize("observation", [{"x": [8, 9], "a": [1, 2]}, {"x": [1, 2]}])
def test_dataset_key_has_precedence_over_shadowed_name(observation):
    policy = create_policy({"x": ["a"]}, shadowed_names=["x"])
    assert policy.select_action(observation).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("rename", "observation"),
    [
        ({"x": ["y"], "y": ["x"]}, {"x": [1, 2], "y": [8, 9]}),
        ({"w": ["x"], "x": ["y"], "y": ["z"]}, {"w": [0, 0], "x": [1, 2], "y": [8, 9]}),
        ({"w": ["x"], "x": ["y"], "y": ["z"]}, {"x": [0, 0], "y": [1, 2], "z": [8, 9]}),
    ],
)
def test_policy_resolves_names_that_are_also_dataset_keys(rename, observation):
    features = dict.fromkeys(rename, Spec([2]))
    policy = create_policy(rename, features=features, shadowed_names=["x", "y"])
    assert policy.select_action(observation).tolist() == [1, 2]


@pytest.mark.parametrize("observation", [{"a": [1, 2]}, {"b": [1, 2]}])
def test_policy_accepts_keys_of_each_dataset(observation):
    assert create_policy({"x": ["a"]}, {"x": ["b"]}).select_action(observation).tolist() == [1, 2]


def test_policy_rejects_keys_of_several_datasets_without_spec_name():
    policy = create_policy({"x": ["a"]}, {"x": ["b"]})
    observation = {"a": [3, 4], "b": [5, 6]}
    assert policy.select_action(observation | {"x": [1, 2]}).tolist() == [1, 2]
    with pytest.raises(T2RError, match=r"'x' is ambiguous.*\['a', 'b'\]"):
        policy.select_action(observation)


@pytest.mark.parametrize("observation", [{"a": [1, 2]}, {"a": [1, 2, 3], "b": [4]}])
def test_policy_rejects_missing_or_oversized_dataset_values(observation):
    with pytest.raises(T2RError, match=r"x: expected float32 \(3,\)"):
        create_policy({"x": ["a", "b"]}, features={"x": Spec([3])}).select_action(observation)


@pytest.mark.parametrize(("key", "expected"), [("state", [0, 0, 1]), ("command", [0, 1, 2])])
def test_only_predicted_dataset_key_is_value_of_previous_step(key, expected):
    policy = create_policy(
        {"x": [f"{key}[1:]"], "action": ["command"]},
        features={"x": Spec([1, 1], window=(-1,))},
        labels={"action": Spec([2])},
    )
    assert [policy.select_action({key: [9, step]}).item() for step in range(3)] == expected


@pytest.fixture
def generator(tmp_path):
    rng = np.random.default_rng(0)
    shapes = {key: np.shape(value) for key, value in DATASET_STEP.items()} | {"action": (2,)}
    arrays = {key: rng.random((32, *shape), np.float32) for key, shape in shapes.items()}
    np.savez(tmp_path / "episode.npz", **arrays)
    return EpisodeInputGenerator(tmp_path / "episode.npz", 8, rename=RENAME)


def create_model(generator):
    encoder_cls = functools.partial(ResidualMLP, 8, 1)
    return BehaviorCloningModel(generator, list(RENAME), encoder_cls=encoder_cls)


def assert_accepts_dataset_keys(predictor):
    policy = RegressionPolicy(predictor, action_margin=None)
    expected = policy.predictor.predict(NAMED_STEP)["action"]
    np.testing.assert_array_equal(policy.select_action(DATASET_STEP), expected)
    np.testing.assert_array_equal(policy.select_action(NAMED_STEP), expected)


@pytest.mark.exports
def test_all_predictors_of_run_have_rename(generator, tmp_path):
    model = create_model(generator)
    hooks = [lambda run: assert_accepts_dataset_keys(run.predictor())]
    train_eval_model(model, generator, None, 2, model_dir=tmp_path / "run", hooks=hooks)
    assert_accepts_dataset_keys(tmp_path / "run")
    assert_accepts_dataset_keys(CheckpointPredictor(model, tmp_path / "run"))


@pytest.mark.exports
def test_export_model_adds_rename_to_run_that_did_not_store_it(generator, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(generator, "describe_dataset", dict)
        train_eval_model(create_model(generator), generator, None, 2, model_dir=tmp_path / "run")
    with pytest.raises(T2RError, match="position: expected"):
        RegressionPolicy(tmp_path / "run").select_action(DATASET_STEP)
    assert_accepts_dataset_keys(export_model(create_model(generator), generator, tmp_path / "run"))
