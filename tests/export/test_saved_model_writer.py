"""Exports models with different kinds of features, preprocessors and precisions."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from t2r import T2RError, predictors
from t2r.data import DefaultRandomInputGenerator
from t2r.models import RegressionModel
from t2r.predictors import CheckpointPredictor, ExportedSavedModelPredictor, LiteRTPredictor
from t2r.preprocessors import ImagePreprocessor, NumpyPreprocessor, image_steps
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.training import train_eval_model
from tests.fixtures.models import (
    LinearModel,
    create_linear_data,
    create_linear_generator,
    create_sgd_fn,
    read_checkpoint_arrays,
)

pytestmark = pytest.mark.exports
X, _ = create_linear_data()
IMAGE = np.zeros((6, 8, 3), np.uint8)
IMAGE[1, 2] = 51  # The top left pixel of the central 4x4 crop.


def create_numpy_preprocessed_model():
    """The preprocessor sets x to zero, so the output is constant."""
    return LinearModel(
        preprocessor_cls=functools.partial(
            NumpyPreprocessor, function=lambda example: example | {"x": 0 * example["x"]}
        )
    )


def test_numpy_preprocessor_disables_exports_with_early_warning(tmp_path, caplog):
    startup_logs = []
    train_eval_model(
        create_numpy_preprocessed_model(),
        create_linear_generator(),
        max_train_steps=2,
        model_dir=tmp_path,
        on_ready=lambda: startup_logs.append(caplog.text),
    )
    assert "NumpyPreprocessor cannot be exported" in startup_logs[0]
    assert not (tmp_path / "export").exists()
    predictor = CheckpointPredictor(create_numpy_preprocessed_model(), tmp_path)
    assert np.ptp(predictor.predict({"x": X})["y"]) == 0


def test_bfloat16_model_is_exported_in_float32(tmp_path):
    model = LinearModel(create_optimizer_fn=create_sgd_fn())
    options = {"model_dir": tmp_path, "precision": "bfloat16", "num_replicas": 2}
    train_eval_model(model, create_linear_generator(), max_train_steps=2, **options)
    arrays = read_checkpoint_arrays(tmp_path)
    expected = X @ arrays["model/net/kernel"] + arrays["model/net/bias"]
    actual = predictors.load(tmp_path).predict({"x": X})["y"]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


class EchoModel(RegressionModel):
    """Returns its preprocessed features under `echo/`."""

    def a_func(self, features, mode):
        return {
            "y": self.network(tf.reduce_mean(features.camera.image, [1, 2])),
            "echo/corner": features.camera.image[:, 0, 0, 0],
            "echo/force": tf.where(features.force_present, features.force, -1.0),
            "echo/tokens": features.tokens,
            "echo/length": features.tokens_length,
        }


@pytest.fixture(scope="module")
def echo_model_dir(tmp_path_factory):
    specs = {
        "camera/image": Spec([4, 4, 3]),
        "force": Spec([], is_optional=True),
        "tokens": Spec([3], tf.int32, varlen_default_value=9),
    }
    steps = [image_steps.RandomCrop(4), image_steps.RandomBrightness()]
    preprocessor = functools.partial(ImagePreprocessor, steps=steps, source_size=(6, 8))
    model = EchoModel(keras.layers.Dense(1), specs, {"y": Spec([1])}, preprocessor_cls=preprocessor)
    directory = tmp_path_factory.mktemp("echo")
    train_eval_model(model, DefaultRandomInputGenerator(4), None, 2, model_dir=directory)
    return directory


@pytest.fixture(scope="module", params=[LiteRTPredictor, ExportedSavedModelPredictor])
def echo_predictor(request, echo_model_dir):
    return request.param(echo_model_dir)


def test_export_center_crops_and_scales_images(echo_predictor):
    outputs = echo_predictor.predict({"camera": {"image": IMAGE}, "tokens": [5]})
    assert outputs["echo/corner"] == pytest.approx(0.2)


def test_export_pads_varlen_feature(echo_predictor):
    outputs = echo_predictor.predict({"camera/image": IMAGE, "tokens": [5]})
    assert (outputs["echo/tokens"].tolist(), outputs["echo/length"]) == ([5, 9, 9], 1)


@pytest.mark.parametrize(("optional_features", "expected"), [({}, -1), ({"force": 0}, 0)])
def test_export_reports_presence_of_optional_feature(echo_predictor, optional_features, expected):
    outputs = echo_predictor.predict({"camera/image": IMAGE, "tokens": []} | optional_features)
    assert outputs["echo/force"] == expected


@pytest.mark.parametrize(
    ("invalid_features", "message"),
    [
        ({"camera/image": IMAGE / 255}, "camera/image.*uint8.*float64"),
        ({"forces": 1}, "'forces'"),
        ({"tokens": [1, 2, 3, 4]}, r"\(4,\)"),
        ({"camera/image": IMAGE[None]}, "camera/image has .*batch.* 1; tokens has no batch"),
    ],
)
def test_export_rejects_invalid_features(echo_predictor, invalid_features, message):
    with pytest.raises(T2RError, match=message):
        echo_predictor.predict({"camera/image": IMAGE, "tokens": [5]} | invalid_features)
