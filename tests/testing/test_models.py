import itertools

import keras
import pytest
import tensorflow as tf

from t2r.testing import check_model
from tests.fixtures.models import LinearModel, create_mlp


class BlockedEncoderModel(LinearModel):
    """Passes the output of its encoder through `block_gradient`."""

    def __init__(self, block_gradient):
        super().__init__()
        self.encoder = keras.layers.Dense(3)
        self.block_gradient = block_gradient

    def inference_network_fn(self, features, labels, mode):
        return {"y": self.net(features.x + self.block_gradient(self.encoder(features.x)))}


class NegatedGradientModel(LinearModel):
    def model_train_fn(self, features, labels, inference_outputs, mode):
        error = tf.square(inference_outputs["y"] - labels.y)
        return tf.stop_gradient(2 * error) - error


class CallCountingModel(LinearModel):
    call_counter = itertools.count()

    def inference_network_fn(self, features, labels, mode):
        return {"y": self.net(features.x), "call_count": tf.constant(next(self.call_counter))}


def test_check_model_accepts_valid_model():
    check_model(
        LinearModel(create_mlp(keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)))
    )


@pytest.mark.parametrize("block_gradient", [tf.stop_gradient, lambda tensor: 0 * tensor])
def test_check_model_rejects_variables_without_gradient(block_gradient):
    with pytest.raises(AssertionError, match="no gradient: encoder/bias, encoder/kernel"):
        check_model(BlockedEncoderModel(block_gradient))


def test_check_model_rejects_increasing_loss():
    with pytest.raises(AssertionError, match="does not decrease"):
        check_model(NegatedGradientModel())


def test_check_model_rejects_state_outside_variables():
    with pytest.raises(AssertionError, match="does not restore the output 'call_count'"):
        check_model(CallCountingModel())
