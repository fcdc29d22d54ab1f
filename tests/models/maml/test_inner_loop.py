"""Compares the losses and gradients of MAML with NumPy and finite differences."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from t2r import ModeKeys
from t2r.layers import SpatialSoftmaxTower
from t2r.models import BuiltModel, MAMLModel, RegressionModel
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.training.train_step import TrainStep
from tests.fixtures.models import LinearModel, RmseMetricModel, create_mlp
from tests.fixtures.tasks import read_first_batch, unpack_task_batch
from tests.models.maml.base_models import GainModel, call_in_graph

TRAIN, EVAL, PREDICT = ModeKeys


MLP_KEYS = ["net/0/kernel", "net/0/bias", "net/1/kernel", "net/1/bias"]


def create_regression_model(input_shape, *hidden_layers):
    network = keras.Sequential([*hidden_layers, layers.Flatten(), layers.Dense(1)])
    return RegressionModel(network, {"x": Spec(input_shape)}, {"y": Spec([1])})


BASE_MODEL_FACTORIES = {
    "tf_variable": GainModel,
    "layer_norm": lambda: LinearModel(create_mlp(layers.LayerNormalization(epsilon=0.1))),
    "batch_norm": lambda: create_regression_model(
        (4, 4, 1), layers.Conv2D(2, 3), layers.BatchNormalization(epsilon=0.1), layers.ELU()
    ),
    "tower": lambda: create_regression_model((5, 5, 1), SpatialSoftmaxTower(2, [1])),
    "recurrent": lambda: create_regression_model((3, 2), layers.SimpleRNN(3)),
}


def read_weights(built_model):
    variables = built_model.trainable_variables
    return {key: np.float64(variable.numpy()) for key, variable in variables.items()}


def compute_mlp_loss_and_gradients(weights, x, y):
    """Returns the mean squared error of `create_mlp()` and its analytic gradients, in NumPy."""
    hidden_kernel, hidden_bias, output_kernel, output_bias = (weights[key] for key in MLP_KEYS)
    activations = np.tanh(x @ hidden_kernel + hidden_bias)
    errors = activations @ output_kernel + output_bias - y
    output_delta = 2 * errors / len(x)
    hidden_delta = output_delta @ output_kernel.T * (1 - activations**2)
    gradients = (
        x.T @ hidden_delta,
        hidden_delta.sum(0),
        activations.T @ output_delta,
        output_delta.sum(0),
    )
    return np.mean(errors**2), dict(zip(MLP_KEYS, gradients, strict=True))


def adapt_mlp(weights, batch, step_count, adapted_keys=MLP_KEYS):
    """Returns the loss and gradients of each task, after inner steps with the learning rate 0.1."""
    results = []
    for condition_x, condition_y, x, y in zip(*unpack_task_batch(batch), strict=True):
        task_weights = dict(weights)
        for _ in range(step_count):
            _, gradients = compute_mlp_loss_and_gradients(task_weights, condition_x, condition_y)
            for key in adapted_keys:
                learning_rate = 0.1 * np.exp(weights.get(f"inner_log_rates/{key}", 0))
                task_weights[key] = task_weights[key] - learning_rate * gradients[key]
        results.append(compute_mlp_loss_and_gradients(task_weights, x, y))
    return results


def compute_outer_loss(*arguments):
    return np.mean([loss for loss, _ in adapt_mlp(*arguments)])


def estimate_gradient(compute_loss, weights, key):
    """Returns the flat gradient for `weights[key]`, by central finite differences."""
    weight = weights[key]
    differences = [
        compute_loss(weights | {key: weight + delta})
        - compute_loss(weights | {key: weight - delta})
        for delta in 1e-6 * np.eye(weight.size).reshape(-1, *weight.shape)
    ]
    return np.array(differences) / 2e-6


@pytest.mark.parametrize(
    ("step_count", "options", "adapted_keys"),
    [
        (1, {}, MLP_KEYS),
        (3, {"learn_inner_rates": True}, MLP_KEYS),
        (2, {"adapted_layers": ["net/1", "net/0/bias"], "learn_inner_rates": True}, MLP_KEYS[1:]),
    ],
)
def test_outer_gradients_match_finite_differences(step_count, options, adapted_keys):
    def compute_loss(weights):
        return compute_outer_loss(weights, batch, step_count, adapted_keys)

    model = MAMLModel(
        LinearModel(create_mlp()), 3, 2, step_count, inner_learning_rate=0.1, **options
    )
    built_model = BuiltModel(model, seed=step_count)
    batch = read_first_batch(built_model)
    weights = read_weights(built_model)
    gradients, means = call_in_graph(TrainStep(built_model).compute_gradients, batch)
    rate_keys = [f"inner_log_rates/{key}" for key in adapted_keys] if options else []
    assert gradients.keys() == {*MLP_KEYS, *rate_keys}
    assert means["loss"].numpy() == pytest.approx(compute_loss(weights), 1e-5)
    for key in weights:
        expected = estimate_gradient(compute_loss, weights, key)
        np.testing.assert_allclose(np.ravel(gradients[key]), expected, 1e-3, 1e-5)


def test_first_order_uses_gradient_at_adapted_weights():
    model = MAMLModel(LinearModel(create_mlp()), 3, 2, 2, inner_learning_rate=0.1, first_order=True)
    built_model = BuiltModel(model)
    batch = read_first_batch(built_model)
    results = adapt_mlp(read_weights(built_model), batch, 2)
    gradients, _ = call_in_graph(TrainStep(built_model).compute_gradients, batch)
    for key, gradient in gradients.items():
        expected = np.mean([task_gradients[key] for _, task_gradients in results], 0)
        np.testing.assert_allclose(gradient, expected, 1e-3, 1e-5)


@pytest.mark.parametrize("name", BASE_MODEL_FACTORIES)
def test_outer_gradient_norm_matches_directional_derivative(name):
    built_model = BuiltModel(MAMLModel(BASE_MODEL_FACTORIES[name](), 3, 2, inner_learning_rate=0.2))
    batch = built_model.create_synthetic_batch(TRAIN, 2)
    train_step = TrainStep(built_model)
    compute_gradients = tf.function(lambda: train_step.compute_gradients(batch), autograph=False)
    gradients, _ = compute_gradients()
    weights = read_weights(built_model)
    norm = tf.linalg.global_norm(list(gradients.values())).numpy()
    assert gradients.keys() == weights.keys()

    def compute_perturbed_loss(distance):
        for key, variable in built_model.trainable_variables.items():
            variable.assign(weights[key] + distance * gradients[key].numpy() / norm)
        _, means = compute_gradients()
        return means["loss"].numpy()

    derivative = (compute_perturbed_loss(1e-3) - compute_perturbed_loss(-1e-3)) / 2e-3
    assert derivative == pytest.approx(norm, 2e-3)


def test_tf_nn_moments_has_exact_second_derivative():
    """Keras's normalization layers call it. Its variance must not lose a term to stop_gradient."""
    x = tf.constant([1.0, 2.0, 6.0])
    with tf.GradientTape() as outer_tape:
        outer_tape.watch(x)
        with tf.GradientTape() as inner_tape:
            inner_tape.watch(x)
            _, variance = tf.nn.moments(x, [0])
        first_derivative = inner_tape.gradient(variance, x)[0]
    np.testing.assert_allclose(
        outer_tape.gradient(first_derivative, x), [4 / 9, -2 / 9, -2 / 9], 1e-6
    )


@pytest.fixture(scope="module")
def evaluation_results():
    """The scores of a batch, its labels, and the expected losses after 0 to 3 inner steps."""
    built_model = BuiltModel(MAMLModel(RmseMetricModel(net=create_mlp()), 3, 2, 1, 3, 0.1))
    batch = read_first_batch(built_model, EVAL)
    losses = [compute_outer_loss(read_weights(built_model), batch, steps) for steps in range(4)]
    return built_model.compute_scores(batch, EVAL), batch[1], losses


def test_evaluation_reports_loss_after_each_inner_step(evaluation_results):
    scores, _, expected_losses = evaluation_results
    losses = [scores.means[f"loss_after_{step}"] for step in range(4)]
    np.testing.assert_allclose(losses, expected_losses, 1e-5)


def test_evaluation_reports_metrics_of_adapted_base_model(evaluation_results):
    scores, labels, expected_losses = evaluation_results
    assert scores.metrics["rmse"].result().numpy() == pytest.approx(expected_losses[3] ** 0.5, 1e-5)
    assert scores.means["each"].numpy() == pytest.approx(np.mean(labels.y), 1e-5)
