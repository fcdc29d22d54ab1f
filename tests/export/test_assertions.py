"""Tests that every predictor enforces the assertions of a model."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from t2r import T2RError, predictors
from t2r.data import ArrayInputGenerator
from t2r.export.assertions import NestedAssertionError, collect_assertions
from t2r.models import RegressionModel
from t2r.policies import RegressionPolicy
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.training import train_eval_model
from tests.fixtures.models import LinearModel, create_linear_generator

pytestmark = pytest.mark.exports


class GuardedModel(LinearModel):
    """Computes y = 1 / (x[2] - 7), and contains each kind of assertion."""

    policy = {"action_range": {"low": [0.0], "high": [1.0]}}  # noqa: RUF012

    def inference_network_fn(self, features, labels, mode):
        x = features.x
        tf.debugging.assert_less(x[:, 0], 10.0, message="Joint 0 is past its limit")
        tf.Assert(tf.reduce_all(x[:, 0] > -10), ["Joint 0 is below its limit"])
        root = tf.debugging.check_numerics(tf.sqrt(x[:, 1:2] + 10), "The root is undefined")
        return {"y": 0 * (self.net(x) + tf.minimum(root, 1)) + 1 / (x[:, 2:] - 7)}


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("guarded")
    train_eval_model(GuardedModel(), create_linear_generator(), None, 1, model_dir=directory)
    return directory


@pytest.fixture(scope="module", params=["litert", "saved_model", "checkpoint"])
def predictor(request, model_dir):
    if request.param == "checkpoint":
        return predictors.CheckpointPredictor(GuardedModel(), model_dir)
    if request.param == "litert":
        return predictors.LiteRTPredictor(model_dir)
    return predictors.ExportedSavedModelPredictor(model_dir)


@pytest.mark.parametrize(
    ("invalid_row", "message"),
    [
        ([11, 0, 0], "An assertion failed: .*Joint 0 is past its limit"),
        ([-11, 0, 0], "An assertion failed: .*Joint 0 is below its limit"),
        ([0, -11, 0], "An assertion failed: .*The root is undefined"),
        ([0, 0, 7], "output 'y'.*finite"),
        ([0, 0, np.nan], "feature 'x'.*finite"),
    ],
)
def test_predictor_rejects_invalid_row(predictor, invalid_row, message):
    for x in (invalid_row, [[0, 0, 0], invalid_row]):
        with pytest.raises(T2RError, match=message):
            predictor.predict({"x": np.float32(x)})
    assert predictor.predict({"x": [0, 0, 9]}) == {"y": 0.5}


def test_policy_applies_action_range_of_model(predictor):
    policy = RegressionPolicy(predictor)
    actions = [policy.select_action([0, 0, x])[0] for x in (9, 7.25, 6)]
    assert actions == pytest.approx([0.5, 1.1, -0.1])


def assert_positive(x):
    tf.debugging.assert_positive(x, message="x must be positive")
    return x


@pytest.mark.parametrize(
    "call_nested",
    [
        tf.function(assert_positive, autograph=False),
        lambda x: tf.map_fn(assert_positive, x),
        lambda x: tf.cond(x[0] > 1, lambda: assert_positive(x), lambda: x),
    ],
)
def test_collect_assertions_rejects_nested_assertion(call_nested):
    def collect_in_graph(x):
        call_nested(x)
        with pytest.raises(NestedAssertionError, match="LiteRT would drop an assertion"):
            collect_assertions(tf.compat.v1.get_default_graph())

    tf.function(collect_in_graph, autograph=False).get_concrete_function(tf.TensorSpec([None]))


@pytest.mark.exhaustive
def test_export_with_nested_assertion_has_no_litert_model(tmp_path):
    network = keras.Sequential(
        [keras.layers.Lambda(tf.function(assert_positive), (1,)), keras.layers.Dense(1)]
    )
    model = RegressionModel(network, {"x": Spec([1])}, {"y": Spec([1])})
    generator = ArrayInputGenerator({"x": [[1], [2]]}, {"y": [[1], [2]]}, 2)
    train_eval_model(model, generator, None, 1, model_dir=tmp_path)
    predictor = predictors.load(tmp_path)
    assert "would drop an assertion" in predictor.manifest.litert["absent_because"]
    with pytest.raises(T2RError, match="x must be positive"):
        predictor.predict({"x": [-1]})
