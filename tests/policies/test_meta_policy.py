"""MetaPolicy on checkpoints and exports of trained MAML models."""

import numpy as np
import pytest
from keras import layers

from t2r import T2RError, predictors
from t2r.data.task_input_generators import FunctionTaskInputGenerator
from t2r.models import BehaviorCloningModel, MAMLModel, RegressionModel
from t2r.policies.meta_policy import MetaPolicy
from t2r.predictors import CheckpointPredictor
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.training import train_eval_model
from tests.fixtures.models import LinearModel, create_mlp, normalize_all
from tests.fixtures.tasks import create_task_generator, sample_linear_tasks


def run_meta_training(model, model_dir, step_count, generator, **options):
    train_eval_model(
        model, generator, None, step_count, model_dir=model_dir, jit_compile=False, **options
    )


def create_maml_model(adapted_layers="net/3/bias", **options):
    """By default, its one inner step on the last bias removes the mean error of the examples."""
    base_model = LinearModel(
        create_mlp(layers.ReLU(), layers.Dropout(0.1)), preprocessor_cls=normalize_all
    )
    return MAMLModel(
        base_model, 2, 2, inner_learning_rate=0.5, adapted_layers=adapted_layers, **options
    )


def create_episode(length):
    features, labels = sample_linear_tasks(np.random.default_rng(length), 1, length)
    return {"x": features["x"][0], "y": labels["y"][0]}


def assert_policy_adapts(policy, episode_lengths, used_rows):
    """Asserts that adaptation removes the mean error of `used_rows` of the joined episodes."""
    episodes = list(map(create_episode, episode_lengths))
    x, y = (np.concatenate([episode[key] for episode in episodes]) for key in "xy")
    policy.reset_task()
    prior_actions = policy.select_action({"x": x})
    for episode in episodes:
        policy.adapt([episode])
    policy.reset()
    expected = prior_actions + (y - prior_actions)[used_rows].mean()
    np.testing.assert_allclose(policy.select_action({"x": x}), expected, atol=1e-4)
    np.testing.assert_allclose(policy.select_action(x[0]), expected[0], atol=1e-4)


EPISODE = create_episode(2)
TASK = {
    "condition/features/x": EPISODE["x"],
    "condition/labels/y": EPISODE["y"],
    "inference/features/x": EPISODE["x"],
}


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("maml")
    run_meta_training(create_maml_model(None), directory, 2, create_task_generator(), export=True)
    return directory


@pytest.fixture(scope="module")
def bias_predictor(model_dir):
    return CheckpointPredictor(create_maml_model(), model_dir)


@pytest.fixture(scope="module")
def variable_count_predictor(model_dir):
    return CheckpointPredictor(create_maml_model(predict_from_any_number=True), model_dir)


def test_litert_export_adapts_like_checkpoint(model_dir):
    export_predictor = predictors.load(model_dir)
    assert "crc32" in export_predictor.manifest.litert
    export_policy = MetaPolicy(export_predictor)
    checkpoint_policy = MetaPolicy(CheckpointPredictor(create_maml_model(None), model_dir))
    prior_actions = export_policy.select_action(EPISODE)
    export_policy.adapt([EPISODE])
    checkpoint_policy.adapt([EPISODE])
    actions = export_policy.select_action(EPISODE)
    np.testing.assert_allclose(actions, checkpoint_policy.select_action(EPISODE), atol=1e-4)
    assert np.abs(actions - prior_actions).min() > 0.01


def test_policy_adapts_in_data_units_for_successive_tasks(bias_predictor):
    policy = MetaPolicy(bias_predictor)
    assert_policy_adapts(policy, [3, 5], used_rows=[2, 4])
    assert_policy_adapts(policy, [1], used_rows=[0])


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        (EPISODE, "list"),
        ([], "no episodes|empty"),
        ([{"x": EPISODE["x"], "yy": EPISODE["y"]}], "labels/y.*float32"),
        ([{"x": EPISODE["x"], "y": EPISODE["y"][:1]}], "labels/y.* batch .*1"),
        ([{"x": EPISODE["x"][0], "y": EPISODE["y"][0]}], "one row"),
    ],
)
def test_adapt_rejects_invalid_episodes(bias_predictor, episodes, message):
    with pytest.raises(T2RError, match=message):
        MetaPolicy(bias_predictor).adapt(episodes)


def test_policy_uses_all_examples_if_count_is_variable(variable_count_predictor):
    assert_policy_adapts(MetaPolicy(variable_count_predictor), [3, 5], used_rows=slice(None))


def test_predictor_respects_condition_lengths(variable_count_predictor):
    lengths = {"condition/features/x_length": 1, "condition/labels/y_length": 1}
    outputs = variable_count_predictor.predict(TASK | lengths)
    assert outputs["y"][0] == pytest.approx(EPISODE["y"][0], abs=1e-4)


def test_predictor_rejects_unequal_example_counts(variable_count_predictor):
    with pytest.raises(T2RError, match="number of examples"):
        variable_count_predictor.predict(TASK | {"condition/features/x": EPISODE["x"][:1]})


@pytest.fixture(scope="module")
def batch_norm_predictor(tmp_path_factory):
    def create_model():
        specs = [{key: Spec([1], is_sequence=True)} for key in "xy"]
        return MAMLModel(RegressionModel(layers.BatchNormalization(), *specs), 2, 2)

    def sample_tasks(rng, *shape):
        return tuple({key: rng.normal(size=(*shape, 3, 1))} for key in "xy")

    directory = tmp_path_factory.mktemp("batch_norm")
    run_meta_training(create_model(), directory, 1, FunctionTaskInputGenerator(sample_tasks, 2, 4))
    return CheckpointPredictor(create_model(), directory)


def test_adapt_requires_two_examples_for_batch_norm(batch_norm_predictor):
    with pytest.raises(T2RError, match="at least (two|2) examples"):
        MetaPolicy(batch_norm_predictor).adapt([{"x": [[[1.0]]], "y": [[[1.0]]]}])


def test_adapt_joins_sequences_of_unequal_length(batch_norm_predictor):
    policy = MetaPolicy(batch_norm_predictor)
    policy.adapt([{"x": [frames], "y": [frames]} for frames in ([[1.0]], [[2.0], [6.0]])])
    # The three frames have the mean 3, which batch normalization maps to about 0.
    assert policy.select_action({"x": [[3.0]]}) == pytest.approx(0, abs=0.3)


def test_policy_extracts_windows_and_returns_action_chunks(tmp_path):
    def create_model():
        step_specs = {"state": Spec([1]), "action": Spec([1])}
        base_model = BehaviorCloningModel(
            step_specs, ["state"], history=2, horizon=2, encoder_cls=None
        )
        return MAMLModel(base_model, 3, 1, inner_learning_rate=0.3)

    def sample_tasks(rng, *shape):
        return {"state": rng.normal(size=(*shape, 2, 1))}, {"action": rng.random((*shape, 2, 1))}

    run_meta_training(create_model(), tmp_path, 1, FunctionTaskInputGenerator(sample_tasks, 2, 10))
    policy = MetaPolicy(CheckpointPredictor(create_model(), tmp_path), action_margin=None)
    policy.adapt([{"state": [[1], [2], [3]], "action": [[4], [5], [6]]}])
    expected = policy.predictor.predict(
        {
            "condition/features/state": [[[1], [1]], [[1], [2]], [[2], [3]]],
            "condition/features/state_in_episode_per_example": np.bool_([[0, 1], [1, 1], [1, 1]]),
            "condition/labels/action": [[[4], [5]], [[5], [6]], [[6], [6]]],
            "condition/labels/action_in_episode_per_example": np.bool_([[1, 1], [1, 1], [1, 0]]),
            "inference/features/state": [[[7], [7]]],
            "inference/features/state_in_episode_per_example": [[False, True]],
        }
    )["action"][0]
    np.testing.assert_allclose([policy.select_action([state]) for state in (7, 8)], expected, 1e-6)
