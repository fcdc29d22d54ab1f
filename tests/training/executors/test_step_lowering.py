import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

from t2r import T2RError
from tests.fixtures.models import (
    LinearModel,
    assert_same_state,
    create_linear_generator,
    create_sgd_fn,
    read_checkpoint_arrays,
)
from tests.training.executors.fixtures import TransformModel, train_model


def call_numpy(x):
    return tf.ensure_shape(tf.numpy_function(np.sin, [x], x.dtype), x.shape)


def shuffle_columns(x):
    return tf.gather(x, tf.random.shuffle(tf.range(3)), axis=1)


@pytest.mark.parametrize(
    ("transform", "op_type"),
    [
        (call_numpy, "PyFunc"),
        pytest.param(shuffle_columns, "RandomShuffle", marks=pytest.mark.exhaustive),
    ],
)
def test_unsupported_train_op_fails_before_training(tmp_path, transform, op_type):
    line = f"{__file__}:{inspect.getsourcelines(transform)[1] + 1}"
    with pytest.raises(
        T2RError, match=f"(?s){line}: the op {op_type} has.*executor = 'tensorflow'"
    ):
        train_model(TransformModel(transform), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [".lock"]


@pytest.mark.exhaustive
def test_unsupported_eval_op_fails_before_training(tmp_path):
    class NumpyMetricModel(LinearModel):
        def model_eval_fn(self, features, labels, inference_outputs, mode):
            return {"sine": call_numpy(labels.y)}

    with pytest.raises(T2RError, match="(?s)The eval step cannot be compiled.*PyFunc"):
        train_model(NumpyMetricModel(), tmp_path, eval_generator=create_linear_generator(seed=1))
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.exhaustive
def test_unbounded_loop_is_rejected_with_source_line(tmp_path):
    class LoopModel(LinearModel):
        def inference_network_fn(self, features, labels, mode):
            start = 0, self.net(features.x)
            return {"y": tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y * y), start)[1]}

    line = inspect.getsourcelines(LoopModel.inference_network_fn)[1] + 2
    with pytest.raises(T2RError, match=f"{__file__}:{line}: .*needs `maximum_iterations`"):
        train_model(LoopModel(), tmp_path)


@pytest.mark.exhaustive
def test_gamma_sample_is_differentiable(tmp_path):
    import tensorflow_probability as tfp

    class GammaModel(LinearModel):
        def inference_network_fn(self, features, labels, mode):
            concentration = tf.exp(self.net(features.x))
            return {"y": tfp.distributions.Gamma(concentration, 1.0).sample(seed=[1, 2])}

    train_model(GammaModel(), tmp_path, 1)
    # The mean of the labels is 3, and the initial mean of the distribution is 1.
    assert read_checkpoint_arrays(tmp_path)["model/net/bias"] > 0


@pytest.mark.exhaustive
def test_recurrent_layer_is_lowered_without_cudnn(tmp_path, monkeypatch):
    def list_fake_gpus(device_type=None):
        return [] if tf.executing_eagerly() else [tf.config.LogicalDevice("/device:GPU:0", "GPU")]

    monkeypatch.setattr(tf.config, "list_logical_devices", list_fake_gpus)
    network = keras.Sequential([keras.layers.Reshape((3, 1)), keras.layers.LSTM(1)])
    assert train_model(LinearModel(network), tmp_path, 1)["step"] == 1


@pytest.mark.exhaustive
def test_large_captured_tensor_is_embedded_with_its_values(tmp_path):
    matrix = tf.constant(np.random.default_rng(0).normal(size=(3, 500)), tf.float32)
    for replica_count in (1, 2):
        model = TransformModel(lambda x: x @ matrix, create_optimizer_fn=create_sgd_fn(1e-4))
        train_model(model, tmp_path / str(replica_count), num_replicas=replica_count)
    assert read_checkpoint_arrays(tmp_path / "2")["model/net/kernel"].all()
    assert_same_state(tmp_path / "1", tmp_path / "2", 1e-5)
