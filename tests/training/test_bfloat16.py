import gin
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from t2r import ModeKeys, T2RError
from t2r.data import ArrayInputGenerator, fit_statistics
from t2r.models import BuiltModel, MAMLModel, RegressionModel
from t2r.models.core import checkpoints
from t2r.predictors import CheckpointPredictor
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.testing import check_model
from t2r.training import eval_model
from t2r.training.bfloat16 import prepare_bfloat16
from tests.fixtures.models import (
    LinearModel,
    RmseMetricModel,
    create_linear_data,
    create_mlp,
    create_sgd_fn,
    normalize_all,
)
from tests.training.helpers import evaluate_model, run_training

X = create_linear_data()[0]
# Near 1000, bfloat16 has a resolution of 4, so it rounds all of these labels to one value.
Y = 1000 + np.random.default_rng(1).uniform(-1, 1, (len(X), 1)).astype(np.float32)
OPTIONAL_SPEC = Spec([3], is_optional=True)


class TeacherForcingModel(LinearModel):
    def inference_network_fn(self, features, labels, mode):
        label = tf.zeros_like(features.x[:, :1]) if labels is None else labels.y
        return {"y": self.net(tf.concat([features.x, label], 1))}


class OptionalFeatureModel(LinearModel):
    """Adds `offset_fn(features, mode)` to x. The feature 'extra' is optional."""

    def __init__(self, offset_fn=lambda features, _: features.get("extra", 0)):
        super().__init__(layers.Dense(1, kernel_initializer="ones"))
        self.offset_fn = offset_fn

    def get_feature_specification(self, mode):
        return super().get_feature_specification(mode) | {"extra": OPTIONAL_SPEC}

    def inference_network_fn(self, features, labels, mode):
        return {"y": self.net(features.x + self.offset_fn(features, mode))}


def create_generator(x=X, y=Y):
    return ArrayInputGenerator({"x": x}, {"y": y}, 16)


def create_constant_model(value):
    bias_initializer = keras.initializers.Constant(value)
    output_layer = layers.Dense(1, kernel_initializer="zeros", bias_initializer=bias_initializer)
    network = keras.Sequential([layers.Dense(2), output_layer, layers.Identity()])
    return LinearModel(network, create_optimizer_fn=create_sgd_fn(0.0))


def prepare_model(model, generator=None):
    built_model = BuiltModel(model, "bfloat16")
    generator = generator or create_generator()
    fit_statistics(built_model.preprocessor, generator)
    prepare_bfloat16(built_model, generator)
    return built_model


def assert_exact_loss(built_model, prediction):
    loss = evaluate_model(built_model, create_generator())["loss"]
    assert loss == pytest.approx(np.mean((Y - prediction) ** 2), 1e-5)


def save_checkpoint(built_model, directory, **metadata):
    arrays = {key: variable.numpy() for key, variable in built_model.get_state().items()}
    metadata |= {"precision": "bfloat16", "statistics": {}}
    checkpoints.write_checkpoint(directory, 1, arrays, **metadata)
    return checkpoints.read_checkpoint(checkpoints.find_checkpoint(directory))


@pytest.fixture(scope="module")
def float32_output_model():
    return prepare_model(create_constant_model(1000.5))


@pytest.fixture
def float32_output_checkpoint(float32_output_model, tmp_path):
    return save_checkpoint(
        float32_output_model, tmp_path, float32_layers=float32_output_model.float32_layers
    )


def test_loss_uses_unrounded_labels():
    assert_exact_loss(BuiltModel(create_constant_model(1000), "bfloat16"), 1000)


def test_prepare_switches_output_layers_to_float32_for_large_labels(float32_output_model):
    dtypes = [layer.compute_dtype for layer in float32_output_model.model.net.layers]
    assert dtypes == ["bfloat16", "float32", "float32"]
    assert_exact_loss(float32_output_model, 1000.5)


def test_restore_applies_stored_float32_layers(float32_output_checkpoint):
    built_model = BuiltModel(create_constant_model(0), "bfloat16")
    built_model.restore(float32_output_checkpoint)
    assert_exact_loss(built_model, 1000.5)


def test_prepare_supports_model_with_mutable_state():
    network = create_mlp(layers.BatchNormalization(synchronized=True), layers.Dropout(0.1))
    assert prepare_model(RmseMetricModel(net=network)).float32_layers == ["net/3"]


def test_prepare_keeps_bfloat16_output_for_normalized_labels():
    assert (
        prepare_model(LinearModel(preprocessor_cls=normalize_all)).model.net.compute_dtype
        == "bfloat16"
    )


def test_prepare_rejects_output_that_cannot_be_float32():
    class ResidualModel(LinearModel):
        def inference_network_fn(self, features, labels, mode):
            return {"y": features.x[:, :1] + self.net(features.x)}

    with pytest.raises(T2RError, match="cannot compute in float32.*Normalize the label"):
        prepare_model(ResidualModel())


def test_prepare_accepts_small_label_as_network_input():
    prepare_model(TeacherForcingModel(), create_generator(y=Y - 1000))


def test_prepare_rejects_large_label_as_network_input():
    with pytest.raises(T2RError, match=r"would round labels/y .*keep_float32 = \['y'\]"):
        prepare_model(TeacherForcingModel())


def test_maml_adapts_to_unrounded_labels():
    built_model = BuiltModel(MAMLModel(TeacherForcingModel()), "bfloat16")
    specs = built_model.preprocessor.get_out_specs(ModeKeys.TRAIN)
    float32_paths = {path for path, spec in specs.items() if spec.dtype == tf.float32}
    assert float32_paths == {"features/condition/labels/y", "labels/y"}


def test_prepare_rejects_feature_that_rounds_to_constant():
    with pytest.raises(T2RError, match="would round features/x"):
        prepare_model(LinearModel(), create_generator(1000 + X / 4, Y - 1000))


def test_prepare_accepts_feature_listed_in_keep_float32():
    gin.bind_parameter("TPUPreprocessorWrapper.keep_float32", ["x"])
    prepare_model(
        LinearModel(layers.Dense(1, dtype="float32")), create_generator(1000 + X / 4, Y - 1000)
    )


@pytest.mark.parametrize(
    "create_model",
    [
        OptionalFeatureModel,
        lambda: OptionalFeatureModel(lambda features, _: features.extra),
        lambda: OptionalFeatureModel(
            lambda features, mode: features.extra if mode == "infer" else 0
        ),
        lambda: RegressionModel(
            layers.Dense(1), {"x": Spec([3]), "extra": OPTIONAL_SPEC}, {"y": Spec([1])}
        ),
    ],
)
def test_prepare_rejects_used_optional_feature(create_model):
    with pytest.raises(T2RError, match="features/extra, which is optional"):
        prepare_model(create_model())


def test_prepare_accepts_unused_optional_feature():
    prepare_model(OptionalFeatureModel(lambda *_: 0), create_generator(y=Y - 1000))


def test_check_model_reports_used_optional_feature():
    with pytest.raises(AssertionError, match="features/extra"):
        check_model(OptionalFeatureModel(), precision="bfloat16")


def test_predictor_ignores_optional_feature_that_training_removed(tmp_path):
    save_checkpoint(BuiltModel(OptionalFeatureModel(), "bfloat16"), tmp_path)
    outputs = CheckpointPredictor(OptionalFeatureModel(), tmp_path).predict(
        {"x": X, "extra": X + 1}
    )
    np.testing.assert_allclose(outputs["y"][:, 0], X.sum(1), atol=1e-5)


def test_training_resume_and_eval_model_report_exact_loss(tmp_path):
    def train_on_labels(step_count, labels):
        generators = create_generator(y=labels), create_generator()
        model = create_constant_model(1000.5)
        return run_training(tmp_path, step_count, model, *generators, precision="bfloat16")

    train_result = train_on_labels(1, Y)
    resume_result = train_on_labels(2, Y - 1000)  # These labels alone would not need float32.
    eval_result = eval_model(
        create_constant_model(1000.5), create_generator(), tmp_path, precision="bfloat16"
    )
    for result in (train_result, resume_result, eval_result):
        assert result["eval"]["eval"]["loss"] == pytest.approx(np.mean((Y - 1000.5) ** 2), 1e-5)
