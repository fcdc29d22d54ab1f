import json
from dataclasses import dataclass

import numpy as np
import pytest
import tensorflow as tf

from t2r import ModeKeys, T2RError, predictors
from t2r.data import ArrayInputGenerator, fit_statistics
from t2r.preprocessors import NoOpPreprocessor
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.training import train_eval_model
from tests.fixtures.models import LinearModel, create_linear_data, create_linear_generator
from tests.preprocessors.custom_preprocessors import (
    AddNoise,
    CallPython,
    DivideByMaximum,
    FromMillimeters,
)

TRAIN = ModeKeys.TRAIN


class DropLabels(FromMillimeters):
    def _preprocess_fn(self, features, labels, mode):
        return features, None


def sample_noise(steps, seed):
    preprocessor = LinearModel(preprocessor_cls=steps).preprocessor
    features, _ = preprocessor.preprocess({"x": tf.zeros((2, 3))}, None, TRAIN, seed)
    return features.x.numpy()


def test_preprocess_validates_input():
    preprocessor = LinearModel(preprocessor_cls=DropLabels).preprocessor
    with pytest.raises(T2RError, match="input of DropLabels.*\n.*int32.*float32"):
        preprocessor.preprocess({"x": tf.zeros((1, 3))}, None, TRAIN)


def test_preprocess_validates_output():
    preprocessor = LinearModel(preprocessor_cls=DropLabels).preprocessor
    with pytest.raises(T2RError, match="output of DropLabels.*\n.*features/x.*\n.*labels/y"):
        preprocessor.preprocess({"x": tf.zeros((1, 3), tf.int32)}, {"y": tf.zeros((1, 1))}, TRAIN)


def test_next_seed_is_determined_by_seed():
    noise = sample_noise([AddNoise], [0, 1])
    np.testing.assert_array_equal(sample_noise([AddNoise], [0, 1]), noise)
    assert not np.allclose(sample_noise([AddNoise], [0, 2]), noise)


def test_next_seed_differs_between_steps():
    noise_sum = sample_noise([AddNoise, AddNoise], [0, 1])
    assert not np.allclose(noise_sum, 2 * sample_noise([AddNoise], [0, 1]))


def test_next_seed_is_random_without_seed():
    assert not np.allclose(sample_noise([AddNoise], None), sample_noise([AddNoise], None))


def test_dataclass_subclass_inherits_specification_arguments():
    @dataclass(eq=False, kw_only=True)
    class Scale(NoOpPreprocessor):
        factor: float

        def _preprocess_fn(self, features, labels, mode):
            return {"x": self.factor * features.x}, labels

    preprocessor = Scale(lambda _: {"x": Spec([1])}, factor=3)
    features, _ = preprocessor.preprocess({"x": tf.ones((1, 1))}, None, TRAIN)
    assert features.x.numpy().tolist() == [[3]]


def test_restrict_to_paths_filters_specs_of_copy():
    preprocessor = LinearModel().preprocessor
    assert list(preprocessor.restrict_to_paths({"labels/y"}).get_in_specs(TRAIN)) == ["labels/y"]
    assert list(preprocessor.get_in_specs(TRAIN)) == ["features/x", "labels/y"]


def test_get_statistics_raises_before_fitting():
    with pytest.raises(T2RError, match="DivideByMaximum has no statistics for 'features/x'"):
        LinearModel(preprocessor_cls=DivideByMaximum).preprocessor.get_statistics("features/x")


def test_custom_step_receives_statistics_of_its_own_input():
    preprocessor = LinearModel(preprocessor_cls=[FromMillimeters, DivideByMaximum]).preprocessor
    millimeters = np.int32([[1000, 500, 4000], [2000, 250, 1000]])
    generator = ArrayInputGenerator({"x": millimeters}, {"y": np.zeros((2, 1), np.float32)})
    entry = fit_statistics(preprocessor, generator)["DivideByMaximum/features/x"]
    np.testing.assert_allclose(entry["max"], [2, 0.5, 4], 1e-6)
    features, _ = preprocessor.preprocess({"x": millimeters}, None, ModeKeys.PREDICT)
    np.testing.assert_allclose(features.x, [[0.5, 1, 1], [1, 0.5, 0.25]], 1e-6)


def test_custom_step_statistics_are_restored_from_checkpoint(tmp_path):
    model = LinearModel(preprocessor_cls=DivideByMaximum)
    train_eval_model(model, create_linear_generator(), None, 2, model_dir=tmp_path)
    x, _ = create_linear_data()
    entries = json.loads((tmp_path / "statistics.json").read_text())["statistics"]
    assert entries["DivideByMaximum/features/x"]["max"] == x.max(0).tolist()
    predictor = predictors.CheckpointPredictor(
        LinearModel(preprocessor_cls=DivideByMaximum), tmp_path
    )
    np.testing.assert_allclose(predictor.predict({"x": x})["y"], model.net(x / x.max(0)), atol=1e-6)


def test_custom_step_that_runs_python_is_not_exportable():
    assert LinearModel().preprocessor.is_exportable
    assert not LinearModel(preprocessor_cls=CallPython).preprocessor.is_exportable
