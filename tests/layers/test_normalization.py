import keras
import numpy as np
import pytest
import tensorflow as tf

from t2r.layers import ImageNormReLU
from t2r.training.executors.fused_batch_norm import fuse_batch_norms

RNG = np.random.default_rng(0)
FEATURE_MAPS = RNG.normal(2, 3, (4, 5, 6, 3)).astype(np.float32)
WEIGHTS = [RNG.normal(size=3), RNG.normal(size=3)]


def compute_derivatives(layer, activation=tf.identity):
    """Returns the outputs, the first and second derivatives, and the weights after the call."""
    layer.build(FEATURE_MAPS.shape)
    trainable_count = len(layer.trainable_weights)
    layer.set_weights(WEIGHTS[:trainable_count] + layer.get_weights()[trainable_count:])

    @tf.function
    def differentiate_layer(inputs):
        sources = [inputs, *(weight.value for weight in layer.trainable_weights)]
        with tf.GradientTape() as outer_tape:
            outer_tape.watch(inputs)
            with tf.GradientTape() as inner_tape:
                inner_tape.watch(inputs)
                outputs = activation(layer(inputs, training=True))
                loss = tf.reduce_sum(tf.sin(outputs))
            gradients = inner_tape.gradient(loss, sources)
            squared_norm = sum(tf.reduce_sum(tf.square(gradient)) for gradient in gradients)
        return [outputs, *gradients, outer_tape.gradient(squared_norm, inputs)]

    return differentiate_layer(FEATURE_MAPS) + layer.get_weights()


def assert_all_close(actual_arrays, expected_arrays):
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=1e-3)


def test_image_norm_relu_matches_group_norm_up_to_second_derivative():
    expected = compute_derivatives(keras.layers.GroupNormalization(1, epsilon=1e-5), tf.nn.relu)
    assert_all_close(compute_derivatives(ImageNormReLU()), expected)


@pytest.mark.parametrize("options", [{}, {"scale": False}, {"center": False, "momentum": 0.5}])
def test_fused_batch_norm_matches_keras(options):
    fused_layer, reference_layer = (keras.layers.BatchNormalization(**options) for _ in range(2))
    with fuse_batch_norms([fused_layer]):
        assert "call" in vars(fused_layer)
        assert_all_close(compute_derivatives(fused_layer), compute_derivatives(reference_layer))
    assert_all_close([fused_layer(FEATURE_MAPS)], [reference_layer(FEATURE_MAPS)])
