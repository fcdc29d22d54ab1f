"""Layers compute in the run's precision, and loss scaling does not change the update."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from t2r import T2RError
from t2r.models import BuiltModel, keep_float32, pcgrad
from t2r.training.train_step import TrainStep
from tests.fixtures.models import LinearModel, create_mlp, create_sgd_fn

BATCH = {"x": tf.constant([[1.0, 2.0, 3.0]])}, {"y": tf.constant([[5.0]])}


def create_network(**options):
    inputs = keras.Input((3,))
    x = layers.Reshape((3, 1), **options)(inputs)
    x = layers.TimeDistributed(layers.Dense(2, **options), **options)(x)
    x = layers.MultiHeadAttention(1, 2, **options)(x, x)
    x = layers.Bidirectional(layers.GRU(1, **options), **options)(x)
    return keras.Model(inputs, layers.Dense(1, **options)(x))


def get_compute_dtypes(network, precision):
    built_model = BuiltModel(LinearModel(network), precision)
    return {
        layer.compute_dtype for layer in built_model.layers if not isinstance(layer, keras.Model)
    }


def test_precision_applies_to_new_network():
    assert get_compute_dtypes(create_network(), "bfloat16") == {"bfloat16"}


def test_precision_applies_to_cloned_network():
    network = keras.models.clone_model(create_network())
    assert get_compute_dtypes(network, "bfloat16") == {"bfloat16"}


def test_precision_applies_to_loaded_network(tmp_path):
    create_network().save(tmp_path / "network.keras")
    network = keras.saving.load_model(tmp_path / "network.keras")
    for precision in ("bfloat16", "float32"):
        assert get_compute_dtypes(network, precision) == {precision}


@pytest.mark.parametrize(
    "create_float32_network",
    [
        lambda: create_network(dtype="float32"),
        lambda: layers.Dense(1, dtype="float32", trainable=False),
        lambda: keep_float32(keras.models.clone_model(create_mlp())),
    ],
    ids=["dtype", "frozen", "keep_float32"],
)
def test_precision_does_not_override_explicit_dtype(create_float32_network):
    assert get_compute_dtypes(create_float32_network(), "bfloat16") == {"float32"}


def test_precision_keeps_float32_head_of_deserialized_mixed_network():
    original_network = keras.Sequential([layers.Dense(2, dtype="mixed_float16"), layers.Dense(1)])
    network = keras.models.clone_model(original_network)
    for precision in ("float32", "bfloat16"):
        BuiltModel(LinearModel(network), precision)
        assert [layer.compute_dtype for layer in network.layers] == [precision, "float32"]


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
def test_build_rejects_global_dtype_policy(policy):
    default_policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy)
    try:
        with pytest.raises(T2RError, match=f"'{policy}', which would override precision='float32'"):
            BuiltModel(LinearModel())
    finally:
        keras.config.set_dtype_policy(default_policy)


class TwoLossModel(LinearModel):
    def model_train_fn(self, *args):
        return dict.fromkeys("ab", super().model_train_fn(*args) / 2)


@pytest.mark.parametrize("combine_gradients_fn", [None, pcgrad])
def test_loss_scale_factor_does_not_change_the_update(combine_gradients_fn):
    optimizer_fn = create_sgd_fn(0.1, loss_scale_factor=1024)
    model = TwoLossModel(
        create_optimizer_fn=optimizer_fn, combine_gradients_fn=combine_gradients_fn
    )
    TrainStep(BuiltModel(model))(BATCH)
    np.testing.assert_allclose(model.net.kernel, 0.1 * 2 * 5 * np.array([[1], [2], [3]]), 1e-6)


def test_loss_scale_factor_prevents_float16_underflow():
    class SmallLossModel(LinearModel):
        def model_train_fn(self, features, labels, inference_outputs, mode):
            return 2.0**-30 * tf.cast(inference_outputs["y"], tf.float32)

    network = layers.Dense(1, dtype="mixed_float16")
    model = SmallLossModel(network, create_optimizer_fn=create_sgd_fn(loss_scale_factor=2.0**20))
    gradients, _ = TrainStep(BuiltModel(model)).compute_gradients(BATCH)
    assert gradients["net/bias"].numpy().tolist() == [2.0**-30]


def test_train_step_rejects_loss_scale_optimizer():
    model = LinearModel(
        create_optimizer_fn=lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    )
    with pytest.raises(T2RError, match="LossScaleOptimizer"):
        TrainStep(BuiltModel(model))
