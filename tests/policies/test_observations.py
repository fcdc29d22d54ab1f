"""A policy builds the same model inputs from observations as training builds from episodes."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from t2r.data import EpisodeInputGenerator
from t2r.errors import T2RError
from t2r.models.maml.task_description import describe_task
from t2r.modes import ModeKeys
from t2r.policies import MetaPolicy, RegressionPolicy
from t2r.preprocessors.meta_preprocessor import MetaPreprocessor
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.specs import flatten_specs
from tests.fixtures.models import create_noop_preprocessor
from tests.fixtures.predictors import create_predictor

ACTION = {"action": Spec([1])}


def create_window_strategy(first_step, last_step):
    return st.sets(st.integers(first_step, last_step), min_size=1, max_size=4).map(sorted)


def create_spec(size, window, **fields):
    return Spec([len(window), size] if window else [size], window=window, **fields)


def create_recording_predictor(features, labels, calls):
    def record_call(batch):
        calls.append(batch)
        return {"action": np.zeros((1, 1), np.float32)}

    return create_predictor(record_call, features, ACTION, labels)


def create_recording_task_predictor(features, labels, step_count, calls):
    """Returns the predictor of a MAMLModel that takes `step_count` condition examples."""

    def record_call(batch):
        calls.append(batch)
        return {key: np.zeros((1, 1, 1), np.float32) for key in outputs}

    preprocessor = MetaPreprocessor(create_noop_preprocessor(features, labels), step_count, 1)
    layout = preprocessor.get_in_layout(ModeKeys.PREDICT)
    task = describe_task(layout, is_stochastic=False) | {"has_batch_norm": False}
    outputs = dict.fromkeys(["action", "unadapted/action"], Spec([None, 1]))
    specs = dict(flatten_specs(layout.feature_spec).items())
    return create_predictor(record_call, specs, outputs, policy={"task": task}), task


@settings(max_examples=15)
@example([-1], None, [-1], [-1], [0], 3)
@example([-3, -2], [-2, 0], [-2, -1], [0, 2], [0], 5)
@given(
    state_window=st.none() | create_window_strategy(-4, 0),
    second_state_window=st.none() | create_window_strategy(-4, 0),
    action_window=create_window_strategy(-4, -1),
    goal_window=create_window_strategy(-2, 3),
    absent_window=create_window_strategy(-2, 0),
    step_count=st.integers(1, 7),
)
def test_replay_matches_training(
    tmp_path_factory,
    state_window,
    second_state_window,
    action_window,
    goal_window,
    absent_window,
    step_count,
):
    rng = np.random.default_rng(step_count)
    sizes = {"state": 2, "action": 1, "target": 3}
    episode = {key: rng.random((step_count, size), np.float32) for key, size in sizes.items()}
    path = tmp_path_factory.mktemp("episode") / "episode.npz"
    np.savez(path, **episode)
    features = {
        "state": create_spec(2, state_window),
        "state_again": create_spec(2, second_state_window, name="state"),
        "commands": create_spec(1, action_window, name="action"),
        "goal": create_spec(3, goal_window, name="target"),
        "force": create_spec(1, absent_window, is_optional=True),
    }
    generator = EpisodeInputGenerator(path, batch_size=8)
    expected, expected_labels = next(
        generator.read_one_pass(create_noop_preprocessor(features, ACTION), ModeKeys.TRAIN)
    )
    expected = {key: tensor.numpy() for key, tensor in expected.items()}
    assert len(expected["state"]) == step_count

    calls = []
    task_calls = []
    policy = RegressionPolicy(create_recording_predictor(features, ACTION, calls))
    task_predictor, task = create_recording_task_predictor(features, ACTION, step_count, task_calls)
    meta_policy = MetaPolicy(task_predictor)
    meta_policy.adapt([episode])
    for step in range(step_count):
        # A robot knows the current state, but only the previous action.
        observation = {key: rows[step] for key, rows in episode.items()}
        observation["action"] = episode["action"][max(step - 1, 0)]
        if goal_window[-1] > 0:
            observation |= {key: expected[key][step] for key in ("goal", "goal_in_episode")}
        policy.select_action(observation)
        meta_policy.select_action(observation)

    for key, rows in expected.items():
        np.testing.assert_array_equal([call[key][0] for call in calls], rows, key)
        name = task["inference"]["input_names"][key]
        np.testing.assert_array_equal([call[name][0, 0] for call in task_calls], rows, name)
        name = task["condition"]["input_names"][f"features/{key}"]
        np.testing.assert_array_equal(task_calls[0][name][0], rows, name)
    actual_labels = task_calls[0]["condition/labels/action"][0]
    np.testing.assert_array_equal(actual_labels, expected_labels.action)


@pytest.mark.parametrize(
    ("key", "name", "entry", "expected"),
    [
        ("command", "action", "command", [10, 11, 12]),
        ("command", "action", "action", [10, 11, 12]),
        ("action", None, "action", [10, 11, 12]),
        ("action_before", None, "action_before", [10, 11, 12]),
        ("prev_state", None, "prev_state", [10, 11, 12]),
        ("delayed", "state", "delayed", [10, 11, 12]),
        ("delayed", "state", "state", [10, 10, 11]),
        ("state", None, "state", [10, 10, 11]),
    ],
)
def test_window_of_previous_step_uses_lag_of_entry(key, name, entry, expected):
    calls = []
    features = {key: create_spec(1, [-1], name=name)}
    policy = RegressionPolicy(create_recording_predictor(features, ACTION, calls))
    for value in (10, 11, 12):
        policy.select_action({entry: [value]})
    assert [call[key].item() for call in calls] == expected
    assert [call[f"{key}_in_episode"].item() for call in calls] == [False, True, True]


def test_placeholder_for_first_previous_action_is_replaced():
    calls = []
    features = {"command": create_spec(1, [-2, -1], name="action")}
    policy = RegressionPolicy(create_recording_predictor(features, ACTION, calls))
    for value in (0, 10, 11):
        policy.select_action({"command": [value]})
    assert [call["command"].ravel().tolist() for call in calls] == [[0, 0], [10, 10], [10, 11]]


def test_adapt_accepts_previous_actions_by_key():
    calls = []
    features = {"before": create_spec(1, [-1], name="command")}
    labels = {"action": Spec([1], name="command")}
    policy = MetaPolicy(create_recording_task_predictor(features, labels, 3, calls)[0])
    policy.adapt([{"before": [[0], [10], [11]], "action": [[10], [11], [12]]}])
    policy.select_action({"before": [0]})
    assert calls[0]["condition/features/before"].ravel().tolist() == [10, 10, 11]


def test_skipped_optional_value_does_not_shift_history():
    calls = []
    features = {"force": create_spec(1, [-2, 0], is_optional=True)}
    policy = RegressionPolicy(create_recording_predictor(features, ACTION, calls))
    for force in ([1], [2], None, [4]):
        policy.select_action({"force": force})
    assert calls[-1]["force"].ravel().tolist() == [2, 4]


@pytest.fixture
def nan_meta_policy():
    """A MetaPolicy whose adapted output is NaN, and whose unadapted output is 1."""
    predictor, _ = create_recording_task_predictor({"x": Spec([1])}, ACTION, 2, [])
    outputs = {"action": np.full((1, 1, 1), np.nan), "unadapted/action": np.ones((1, 1, 1))}
    predictor._model.run = lambda _: dict(outputs)
    return MetaPolicy(predictor)


def test_meta_policy_ignores_adapted_outputs_before_adapt(nan_meta_policy):
    assert nan_meta_policy.select_action([0]) == 1


def test_meta_policy_validates_adapted_outputs_after_adapt(nan_meta_policy):
    nan_meta_policy.adapt([{"x": [[0]], "action": [[0]]}])
    with pytest.raises(T2RError, match="output 'action': expected finite"):
        nan_meta_policy.select_action([0])


def test_adapt_rejects_non_finite_example(nan_meta_policy):
    with pytest.raises(T2RError, match="expected finite"):
        nan_meta_policy.adapt([{"x": [[np.nan]], "action": [[0]]}])


def test_adapt_resolves_keys_like_training():
    calls = []
    policy = MetaPolicy(create_recording_task_predictor({"state": Spec([2])}, ACTION, 2, calls)[0])
    policy.adapt([{"obs.state_0": [1, 3], "obs.state_1": [2, 4], "actions": [[5], [6]]}])
    policy.select_action({"observation.state": [0, 0]})
    assert calls[0]["condition/features/state"].tolist() == [[[1, 2], [3, 4]]]
    assert calls[0]["condition/labels/action"].tolist() == [[[5], [6]]]
