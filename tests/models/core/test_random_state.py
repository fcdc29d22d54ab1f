"""A model's random numbers depend on its seed, and the caller's do not."""

import random

import keras
import numpy as np
import tensorflow as tf

from t2r.models import BuiltModel
from t2r.preprocessors import NoOpPreprocessor, Normalize
from t2r.training import train_eval_model
from tests.fixtures.models import (
    LinearModel,
    assert_same_state,
    create_linear_generator,
    create_mlp,
    create_sgd_fn,
)


class GlobalRandomModel(LinearModel):
    """Draws from the global generators, for an initial value and in each step."""

    offset = None

    def inference_network_fn(self, features, labels, mode):
        if self.offset is None:
            self.offset = tf.Variable(tf.random.normal([]) + np.random.normal() + random.random())
        noise = keras.random.normal([1]) + tf.random.normal([1])
        return {"y": self.net(features.x) + self.offset + noise}


class GlobalNoisePreprocessor(NoOpPreprocessor):
    def _preprocess_fn(self, features, labels, mode):
        return {"x": features.x + tf.random.normal([3])}, labels


def draw_numbers():
    tensors = [tf.random.uniform([]), tf.random.uniform([], seed=1), keras.random.uniform([])]
    return [random.random(), np.random.random(), *map(float, tensors)]


def test_build_preserves_global_generator_states():
    model = LinearModel(create_mlp(keras.layers.Dropout(0.5)))
    keras.utils.set_random_seed(7)
    expected = [draw_numbers(), draw_numbers()]
    keras.utils.set_random_seed(7)
    numbers_before_build = draw_numbers()
    BuiltModel(model)
    assert [numbers_before_build, draw_numbers()] == expected


def test_training_depends_only_on_run_seed(tmp_path):
    for caller_seed in (0, 1):
        keras.utils.set_random_seed(caller_seed)
        draw_numbers()
        model = GlobalRandomModel(
            preprocessor_cls=[GlobalNoisePreprocessor, Normalize],
            create_optimizer_fn=create_sgd_fn(),
        )
        train_eval_model(
            model, create_linear_generator(), None, 3, None, tmp_path / str(caller_seed)
        )
    assert_same_state(tmp_path / "0", tmp_path / "1")
