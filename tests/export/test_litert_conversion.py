import keras
import numpy as np
import pytest
import tensorflow as tf

from t2r import predictors
from t2r.data import ArrayInputGenerator, DefaultRandomInputGenerator
from t2r.models import RegressionModel
from t2r.predictors import CheckpointPredictor, LiteRTPredictor
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.training import train_eval_model

pytestmark = pytest.mark.exports


def create_recurrent_model():
    network = keras.Sequential([keras.layers.LSTM(4), keras.layers.Dense(1)])
    return RegressionModel(network, {"x": Spec([5, 2])}, {"y": Spec([1])})


def test_recurrent_model_converts_to_litert(tmp_path):
    generator = DefaultRandomInputGenerator(4)
    train_eval_model(create_recurrent_model(), generator, None, 2, model_dir=tmp_path)
    features = {"x": np.random.default_rng(0).normal(size=(3, 5, 2))}
    expected = CheckpointPredictor(create_recurrent_model(), tmp_path).predict(features)["y"]
    actual = LiteRTPredictor(tmp_path).predict(features)["y"]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_export_with_unsupported_op_falls_back_to_saved_model(tmp_path):
    network = keras.Sequential([keras.layers.Dense(1)])
    model = RegressionModel(
        lambda text: network(tf.strings.to_number(text)),
        {"x": Spec([1], tf.string)},
        {"y": Spec([1])},
    )
    model.tracked_network = network
    generator = ArrayInputGenerator({"x": [["1"], ["2"]]}, {"y": [[1], [2]]}, 2)
    train_eval_model(model, generator, None, 2, model_dir=tmp_path)
    predictor = predictors.load(tmp_path)
    assert "StringToNumber" in predictor.manifest.litert["absent_because"]
    expected = network(np.float32([[3]]))[0]
    np.testing.assert_allclose(predictor.predict({"x": ["3"]})["y"], expected, rtol=1e-6)
