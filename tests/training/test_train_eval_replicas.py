"""A step computes the same result on any number of devices and microbatches."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from t2r import T2RError
from tests.fixtures.models import (
    LinearModel,
    assert_same_state,
    create_linear_data,
    create_linear_generator,
    create_mlp,
    create_sgd_fn,
    read_checkpoint_arrays,
)
from tests.training.helpers import run_training


def run_regularized_training(model_dir, step_count=6, **options):
    """Trains a model with regularizers, momentum, clipping and weight averaging."""
    network = create_mlp(kernel_regularizer=keras.regularizers.L2(0.1), activity_regularizer="l1")
    create_optimizer_fn = create_sgd_fn(0.1, momentum=0.9, global_clipnorm=1.0)
    model = LinearModel(network, create_optimizer_fn=create_optimizer_fn, weight_average_decay=0.9)
    return run_training(
        model_dir, step_count, model, eval_data=create_linear_generator(43), **options
    )


@pytest.fixture(scope="module")
def single_device_run(tmp_path_factory):
    model_dir = tmp_path_factory.mktemp("single_device")
    return model_dir, run_regularized_training(model_dir)


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_accumulation_steps": 4},
        {"num_replicas": 4, "gradient_accumulation_steps": 2},
        pytest.param({"executor": "jax"}, marks=pytest.mark.exhaustive),
        pytest.param({"num_replicas": 2, "jit_compile": False}, marks=pytest.mark.exhaustive),
        pytest.param({"num_replicas": 8}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_training_is_invariant_to_batch_split(tmp_path, single_device_run, options):
    model_dir, expected = single_device_run
    actual = run_regularized_training(tmp_path, **options)
    assert_same_state(tmp_path, model_dir, 1e-5)
    assert actual["train"]["loss"] == pytest.approx(expected["train"]["loss"], 1e-5)
    for name in ("loss", "regularization", "examples"):
        assert actual["eval"]["eval"][name] == pytest.approx(expected["eval"]["eval"][name], 1e-5)


@pytest.mark.exhaustive
def test_training_resumes_with_other_replica_count_and_precision(tmp_path, single_device_run):
    run_regularized_training(tmp_path, 2, num_replicas=2)
    run_regularized_training(tmp_path, 6)
    assert_same_state(tmp_path, single_device_run[0], 1e-5)
    assert run_regularized_training(tmp_path, 8, num_replicas=2, precision="bfloat16")["step"] == 8


@pytest.mark.exhaustive
def test_replicas_train_variables_created_in_constructor(tmp_path):
    class PrebuiltModel(LinearModel):
        def __init__(self):
            dense = layers.Dense(1, kernel_initializer="ones")
            super().__init__(keras.Sequential([keras.Input((3,)), dense]))
            self.gain = tf.Variable(1.0)

        def inference_network_fn(self, features, labels, mode):
            return {"y": self.net(features.x) * self.gain}

    for replica_count in (1, 2):
        model_dir = tmp_path / str(replica_count)
        eval_data = create_linear_generator(43)
        run_training(model_dir, 6, PrebuiltModel(), eval_data=eval_data, num_replicas=replica_count)
    assert read_checkpoint_arrays(tmp_path / "2")["model/gain"] != 1
    assert_same_state(tmp_path / "1", tmp_path / "2", 1e-5)


def test_replicas_reject_untracked_layer(tmp_path):
    untracked_layer = layers.Dense(1)
    untracked_layer.build((None, 3))
    with pytest.raises(T2RError, match="untracked variables"):
        run_training(tmp_path, 1, LinearModel(lambda x: untracked_layer(x)), num_replicas=2)


def test_dropout_masks_are_invariant_to_replica_count(tmp_path):
    class OutputSumModel(LinearModel):
        """One step with a learning rate of 1 sets each bias to the negated mean of the masks."""

        def model_train_fn(self, features, labels, inference_outputs, mode):
            return tf.reduce_sum(inference_outputs["y"], 1)

    for replica_count in (1, 2):
        network = keras.Sequential([layers.Dense(200), layers.Dropout(0.5)])
        model = OutputSumModel(network, create_optimizer_fn=create_sgd_fn(1.0))
        generator = create_linear_generator(2, 2)
        run_training(tmp_path / str(replica_count), 1, model, generator, num_replicas=replica_count)
    assert set(read_checkpoint_arrays(tmp_path / "2")["model/net/0/bias"]) == {0, -1, -2}
    assert_same_state(tmp_path / "1", tmp_path / "2", 1e-6)


@pytest.mark.parametrize("synchronized", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_batch_norm_uses_global_batch(tmp_path, synchronized):
    batch_norm = layers.BatchNormalization(momentum=0.0, synchronized=synchronized)
    model = LinearModel(keras.Sequential([batch_norm, layers.Dense(1)]))
    run_training(tmp_path, 1, model, create_linear_generator(2, 2), num_replicas=2)
    x, _ = create_linear_data(2)
    arrays = read_checkpoint_arrays(tmp_path)
    np.testing.assert_allclose(arrays["model/net/0/moving_mean"], x.mean(0), atol=1e-6)
    np.testing.assert_allclose(arrays["model/net/0/moving_variance"], x.var(0), atol=1e-6)


@pytest.mark.exhaustive
def test_contrastive_loss_uses_global_batch(tmp_path):
    class ContrastiveModel(LinearModel):
        def model_train_fn(self, features, labels, inference_outputs, mode):
            logits = tf.matmul(features.x + inference_outputs["y"], features.x, transpose_b=True)
            return tf.reduce_logsumexp(logits, 1) - tf.linalg.diag_part(logits)

    result = run_training(
        tmp_path, 1, ContrastiveModel(), create_linear_generator(8, 8), num_replicas=8
    )
    x, _ = create_linear_data(8)
    logits = np.float64(x) @ x.T
    expected = np.mean(np.log(np.exp(logits).sum(1)) - np.diag(logits))
    assert result["train"]["loss"] == pytest.approx(expected, 1e-5)
