import gin
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from t2r import ModeKeys, T2RError
from t2r.data import ArrayInputGenerator
from t2r.models import BuiltModel, MAMLModel
from t2r.models.gradients import pcgrad
from t2r.training.train_step import TrainStep
from tests.fixtures.models import (
    LinearModel,
    create_linear_data,
    create_linear_generator,
    create_mlp,
    create_sgd_fn,
    read_checkpoint_arrays,
)
from tests.fixtures.tasks import read_first_batch
from tests.training.helpers import (
    create_sgd_model,
    read_linear_weights,
    run_training,
    simulate_gradient_descent,
)


class ConflictingLossModel(LinearModel):
    """The gradient of 'pull' is mean(x) for the kernel and 1 for `offset`. 'push' is linear."""

    def __init__(self, **kwargs):
        dense = layers.Dense(1, use_bias=False, kernel_initializer="ones", kernel_regularizer="l1")
        super().__init__(dense, create_optimizer_fn=create_sgd_fn(1.0), **kwargs)
        self.offset = tf.Variable(0.0)

    def model_train_fn(self, features, labels, inference_outputs, mode):
        losses = {
            "pull": inference_outputs["y"][:, 0] + self.offset,
            "push": -self.net.kernel[0, 0],
        }
        return losses, {"label": labels.y}


def run_conflicting_step(model_dir, **options):
    """Returns the training row of one step, and its gradient without the L1 term."""
    # Only the first example opposes 'push', so combining before averaging changes the result.
    generator = ArrayInputGenerator({"x": [[3, 1, 0], [-1, 1, 0]]}, {"y": [[1], [3]]}, 2)
    row = run_training(model_dir, 1, ConflictingLossModel(), generator, **options)["train"]
    arrays = read_checkpoint_arrays(model_dir)
    return row, [*(1 - arrays["model/net/kernel"][:, 0] - 0.01), -arrays["model/offset"]]


@pytest.fixture(scope="module")
def summed_loss_step(tmp_path_factory):
    return run_conflicting_step(tmp_path_factory.mktemp("summed"), jit_compile=False)


@pytest.fixture(scope="module")
def averaged_run(tmp_path_factory):
    """The directory and the result of 6 full-batch steps with weight averaging."""
    model_dir = tmp_path_factory.mktemp("averaged")
    model = create_sgd_model(0.1, weight_average_decay=0.3)
    generator = create_linear_generator(64, 64)
    return model_dir, run_training(
        model_dir, 6, model, generator, generator, save_checkpoints_steps=2
    )


@pytest.fixture(scope="module")
def expected_average():
    average = np.zeros(4)
    for step, weights in enumerate(simulate_gradient_descent([0.1] * 6)[0], 1):
        decay = min(0.3, (1 + step) / (10 + step))
        average = decay * average + (1 - decay) * weights
    return average


def test_train_step_applies_schedule_clipping_and_regularizer(tmp_path):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.8)
    dense = layers.Dense(
        1, kernel_initializer="zeros", kernel_regularizer=keras.regularizers.L2(0.3)
    )
    model = LinearModel(dense, create_optimizer_fn=create_sgd_fn(schedule, global_clipnorm=2.0))
    run_training(tmp_path, 8, model, create_linear_generator(64, 64))
    weights_by_step, _ = simulate_gradient_descent(
        0.5 * 0.8 ** np.arange(8), clip_norm=2, l2_penalty=0.3
    )
    np.testing.assert_allclose(read_linear_weights(tmp_path), weights_by_step[-1], 1e-4)


def test_weight_average_does_not_affect_training(averaged_run):
    weights_by_step, _ = simulate_gradient_descent([0.1] * 6)
    np.testing.assert_allclose(read_linear_weights(averaged_run[0]), weights_by_step[-1], 1e-5)


def test_weight_average_follows_warmup_decay(averaged_run, expected_average):
    actual = read_linear_weights(averaged_run[0], "average")
    np.testing.assert_allclose(actual, expected_average, 1e-5)


def test_weight_average_is_used_for_evaluation(averaged_run, expected_average):
    x, y = create_linear_data()
    expected = np.mean((x @ expected_average[:3] + expected_average[3] - y[:, 0]) ** 2)
    assert averaged_run[1]["eval"]["eval"]["loss"] == pytest.approx(expected, 1e-4)


def test_train_step_gives_adjacent_seeds_distinct_states():
    dropout_layers = [layers.Dropout(0.5, seed=seed) for seed in (1, 2)]
    built_model = BuiltModel(LinearModel(create_mlp(*dropout_layers)))
    train_step = TrainStep(built_model)
    states = set()
    for _ in range(3):
        train_step(built_model.create_synthetic_batch("train", 2))
        states |= {tuple(layer.seed_generator.state.numpy()) for layer in dropout_layers}
    assert len(states) == 6


def test_train_step_sums_named_losses(summed_loss_step):
    assert summed_loss_step[1] == pytest.approx([0, 1, 0, 1], abs=1e-6)


def test_train_step_reports_each_named_loss(summed_loss_step):
    expected = {"loss": 1.03, "loss/pull": 2, "loss/push": -1, "regularization": 0.03, "label": 2}
    assert {name: summed_loss_step[0][name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("options", [{}, {"num_replicas": 2}, {"gradient_accumulation_steps": 2}])
def test_train_step_combines_full_batch_gradients_without_regularizers(tmp_path, options):
    gin.parse_config("AbstractT2RModel.combine_gradients_fn = @pcgrad")
    _, gradient = run_conflicting_step(tmp_path, **options)
    # (1, 1, 0, 1) and (-1, 0, 0, 0) become (0, 1, 0, 1) and (-2/3, 1/3, 0, 1/3).
    assert gradient == pytest.approx([-2 / 3, 4 / 3, 0, 4 / 3], abs=1e-6)


@pytest.fixture(scope="module")
def maml_model():
    base_model = ConflictingLossModel(combine_gradients_fn=pcgrad)
    return BuiltModel(MAMLModel(base_model, inner_learning_rate=0.5))


def test_maml_adapts_to_sum_of_named_losses(maml_model):
    batch = read_first_batch(maml_model)
    _, means = TrainStep(maml_model).compute_gradients(batch)
    first_weight = 1 - 0.5 * (np.mean(batch[0].condition.features.x[..., 0]) - 1)
    assert means["loss/push"].numpy() == pytest.approx(-first_weight, 1e-5)


def test_maml_forwards_named_losses_and_combine_fn(maml_model):
    assert maml_model.model.combine_gradients_fn is pcgrad
    assert (
        "loss/pull" in maml_model.compute_scores(read_first_batch(maml_model), ModeKeys.EVAL).means
    )


def test_train_step_rejects_model_without_trainable_variables():
    with pytest.raises(T2RError, match="no trainable variables"):
        TrainStep(BuiltModel(LinearModel(layers.Dense(1, trainable=False))))


@pytest.mark.parametrize(
    ("create_optimizer_fn", "message"),
    [
        (create_sgd_fn(use_ema=True), "weight_average_decay"),
        (create_sgd_fn(gradient_accumulation_steps=2), "not on the optimizer"),
        (lambda: "adam", "must return a Keras optimizer"),
    ],
)
def test_train_step_rejects_unsupported_optimizer(create_optimizer_fn, message):
    with pytest.raises(T2RError, match=message):
        TrainStep(BuiltModel(LinearModel(create_optimizer_fn=create_optimizer_fn)))
