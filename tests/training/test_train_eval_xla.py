"""The trainer enables XLA only for steps that it runs correctly and quickly."""

import logging
import re

import keras
import pytest
import tensorflow as tf
from keras import layers

from t2r.data import ArrayInputGenerator
from t2r.models import RegressionModel
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.models import LinearModel, create_mlp
from tests.training.helpers import run_training


def create_convolutional_network():
    return keras.Sequential([layers.Reshape((3, 1)), layers.Conv1D(1, 3), layers.Flatten()])


def create_random_network():
    return create_mlp(layers.Lambda(lambda x: x + tf.random.normal([8])))


def create_uncompilable_network():
    return create_mlp(
        layers.Lambda(lambda x: x + tf.strings.to_number(tf.as_string(tf.stop_gradient(x))))
    )


@pytest.mark.parametrize(
    ("create_network", "pattern"),
    [
        (create_mlp, "XLA enabled"),
        (create_convolutional_network, "XLA disabled: .*convolutions"),
        (create_random_network, "XLA disabled: .*ignore the seed"),
        (create_uncompilable_network, "XLA disabled: .*compilation failed"),
    ],
)
def test_train_eval_model_logs_xla_decision(tmp_path, caplog, create_network, pattern):
    with caplog.at_level(logging.INFO, "absl"):
        assert run_training(tmp_path, 3, LinearModel(create_network()))["step"] == 3
    assert re.search(pattern, caplog.text)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_train_eval_model_raises_for_out_of_range_embedding_index(tmp_path, is_frozen):
    embedding = layers.Embedding(4, 1, trainable=not is_frozen)
    output_layers = [layers.Dense(1)] if is_frozen else []
    network = keras.Sequential([embedding, layers.Flatten(), *output_layers])
    model = RegressionModel(network, {"x": Spec([1], tf.int32)}, {"y": Spec([1])})
    with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
        run_training(tmp_path, 1, model, ArrayInputGenerator({"x": [[4]]}, {"y": [[0]]}, 1))
