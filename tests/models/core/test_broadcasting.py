"""Building a model detects examples that are mixed by implicit broadcasting."""

import keras
import pytest
import tensorflow as tf

from t2r import T2RError
from t2r.checking import check_config
from t2r.models import BuiltModel, MAMLModel
from t2r.testing import check_model
from tests.fixtures.models import LinearModel, create_linear_generator

MESSAGE = "each example against every other"


class CustomLossModel(LinearModel):
    """Passes the (batch, 1) output and the (batch,) label to `compute_loss`."""

    def __init__(self, compute_loss):
        super().__init__()
        self.compute_loss = compute_loss

    def model_train_fn(self, features, labels, inference_outputs, mode):
        return self.compute_loss(inference_outputs["y"], labels.y[:, 0])


def compute_mixed_loss(output, label):
    return tf.reduce_mean(tf.square(output - label), axis=-1)


def compute_flattened_loss(output, label):
    return tf.reduce_mean(tf.tile(output, [4, 1]) - tf.tile(label, [4]))


def compute_pairwise_loss(output, label):
    indices = tf.range(tf.shape(label)[0])
    logits = -tf.square(output - label[None])
    logits -= tf.reduce_logsumexp(logits, axis=0)
    return -tf.reduce_sum(tf.where(indices[:, None] == indices, logits, 0), axis=1)


def compute_loss_with_fixed_grids(output, label):
    grids = [(output[0] + tf.ones([size, 1])) * tf.ones([size]) for size in (2, 3, 4, 6)]
    return tf.square(output[:, 0] - label) + sum(map(tf.reduce_mean, grids))


@pytest.mark.parametrize(
    "compute_loss",
    [
        compute_mixed_loss,
        compute_flattened_loss,
        lambda output, label: output - label[None],  # All pairs, but not reduced.
        tf.function(compute_mixed_loss, autograph=False),
        lambda output, label: tf.reduce_mean(tf.math.squared_difference(label, output)),
        lambda output, label: keras.ops.mean(keras.ops.abs(keras.ops.subtract(output, label))),
        lambda output, label: tf.reduce_mean(tf.where(label > 0, output, 0)),
        lambda output, label: tf.reduce_mean(output[:, None] - tf.stack([label] * 5, 1)),
        lambda output, label: tf.reduce_mean(output * tf.random.uniform(tf.shape(label))),
    ],
)
def test_build_rejects_outer_broadcast_in_loss(compute_loss):
    with pytest.raises(T2RError, match=MESSAGE):
        BuiltModel(CustomLossModel(compute_loss))


@pytest.mark.parametrize(
    "build_model",
    [
        check_model,
        lambda model: check_config(model, create_linear_generator()),
        lambda model: BuiltModel(MAMLModel(model)),
    ],
)
def test_error_contains_source_line_and_shapes(build_model):
    line_number = compute_mixed_loss.__code__.co_firstlineno + 1
    with pytest.raises(
        T2RError, match=rf"test_broadcasting.py:{line_number}: .*\(2, 1\) with \(2,\)"
    ):
        build_model(CustomLossModel(compute_mixed_loss))


@pytest.mark.parametrize("faulty_mode", ["train", "eval"])
def test_build_rejects_outer_broadcast_in_metric_of_one_mode(faulty_mode):
    class AccuracyModel(LinearModel):
        def model_train_fn(self, features, labels, inference_outputs, mode):
            label = labels.y[:, 0] if mode == faulty_mode else labels.y
            loss = super().model_train_fn(features, labels, inference_outputs, mode)
            return loss, {"accuracy": (inference_outputs["y"] > 0) == (label > 0)}

    with pytest.raises(T2RError, match=MESSAGE):
        BuiltModel(AccuracyModel())


@pytest.mark.parametrize(
    "compute_loss",
    [
        compute_pairwise_loss,
        compute_loss_with_fixed_grids,
        lambda output, label: tf.reduce_logsumexp(output @ label[None], axis=1),
        lambda output, label: tf.square(output[:, 0] - tf.reduce_mean(output) - label),
        lambda output, label: keras.losses.MeanSquaredError()(label, output),
    ],
)
def test_build_accepts_explicit_combination_of_examples(compute_loss):
    assert BuiltModel(CustomLossModel(compute_loss)).count_weights() == 4
