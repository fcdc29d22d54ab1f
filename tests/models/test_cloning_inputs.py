"""Tests the preprocessor steps that BehaviorCloningModel derives from its dataset."""

import functools
import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from t2r import ModeKeys, layers, predictors
from t2r.data import EpisodeInputGenerator, fit_statistics
from t2r.export.serving_graph import ServingGraph
from t2r.models import BehaviorCloningModel, BuiltModel, MAMLModel
from t2r.predictors.checkpoint_predictor import LivePredictor
from t2r.preprocessors import NoOpPreprocessor
from t2r.training import train_eval_model

RNG = np.random.default_rng(0)
STEP_COUNT = 128
SIGNALS = RNG.uniform(-1, 1, (STEP_COUNT, 4))
SmallMLP = functools.partial(layers.ResidualMLP, 8, 1)
SmallTower = functools.partial(layers.SpatialSoftmaxTower, 2, (2,))
HEADS = {
    "regression": layers.RegressionHead,
    "mixture": layers.GaussianMixtureHead,
    "discrete": functools.partial(layers.DiscreteHead, bins=4),
    "flow": functools.partial(layers.FlowMatchingHead, network_cls=SmallMLP, steps=1),
}
FLOAT32_DATA = {"state": np.float32(SIGNALS), "action": np.float32(SIGNALS)}
# float32 has a spacing of 128 at both offsets.
LARGE_OFFSET_DATA = {
    "position": 1.7e9 + SIGNALS[:, :2],
    "ticks": 2**30 + np.int64(20 * SIGNALS[:, 2]),
    "action": np.c_[
        1.7e9 + SIGNALS[:, 0] + np.int64(20 * SIGNALS[:, 2]) / 20,
        1.7e9 + 2 * SIGNALS[:, 1],
        np.full(STEP_COUNT, 0.1),
    ],
}


def create_model(directory, arrays, **options):
    """Returns a model that observes all `arrays` except the action, and its input generator."""
    np.savez(directory / "episode.npz", **arrays)
    generator = EpisodeInputGenerator(directory / "episode.npz", 32)
    keys = [key for key in arrays if key != "action"]
    options = {"encoder_cls": None, "image_encoder_cls": SmallTower} | options
    return BehaviorCloningModel(generator, keys, **options), generator


def create_fitted_model(directory, arrays, **options):
    model, generator = create_model(directory, arrays, **options)
    return model, fit_statistics(model.preprocessor, generator)


def predict_untrained_actions(model, features):
    return LivePredictor(ServingGraph(BuiltModel(model)).create_loaded_model(0)).predict(features)[
        "action"
    ]


def get_range(actions):
    return {"low": actions.min(0).tolist(), "high": actions.max(0).tolist()}


def select_released_entries(statistics):
    """Release 0.1.0 computed statistics only for Normalize."""
    return {name: entry for name, entry in statistics.items() if name.startswith("Normalize/")}


@pytest.mark.parametrize("name", HEADS)
def test_constant_action_dimensions_are_predicted_exactly(name, tmp_path):
    """Dimension 0 is relative to a state that varies, and dimension 3 is absolute."""
    state = np.float32(SIGNALS)
    action = np.float32(SIGNALS * [0, 1, 1, 0] + [0.3, 0, 0, -1.5])
    options = {"relative_to": "state[:2]", "heading": "state[3]", "horizon": 2}
    arrays = {"state": state, "action": action}
    model, _ = create_fitted_model(tmp_path, arrays, head_cls=HEADS[name], **options)
    actions = predict_untrained_actions(model, {"state": 3 * state[:8]})
    assert actions.dtype == np.float32
    assert (actions[..., [0, 3]] == np.float32([0.3, -1.5])).all()
    assert np.ptp(actions[..., 1]) > 0.1
    assert model.policy["action_range"] == get_range(action)


class DoubleActions(NoOpPreprocessor):
    def _preprocess_fn(self, features, labels, mode):
        return features, labels and {"action": 2 * labels.action}


class DoubleActionsWithInverse(DoubleActions):
    def postprocess(self, outputs):
        return outputs | {"action": outputs["action"] / 2}


@pytest.mark.parametrize(("step", "factor"), [(DoubleActions, 2), (DoubleActionsWithInverse, 1)])
def test_action_range_has_units_of_output(step, factor, tmp_path):
    model, _ = create_fitted_model(tmp_path, FLOAT32_DATA, preprocessor_cls=step)
    assert model.policy["action_range"] == get_range(factor * FLOAT32_DATA["action"])


def test_maml_model_inherits_action_range(tmp_path):
    model, _ = create_fitted_model(tmp_path, FLOAT32_DATA)
    assert MAMLModel(model).policy["action_range"] == get_range(FLOAT32_DATA["action"])


def test_offsets_do_not_change_network_inputs(tmp_path):
    """The offsets are a large constant for each position, and a multiple of 2 pi for the angle."""

    def compute_inputs(offset, period_count):
        pose = np.add(SIGNALS, [offset, -offset, 2 * np.pi * period_count, 0])
        arrays = {
            "pose": pose.reshape(-1, 2, 2),
            "goal": SIGNALS[::-1, :2] + [offset, -offset],
            "action": SIGNALS[:, 1:] + [offset, -offset, offset],
        }
        model, _ = create_fitted_model(
            tmp_path,
            arrays,
            relative_to="pose[:2]",
            heading="pose[2]",
            angles=["pose[2]"],
            positions=["goal", (offset + 1, -offset)],
        )
        features, labels = model.preprocessor.preprocess(arrays, arrays, ModeKeys.EVAL)
        outputs = model.preprocessor.postprocess(labels | {"action_origin": features.action_origin})
        np.testing.assert_allclose(outputs.action, arrays["action"], 0, 1e-5)
        return np.hstack([features.pose, features.goal, labels.action])

    np.testing.assert_allclose(compute_inputs(1.7e9, 10**6), compute_inputs(0, 0), atol=1e-4)


def test_stationary_float64_feature_stays_near_training_range(tmp_path):
    arrays = {"joint": 1570 + 0.01 * SIGNALS[:, :1], "action": SIGNALS}
    model, _ = create_fitted_model(tmp_path, arrays)
    features, _ = model.preprocessor.preprocess({"joint": np.array([[1580.0]])}, None, "infer")
    assert 1 < features.joint.numpy().item() < 3


@pytest.fixture(scope="module")
def large_offset_run(tmp_path_factory):
    """The directory of a run on LARGE_OFFSET_DATA that was resumed once."""
    directory = tmp_path_factory.mktemp("large_offset")

    def train_model(step_count, **options):
        model, generator = create_model(
            directory,
            LARGE_OFFSET_DATA,
            relative_to="position",
            create_optimizer_fn=lambda: keras.optimizers.SGD(0.3),
        )
        train_eval_model(model, generator, None, step_count, model_dir=directory / "run", **options)

    train_model(1, export=False)
    train_model(100)
    return directory / "run"


@pytest.mark.exports
@pytest.mark.parametrize(
    "predictor_class", [predictors.LiteRTPredictor, predictors.ExportedSavedModelPredictor]
)
def test_export_predicts_actions_with_large_offsets(large_offset_run, predictor_class):
    features = {key: LARGE_OFFSET_DATA[key] for key in ("position", "ticks")}
    actions = predictor_class(large_offset_run).predict(features)["action"]
    np.testing.assert_allclose(actions, LARGE_OFFSET_DATA["action"], 0, 1e-3)
    assert (actions[:, 2] == 0.1).all()


@pytest.mark.exports
def test_manifest_stores_float64_action_range(large_offset_run):
    manifest_path = large_offset_run / "export/latest/100/assets.extra/t2r_manifest.json"
    policy = json.loads(manifest_path.read_text())["policy"]
    assert policy["action_range"] == get_range(LARGE_OFFSET_DATA["action"])


@pytest.mark.parametrize("is_warm_start", [False, True])
def test_statistics_of_uncentered_data_disable_centering(is_warm_start, tmp_path):
    """Release 0.1.0 read float64 data as float32, and computed its statistics on that."""
    float64_data = {"state": 5000 + SIGNALS, "action": 5000 + SIGNALS}
    float32_data = {key: np.float32(values) for key, values in float64_data.items()}
    _, statistics = create_fitted_model(tmp_path, float32_data)
    model, generator = create_model(tmp_path, float64_data)
    released_statistics = select_released_entries(statistics)
    fit_statistics(model.preprocessor, generator if is_warm_start else None, released_statistics)
    features, labels = model.preprocessor.preprocess(float32_data, float32_data, ModeKeys.EVAL)
    expected = (SIGNALS - SIGNALS.mean(0)) / SIGNALS.std(0)
    np.testing.assert_allclose(features.state, expected, atol=2e-3)
    assert model.preprocessor.postprocess(labels).action.dtype == tf.float32
    assert ("action_range" in model.policy) == is_warm_start


@pytest.fixture(scope="module", params=[np.uint16, np.float32])
def depth_predictions(request, tmp_path_factory):
    """The actions with all statistics, and with only those of release 0.1.0.

    The four input images differ only by a factor, which the tower's normalization removes.
    """
    dtype = request.param
    factors = 1 + np.arange(STEP_COUNT) % 4
    depth = (RNG.integers(500, 1500, (8, 8, 1)) * factors[:, None, None, None]).astype(dtype)
    arrays = {"depth": depth, "action": np.float32(factors[:, None])}
    model, statistics = create_fitted_model(tmp_path_factory.mktemp("depth"), arrays, history=2)
    features = {"depth": np.stack([depth[:4]] * 2, 1)}
    actions = predict_untrained_actions(model, features)
    fit_statistics(model.preprocessor, None, select_released_entries(statistics))
    return actions, predict_untrained_actions(model, features)


def test_default_encoder_is_sensitive_to_depth_scale(depth_predictions):
    actions, _ = depth_predictions
    differences = np.diff(actions[:, 0])
    assert abs(differences[0]) > 0.05
    np.testing.assert_allclose(differences, differences[0], 1e-2)


def test_released_statistics_disable_depth_moments(depth_predictions):
    _, actions = depth_predictions
    assert np.ptp(actions) < 1e-3


@pytest.mark.exhaustive
@pytest.mark.exports
def test_exported_policy_learns_metric_depth(tmp_path):
    distances = 1000 + 50 * SIGNALS[:, :1]
    depth = np.uint16(RNG.integers(0, 100, (8, 8, 1)) + distances[..., None, None])
    depth[:, 0, :3] = 0
    model, generator = create_model(
        tmp_path,
        {"depth": depth, "action": np.float32(distances)},
        create_optimizer_fn=lambda: keras.optimizers.SGD(0.05),
    )
    train_eval_model(model, generator, None, 100, model_dir=tmp_path / "run")
    actions = predictors.LiteRTPredictor(tmp_path / "run").predict({"depth": depth})["action"]
    np.testing.assert_allclose(actions, distances, atol=2)


@pytest.mark.exhaustive
@pytest.mark.exports
def test_exported_policy_ignores_stationary_joint(tmp_path):
    state = np.float32(np.c_[SIGNALS[:, :2], 1.57 + 1e-5 * RNG.normal(size=STEP_COUNT)])
    model, generator = create_model(
        tmp_path,
        {"state": state, "action": state[:, :2]},
        encoder_cls=functools.partial(layers.ResidualMLP, 32, 1),
    )
    train_eval_model(model, generator, None, 2000, model_dir=tmp_path / "run")
    outputs = predictors.LiteRTPredictor(tmp_path / "run").predict({"state": [0.5, -0.5, 1.58]})
    np.testing.assert_allclose(outputs["action"], [0.5, -0.5], atol=0.15)


@pytest.mark.exhaustive
@pytest.mark.exports
def test_action_with_only_constant_deltas_exports_to_litert(tmp_path):
    state = np.float32(np.round(8 * SIGNALS))
    arrays = {"state": state, "action": state + 1}
    model, generator = create_model(tmp_path, arrays, relative_to="state")
    train_eval_model(model, generator, None, 1, model_dir=tmp_path / "run")
    actions = predictors.LiteRTPredictor(tmp_path / "run").predict({"state": state})["action"]
    np.testing.assert_array_equal(actions, state + 1)
