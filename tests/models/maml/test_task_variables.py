"""Each task has its own variables, batch norm statistics and dropout masks."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from t2r import ModeKeys, T2RError
from t2r.models import BuiltModel, MAMLModel
from tests.fixtures.models import LinearModel, create_mlp
from tests.fixtures.tasks import read_first_batch, unpack_task_batch
from tests.models.maml.base_models import GainModel, call_in_graph

TRAIN, EVAL, PREDICT = ModeKeys


class TupleGainModel(LinearModel):
    def __init__(self):
        super().__init__()
        self.gains = (tf.Variable(1.5),)


class CallCountingModel(LinearModel):
    def __init__(self):
        super().__init__()
        self.call_count = tf.Variable(0, trainable=False)

    def inference_network_fn(self, features, labels, mode):
        self.call_count.assign_add(1)
        return super().inference_network_fn(features, labels, mode)


class GlobalSeedModel(LinearModel):
    def inference_network_fn(self, features, labels, mode):
        return {"y": self.net(features.x) + keras.random.normal([1])}


@pytest.fixture(scope="module")
def gain_prediction():
    """A model that adapts only its tf.Variable, and its outputs for four tasks."""
    built_model = BuiltModel(MAMLModel(GainModel(), adapted_layers="gain"))
    features, _ = read_first_batch(built_model, PREDICT)
    return built_model, built_model.predict(features)


def test_tf_variable_adapts_to_each_task(gain_prediction):
    _, outputs = gain_prediction
    factors = (outputs.y / outputs.unadapted.y).numpy()[..., 0]
    np.testing.assert_allclose(factors[:, 0], factors[:, 1], 1e-5)
    assert len(set(factors[:, 0])) == 4


def test_tf_variable_attribute_is_restored_after_adaptation(gain_prediction):
    built_model, _ = gain_prediction
    assert built_model.model.base_model.gain is built_model.trainable_variables["gain"]


@pytest.fixture(scope="module")
def batch_norm_model():
    norm = layers.BatchNormalization(momentum=0.75, epsilon=0.01)
    network = keras.Sequential([norm, layers.Dense(1, kernel_initializer="ones")])
    model = MAMLModel(
        LinearModel(network), 3, 2, inner_learning_rate=0.5, adapted_layers="net/1/bias"
    )
    return BuiltModel(model)


def read_moving_statistics(built_model):
    return [built_model.variables[f"net/0/moving_{name}"].numpy() for name in ("mean", "variance")]


def compute_batch_norm_outputs(batch):
    """Returns the outputs of `batch_norm_model`. Its bias adapts to the mean condition label."""
    condition_x, condition_y, x, _ = unpack_task_batch(batch)
    variance = condition_x.var(1, keepdims=True)
    normalized_x = (x - condition_x.mean(1, keepdims=True)) / np.sqrt(variance + 0.01)
    return normalized_x.sum(2, keepdims=True) + condition_y.mean(1, keepdims=True)


def test_batch_norm_predicts_with_statistics_of_condition_examples(batch_norm_model):
    batch = read_first_batch(batch_norm_model)
    initial_statistics = read_moving_statistics(batch_norm_model)
    outputs = batch_norm_model.predict(batch[0])
    np.testing.assert_allclose(outputs.y, compute_batch_norm_outputs(batch), 1e-4, 1e-5)
    np.testing.assert_equal(read_moving_statistics(batch_norm_model), initial_statistics)


def test_batch_norm_trains_with_statistics_of_condition_examples(batch_norm_model):
    batch = read_first_batch(batch_norm_model)
    condition_x, _, _, y = unpack_task_batch(batch)
    loss = call_in_graph(lambda: batch_norm_model.compute_scores(batch, TRAIN).means["loss"])
    assert loss.numpy() == pytest.approx(
        np.mean((compute_batch_norm_outputs(batch) - y) ** 2), 1e-4
    )
    expected = [0.25 * condition_x.mean((0, 1)), 0.75 + 0.25 * condition_x.var(1).mean(0)]
    np.testing.assert_allclose(read_moving_statistics(batch_norm_model), expected, 1e-4)


@pytest.fixture(scope="module")
def dropout_model():
    """One inner step subtracts the scaled dropout mask, 0 or 2, from a bias of 3."""

    class SumLossModel(LinearModel):
        def model_train_fn(self, features, labels, inference_outputs, mode):
            return tf.reduce_sum(inference_outputs["y"], 1)

    bias_initializer = keras.initializers.Constant(3)
    dense = layers.Dense(200, kernel_initializer="zeros", bias_initializer=bias_initializer)
    base_model = SumLossModel(keras.Sequential([dense, layers.Dropout(0.5)]))
    return BuiltModel(
        MAMLModel(base_model, 1, 1, inner_learning_rate=1, adapted_layers="net/0/bias")
    )


def test_dropout_mask_differs_by_pass_task_and_call(dropout_model):
    compute_outputs = tf.function(
        lambda: dropout_model.compute_synthetic_outputs(TRAIN).y, autograph=False
    )
    outputs = np.concatenate([compute_outputs(), compute_outputs()])[:, 0]
    assert set(outputs.ravel()) == {0, 2, 6}  # With one mask for both passes there would be no 6.
    assert len(np.unique(outputs, axis=0)) == 4


def test_dropout_is_disabled_in_evaluation(dropout_model):
    assert set(dropout_model.compute_synthetic_outputs(EVAL).y.numpy().ravel()) == {2}


def test_activity_penalty_applies_in_both_loops_and_weight_penalty_once():
    dense = layers.Dense(
        1,
        kernel_initializer="zeros",
        bias_initializer="ones",
        activity_regularizer=keras.regularizers.L2(1),
        bias_regularizer="l1",
    )
    built_model = BuiltModel(
        MAMLModel(LinearModel(dense), inner_learning_rate=0.1, adapted_layers="net/bias")
    )
    batch = read_first_batch(built_model)
    _, condition_y, _, _ = unpack_task_batch(batch)
    adapted_bias = 1 - 0.1 * (2 * (1 - condition_y.mean((1, 2))) + 2)
    means = call_in_graph(lambda: built_model.compute_scores(batch, TRAIN).means)
    assert means["regularization"].numpy() == pytest.approx(np.mean(adapted_bias**2) + 0.01, 1e-5)


def test_build_rejects_batch_norm_with_one_condition_example():
    with pytest.raises(T2RError, match="from a single value"):
        BuiltModel(MAMLModel(LinearModel(create_mlp(layers.BatchNormalization())), 1))


@pytest.mark.parametrize(
    ("create_base_model", "message"),
    [
        (
            lambda: LinearModel(create_mlp(layers.BatchNormalization(synchronized=True))),
            "would mix",
        ),
        (lambda: LinearModel(layers.SpectralNormalization(layers.Dense(1))), "assigns to 'net/"),
        (CallCountingModel, "assigns to a variable"),
        (GlobalSeedModel, "SeedGenerator attribute"),
        (TupleGainModel, "'gains/0' in a tuple"),
    ],
)
def test_build_rejects_state_that_tasks_would_share(create_base_model, message):
    with pytest.raises(T2RError, match=message):
        BuiltModel(MAMLModel(create_base_model()))
