"""Supervised models on padded sequences."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from t2r import T2RError
from t2r.models import BuiltModel, RegressionModel
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.specs import TensorSpecStruct
from tests.fixtures.sequences import FEATURES, LABELS

# By name: the shape of a frame, its dtype, and a function that creates the layers.
NETWORKS = {
    "embedding": ((), tf.int64, lambda: [layers.Embedding(4, 3), layers.GRU(2)]),
    "convolutions": (
        (2,),
        tf.float32,
        lambda: [
            layers.Conv1D(3, 3, padding="same", bias_initializer="ones"),
            keras.Sequential([layers.Conv1D(3, 3, padding="same"), layers.BatchNormalization()]),
            layers.Bidirectional(layers.GRU(1)),
            layers.Softmax(),
        ],
    ),
    "max_pooling": ((2,), tf.float32, lambda: [layers.GlobalMaxPooling1D()]),
    "images": (
        (3, 3, 1),
        tf.float32,
        lambda: [layers.TimeDistributed(layers.Flatten()), layers.GRU(2)],
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_padded_output_equals_keras_output_without_padding(name):
    shape, dtype, create_layers = NETWORKS[name]
    feature_specs = {"x": Spec(shape, dtype, is_sequence=True)}
    model = RegressionModel(keras.Sequential(create_layers()), feature_specs, {"y": Spec([2])})
    BuiltModel(model)
    x = tf.cast(np.random.default_rng(0).random((1, 9, *shape)) * 4, dtype)
    features = TensorSpecStruct(x=x, x_length=tf.constant([4]))
    actual = model.inference_network_fn(features, None, "eval")["y"]
    np.testing.assert_allclose(actual, model.network(x[:, :4]), atol=1e-6)


@pytest.mark.parametrize(
    ("create_network", "message"),
    [
        (
            lambda: keras.Sequential([layers.Lambda(lambda x: x[:, ::2]), layers.GRU(2)]),
            "number of steps",
        ),
        (lambda: layers.Conv1D(2, 1, 2), "Override a_func"),
    ],
)
def test_build_rejects_network_that_reads_padding(create_network, message):
    with pytest.raises(T2RError, match=message):
        BuiltModel(RegressionModel(create_network(), FEATURES, {"y": Spec([2])}))


def test_join_frames_pads_shorter_feature_with_zeros():
    model = RegressionModel(layers.Identity(), dict.fromkeys("ab", Spec([None])), LABELS)
    features = TensorSpecStruct(a=tf.constant([[1.0, 2.0]]), b=tf.constant([[3.0]]))
    features |= {"a_length": tf.constant([2]), "b_length": tf.constant([1])}
    assert model.join_frames(features, "eval").numpy().tolist() == [[[1, 3], [2, 0]]]


def test_model_concatenates_sequence_features_per_step():
    specs = {"a": Spec([2], is_sequence=True), "b": Spec([], is_sequence=True)}
    model = RegressionModel(keras.Sequential([layers.GRU(1)]), specs, {"y": Spec([1])})
    assert BuiltModel(model).variables["network/0/cell/kernel"].shape == (3, 3)
