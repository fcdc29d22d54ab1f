import keras
import numpy as np
import pytest
import tensorflow as tf

from t2r import ModeKeys, T2RError
from t2r.models import BuiltModel, ClassificationModel, RegressionModel
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.testing import check_model


def compute_metrics(model_class, outputs, labels, label_spec):
    """Returns the evaluation metrics of an identity network whose input is `outputs`."""
    x = tf.constant(outputs, tf.float32)
    model = model_class(keras.layers.Identity(), {"x": Spec(x.shape[1:])}, {"y": label_spec})
    labels = {
        key: tf.constant(value, label_spec.dtype if key == "y" else None)
        for key, value in labels.items()
    }
    means = BuiltModel(model).compute_scores(({"x": x}, labels), ModeKeys.EVAL).means
    return {name: float(value) for name, value in means.items()}


def test_regression_reports_mse_and_mae():
    metrics = compute_metrics(RegressionModel, [[1, 2], [0, 0]], {"y": [[0, 0], [0, 3]]}, Spec([2]))
    assert metrics == {"loss": 3.5, "mse": 3.5, "mae": 1.5}


def test_regression_does_not_broadcast_scalar_label_against_column():
    assert compute_metrics(RegressionModel, [[1], [2]], {"y": [1, 2]}, Spec([]))["loss"] == 0


def test_regression_rejects_output_with_mismatched_shape():
    with pytest.raises(T2RError, match=r"shape \(1,\) for the label 'y', whose shape is \(2,\)"):
        compute_metrics(RegressionModel, [[1], [2]], {"y": [[1, 2]] * 2}, Spec([2]))


def test_regression_ignores_label_padding():
    labels = {"y": [[3, 0, 0]], "y_length": [1]}
    spec = Spec([3], varlen_default_value=0)
    assert compute_metrics(RegressionModel, [[1, 9, 9]], labels, spec)["loss"] == 4


def test_regression_ignores_absent_label():
    labels = {"y": [[3], [0]], "y_present": [True, False]}
    spec = Spec([1], is_optional=True)
    assert compute_metrics(RegressionModel, [[1], [9]], labels, spec)["loss"] == 2


@pytest.mark.parametrize(
    ("logits", "label", "spec"),
    [
        (np.log([[0.8, 0.2], [0.6, 0.4]]), [0, 1], Spec([], tf.int64)),
        (np.log([[0.8, 0.2], [0.6, 0.4]]), [[1, 0], [0, 1]], Spec([2])),
        (np.log([[0.2 / 0.8], [0.4 / 0.6]]), [[0], [1]], Spec([1])),
        (np.log([[0.2 / 0.8], [0.4 / 0.6]]), [False, True], Spec([], tf.bool)),
    ],
    ids=["index", "probabilities", "binary_float", "binary_bool"],
)
def test_classification_computes_cross_entropy_for_each_label_type(logits, label, spec):
    metrics = compute_metrics(ClassificationModel, logits, {"y": label}, spec)
    assert metrics == pytest.approx({"loss": -(np.log(0.8) + np.log(0.4)) / 2, "accuracy": 0.5})


def test_classification_loss_is_nan_for_class_out_of_range():
    metrics = compute_metrics(ClassificationModel, [[0, 0, 0]], {"y": [3]}, Spec([], tf.int64))
    assert np.isnan(metrics["loss"])


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("model_class", "label_spec"),
    [(RegressionModel, Spec([3])), (ClassificationModel, Spec([], tf.int32))],
)
def test_supervised_model_passes_check_model(model_class, label_spec, precision):
    feature_specs = {"a": Spec([2, 2]), "b": Spec([], tf.int64)}
    model = model_class(keras.layers.Dense(3), feature_specs, {"y": label_spec})
    check_model(model, precision=precision)
