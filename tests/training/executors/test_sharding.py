"""Compares the sharded step of each kind of model with the step on one TensorFlow device."""

import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from t2r import ModeKeys
from t2r.jax_runtime.analysis import analyze_step
from t2r.jax_runtime.runner import StepRunner
from t2r.jax_runtime.sharding import Layout
from t2r.layers import CrossEntropyMethod, RecurrentEncoder, SpatialSoftmaxTower
from t2r.models import BuiltModel, CTCModel, MAMLModel, RegressionModel
from t2r.reference import ReachCritic
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.training.devices import find_virtual_cpus
from t2r.training.eval_step import EvalStep
from t2r.training.executors.step_lowering import StepLowerer
from t2r.training.train_step import TrainStep
from tests.fixtures.models import LinearModel, create_mlp, create_sgd_fn
from tests.fixtures.sequences import FEATURES as SEQUENCE_FEATURES

SGD = {"create_optimizer_fn": create_sgd_fn(0.01)}
DEVICE_COUNT = 4
BATCH_SIZE = 8
MODELS_WITH_XLA_BY_DEFAULT = ("batch_norm_dropout", "attention", "maml_dropout")


def create_regression_model(shape, *hidden_layers):
    network = keras.Sequential([*hidden_layers, layers.Flatten(), layers.Dense(1)])
    return RegressionModel(network, {"x": Spec(shape)}, {"y": Spec([1])}, **SGD)


def create_last_step_model():
    network = keras.Sequential([layers.GRU(3, return_sequences=True), layers.Dense(1)])
    return RegressionModel(network, SEQUENCE_FEATURES, {"y": Spec([1])}, **SGD)


def create_strided_model():
    hidden_layers = [
        layers.Dense(2),
        layers.Conv1D(3, 3, 2, "same"),
        layers.Bidirectional(layers.GRU(2)),
    ]
    network = keras.Sequential([*hidden_layers, layers.Dense(1)])
    return RegressionModel(network, SEQUENCE_FEATURES, {"y": Spec([1])}, **SGD)


def create_ctc_model():
    labels = {"text": Spec([4], tf.int64, varlen_default_value=0)}
    return CTCModel(RecurrentEncoder(4), SEQUENCE_FEATURES, labels, classes=3, **SGD)


MODELS = {
    "batch_norm_dropout": lambda: create_regression_model(
        [3], layers.Dense(6), layers.BatchNormalization(), layers.Dropout(0.5)
    ),
    "attention": lambda: create_regression_model([4, 3], SelfAttention()),
    "convolution_noise": lambda: create_regression_model(
        [5, 5, 1], layers.Conv2D(3, 3), layers.GaussianNoise(0.5), layers.Dropout(0.5)
    ),
    "tower": lambda: create_regression_model([9, 9, 3], SpatialSoftmaxTower(4, (2,))),
    "nearest_resize": lambda: create_regression_model(
        [3, 4, 1], layers.Conv2D(2, 1), layers.Resizing(7, 5, "nearest")
    ),
    "last_step": create_last_step_model,
    "masked_layers": create_strided_model,
    "ctc": create_ctc_model,
    "critic": lambda: ReachCritic(8, cem=CrossEntropyMethod(8, 2, 2), **SGD),
    "maml": lambda: MAMLModel(LinearModel(create_mlp(), **SGD), 2, 2),
    "maml_dropout": lambda: MAMLModel(
        LinearModel(create_mlp(layers.BatchNormalization(), layers.Dropout(0.5)), **SGD),
        learn_inner_rates=True,
    ),
    "maml_convolution": lambda: MAMLModel(
        create_regression_model([5, 5, 1], layers.Conv2D(2, 3, activation="tanh")), 2, 2, 2
    ),
    "maml_recurrent": lambda: MAMLModel(create_regression_model([3, 2], layers.SimpleRNN(2)), 2, 2),
}


class SelfAttention(keras.Layer):
    def __init__(self):
        super().__init__()
        self.attention = layers.MultiHeadAttention(2, 2, dropout=0.2)

    def call(self, x):
        return self.attention(x, x)


def create_batch(model, mode, batch_size):
    features, labels = model.create_synthetic_batch(mode, batch_size)
    if "text_length" in labels:  # The label must be valid, and fit the sequence.
        labels["text"] = tf.abs(labels["text"]) % 3
        labels["text_length"] = tf.minimum(labels["text_length"], features["x_length"] // 2)
    return features, labels


def get_batch_spec(batch):
    return tf.nest.map_structure(tf.TensorSpec.from_tensor, batch)


def run_lowered_step(lowerer, step, batch):
    runner = StepRunner(Layout.create(find_virtual_cpus(DEVICE_COUNT)))
    runner.write_state({key: np.asarray(lowerer.variables[key]) for key in step.state_keys})
    outputs = runner.run_batch(step, [tensor.numpy() for tensor in tf.nest.flatten(batch)])
    return dict(zip(step.output_names, outputs.tolist(), strict=True)), runner


@pytest.fixture(
    scope="module",
    params=[*((name, 1) for name in MODELS), ("batch_norm_dropout", 2), ("maml_convolution", 2)],
    ids=lambda case: f"{case[0]}-{case[1]}",
)
def case(request):
    """A model and its lowered training step, for a model name and an accumulation step count."""
    name, accumulation_steps = request.param
    model = BuiltModel(MODELS[name]())
    train_step = TrainStep(model, accumulation_steps)
    lowerer = StepLowerer(model, train_step.get_state())
    batch = create_batch(model, ModeKeys.TRAIN, BATCH_SIZE)
    return types.SimpleNamespace(
        name=name,
        accumulation_steps=accumulation_steps,
        model=model,
        train_step=train_step,
        lowerer=lowerer,
        batch=batch,
        lowered_step=lowerer.lower_train_step(train_step, get_batch_spec(batch)),
    )


@pytest.mark.exhaustive
def test_sharded_eval_step_equals_tensorflow_on_uneven_batch(case):
    eval_step = EvalStep(case.model)
    batch = create_batch(case.model, ModeKeys.EVAL, DEVICE_COUNT + 1)
    lowered_step = case.lowerer.lower_eval_step(eval_step, get_batch_spec(batch))
    actual, _ = run_lowered_step(case.lowerer, lowered_step, batch)
    assert actual["loss"] == pytest.approx(float(eval_step(batch)["loss"]), rel=1e-4)


@pytest.mark.exhaustive
def test_sharded_train_step_equals_tensorflow(case):
    actual, runner = run_lowered_step(case.lowerer, case.lowered_step, case.batch)
    variables = case.train_step.get_state()
    initial_state = {key: variable.numpy() for key, variable in variables.items()}
    uses_xla = case.name in MODELS_WITH_XLA_BY_DEFAULT
    run_step = tf.function(case.train_step.__call__, autograph=False, jit_compile=uses_xla)
    assert actual["loss"] == pytest.approx(float(run_step(case.batch)["loss"]), rel=1e-4)
    for key, array in runner.read_state(variables.keys() & case.lowered_step.state_keys).items():
        update = array - initial_state[key]
        expected_update = variables[key].numpy() - initial_state[key]
        np.testing.assert_allclose(update, expected_update, rtol=2e-3, atol=1e-6, err_msg=key)


@pytest.mark.exhaustive
def test_sharded_train_step_only_all_reduces_gradients(case):
    layout = Layout.create(find_virtual_cpus(DEVICE_COUNT))
    collectives = analyze_step(case.lowered_step, layout, "tpu").collectives
    if case.name == "maml_dropout":  # The last task's seed is sent to all devices.
        assert collectives.pop("collective-permute", {"bytes": 0})["bytes"] <= 16
    assert collectives.keys() == {"all-reduce"}
    gradient_bytes = 4 * case.model.count_weights() * case.accumulation_steps
    assert collectives["all-reduce"]["bytes"] <= gradient_bytes + 256  # Means and batch statistics.


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["maml", "maml_convolution"])
def test_maml_op_count_is_independent_of_task_count(name):
    model = BuiltModel(MODELS[name]())
    train_step = TrainStep(model)
    op_counts = []
    for task_count in (4, 64):
        spec = get_batch_spec(model.create_synthetic_batch(ModeKeys.TRAIN, task_count))
        function = StepLowerer(model, {}).lower_train_step(train_step, spec).function
        functions = [function, *(row_map.function for row_map in function.row_maps)]
        op_counts.append(sum(function.module.count("stablehlo.") for function in functions))
    assert op_counts[1] <= 1.05 * op_counts[0]


@pytest.mark.exhaustive
def test_fsdp_gathers_only_weights():
    model = BuiltModel(
        create_regression_model([64], layers.Dense(128, "relu"), layers.Dense(128, "relu"))
    )
    train_step = TrainStep(model)
    spec = get_batch_spec(model.create_synthetic_batch(ModeKeys.TRAIN, BATCH_SIZE))
    step = StepLowerer(model, train_step.get_state()).lower_train_step(train_step, spec)
    layout = Layout.create(find_virtual_cpus(DEVICE_COUNT), shards_state=True)
    collectives = analyze_step(step, layout, "tpu").collectives
    assert collectives.keys() <= {"all-gather", "all-reduce", "reduce-scatter"}
    assert collectives["all-gather"]["bytes"] == 4 * (64 * 128 + 128 * 128)
