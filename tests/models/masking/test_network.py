"""The outputs for a padded batch must equal those of Keras for each unpadded sequence."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

from t2r import predictors
from t2r.models import BuiltModel, RegressionModel
from t2r.models.masking.network import call_masked
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.training import train_eval_model
from tests.fixtures.sequences import FEATURES, create_bucketed_generator, create_sequences

LENGTHS = [5, 6, 9]


def create_functional_model(apply_layers, shape=(None, 2), dtype="float32"):
    inputs = keras.Input(shape, dtype=dtype)
    return keras.Model(inputs, apply_layers(inputs))


def create_convolution(kernel_size=3, **options):
    return layers.Conv1D(2, kernel_size, bias_initializer="ones", **{"padding": "same"} | options)


def apply_residual_block(x):
    return layers.GlobalAveragePooling1D()(x + create_convolution()(create_convolution()(x)))


def apply_attention(x):
    x = create_convolution()(x)
    return layers.MultiHeadAttention(1, 2)(x, x)


def apply_attention_pooling(x):
    return keras.ops.sum(x * layers.Softmax(axis=1)(layers.Dense(1)(x)), axis=1)


class AttentionBlock(layers.Layer):
    def __init__(self):
        super().__init__()
        self.attention = layers.MultiHeadAttention(1, 2)

    def call(self, x):
        return x + self.attention(x, x)


NETWORK_FACTORIES = {
    "masking": lambda: keras.Sequential([layers.Masking(), layers.GlobalAveragePooling1D()]),
    "masking in a functional model": lambda: create_functional_model(
        lambda x: layers.SimpleRNN(2)(layers.Dense(2, bias_initializer="ones")(layers.Masking()(x)))
    ),
    "functional convolution": lambda: create_functional_model(create_convolution()),
    "functional residual": lambda: create_functional_model(apply_residual_block),
    "cloned functional": lambda: keras.models.clone_model(
        create_functional_model(apply_residual_block)
    ),
    "nested models": lambda: keras.Sequential(
        [
            create_functional_model(keras.Sequential([create_convolution()])),
            layers.GlobalMaxPooling1D(),
        ]
    ),
    "average pooling": lambda: layers.AveragePooling1D(3, 1, "same"),
    "strided average pooling": lambda: keras.Sequential(
        [layers.AveragePooling1D(3, 2, "same"), layers.GlobalAveragePooling1D()]
    ),
    "mean over time": lambda: create_functional_model(lambda x: keras.ops.mean(x, axis=1)),
    "maximum over time": lambda: create_functional_model(lambda x: keras.ops.max(x, axis=-2)),
    "last step": lambda: create_functional_model(lambda x: create_convolution()(x)[:, -1, :]),
    "strided convolution": lambda: create_convolution(strides=2),
    "attention": lambda: create_functional_model(apply_attention),
    "attention in a custom layer": AttentionBlock,
    "attention pooling": lambda: create_functional_model(apply_attention_pooling),
    "backward recurrence": lambda: layers.SimpleRNN(2, go_backwards=True, return_sequences=True),
    "spectrogram": lambda: keras.Sequential(
        [
            layers.Lambda(lambda x: x[..., None]),
            layers.Conv2D(2, 3, padding="same"),
            layers.BatchNormalization(),
            layers.GlobalAveragePooling2D(),
        ]
    ),
}


def create_frames():
    """Returns frames with zeros in step 1, which Masking skips, and large values as padding."""
    frames = np.random.default_rng(0).normal(size=(len(LENGTHS), max(LENGTHS), 2))
    frames[:, 1] = 0
    frames[np.arange(max(LENGTHS)) >= np.c_[LENGTHS]] = 9
    return tf.constant(frames, tf.float32)


def assert_ignores_padding(network, frames, is_traced=False):
    expected = [network(frames[row : row + 1, :length])[0] for row, length in enumerate(LENGTHS)]

    def call_network(frames):
        return call_masked(network, frames, tf.constant(LENGTHS))

    if is_traced:
        signature = [tf.TensorSpec([None, None, *frames.shape[2:]], frames.dtype)]
        actual = tf.function(call_network, signature, autograph=False)(frames)
        static_function = tf.function(call_network, autograph=False).get_concrete_function(frames)
        assert static_function.output_shapes == actual.shape  # Buckets and TPUs need static shapes.
    else:
        actual = call_network(frames)
    for actual_row, expected_row in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_row[: len(expected_row)], expected_row, atol=1e-5)


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("name", NETWORK_FACTORIES)
def test_call_masked_ignores_padding(name, is_traced):
    assert_ignores_padding(NETWORK_FACTORIES[name](), create_frames(), is_traced)


@pytest.mark.parametrize("is_functional", [False, True])
def test_mask_zero_is_combined_with_padding(is_functional):
    network = keras.Sequential([layers.Embedding(3, 2, mask_zero=True), layers.GlobalAvgPool1D()])
    table = np.float32([[100, 100], [1, 2], [3, 6]])
    network.build((None, None))
    network.set_weights([table])
    network = create_functional_model(network, (None,), "int32") if is_functional else network
    outputs = call_masked(network, tf.constant([[1, 0, 2, 2]]), tf.constant([3]))
    np.testing.assert_allclose(outputs, [[2, 4]])


@pytest.mark.parametrize("is_time_distributed", [False, True])
def test_batch_statistics_of_images_exclude_padding(is_time_distributed):
    norm = layers.BatchNormalization(momentum=0)
    network = layers.TimeDistributed(norm) if is_time_distributed else norm
    frames = tf.reshape([1.0, 3.0, 50.0, 50.0], [1, 2, 2, 1])
    network.build(tuple(frames.shape))
    outer_layer = layers.Lambda(lambda x: call_masked(network, x, [1]))
    outer_layer(frames, training=True)
    np.testing.assert_allclose(norm.moving_mean, [2], atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.exports
def test_export_of_strided_network_ignores_padding(tmp_path):
    def apply_layers(x):
        x = layers.AveragePooling1D(3, 2, "same")(create_convolution(strides=2)(x))
        return layers.GlobalAveragePooling1D()(layers.MaxPooling1D(2, padding="same")(x))

    model = RegressionModel(create_functional_model(apply_layers), FEATURES, {"y": Spec([2])})
    x, _ = create_sequences()
    generator = create_bucketed_generator(x, np.ones((len(x), 2)))
    train_eval_model(model, generator, None, 2, model_dir=tmp_path, precision="bfloat16")
    predictor = predictors.load(tmp_path)
    assert isinstance(predictor, predictors.LiteRTPredictor)
    BuiltModel(model)
    expected = [model.network(sequence[None])[0] for sequence in x[:6]]
    np.testing.assert_allclose(predictor.predict({"x": x[:6]})["y"], expected, atol=1e-5)


SIZES = st.integers(1, 4)
STRIDES = st.integers(1, 3)
LAYERS = st.one_of(
    st.builds(create_convolution, SIZES, strides=STRIDES),
    st.builds(create_convolution, SIZES, dilation_rate=st.just(2)),
    st.builds(create_convolution, SIZES, strides=STRIDES, padding=st.just("causal")),
    st.builds(layers.AveragePooling1D, SIZES, STRIDES, st.just("same")),
    st.builds(layers.MaxPooling1D, SIZES, STRIDES, st.just("same")),
    st.builds(layers.UpSampling1D, STRIDES),
    st.builds(layers.ZeroPadding1D, st.tuples(SIZES, SIZES)),
    st.builds(
        layers.Conv1DTranspose, st.just(2), SIZES, STRIDES, st.sampled_from(["same", "valid"])
    ),
)


@settings(max_examples=30)
@given(st.integers(1, 4), STRIDES, st.lists(LAYERS, min_size=1, max_size=3))
def test_any_stack_of_temporal_layers_ignores_padding(pool_size, stride, stack):
    stack = [*stack, layers.ZeroPadding1D((0, 3)), layers.AveragePooling1D(pool_size, stride)]
    network = keras.Sequential([*stack, layers.GlobalAveragePooling1D()])
    assert_ignores_padding(network, create_frames())
