import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from t2r import ModeKeys, T2RError
from t2r.layers import CrossEntropyMethod
from t2r.models import BuiltModel, CriticModel
from t2r.preprocessors import Normalize
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.training.train_step import TrainStep
from tests.fixtures.models import create_sgd_fn


class LinearCritic(CriticModel):
    """Computes Q as a weighted sum of the state and the action."""

    def __init__(self, state_spec=None, has_batch_norm=False, **kwargs):
        super().__init__(**kwargs)
        self.state_spec = state_spec or Spec(1)
        self.encode_count = 0
        self.norm = keras.layers.BatchNormalization(momentum=0.5) if has_batch_norm else None
        self.dense = keras.layers.Dense(1, use_bias=False)

    def get_state_specification(self):
        return {"x": self.state_spec}

    def get_action_specification(self):
        return Spec(1)

    def encode_state(self, state, mode):
        self.encode_count += 1
        x = tf.reshape(state.x, [-1, state.x.shape[1:].num_elements()])
        return self.norm(x) if self.norm else x

    def q_func(self, state, action, mode):
        return self.dense(tf.concat([state, action], 1))


def create_transitions(states, is_terminal, has_next=True, **label_overrides):
    """Returns a batch with the action 0.5 and the reward 1 in each transition."""
    batch_size = len(states)
    features = {
        "x": tf.constant(states, tf.float32),
        "x_in_episode": tf.ones([batch_size, len(states[0])], bool),
    }
    labels = {
        "action": tf.fill([batch_size, 1], 0.5),
        "reward": tf.ones(batch_size),
        "next_is_terminal": tf.constant(is_terminal)[:, None],
        "next_is_terminal_in_episode": tf.constant(has_next, shape=[batch_size, 1]),
    }
    return features, labels | label_overrides


def get_target_kernels(model):
    return [variables["dense/kernel"] for variables in model.lagged]


def build_with_kernels(model, online_kernel, first_target_kernel, second_target_kernel):
    built_model = BuiltModel(model)
    kernels = online_kernel, first_target_kernel, second_target_kernel
    variables = model.dense.kernel, *get_target_kernels(model)
    for variable, kernel in zip(variables, kernels, strict=True):
        variable.assign(np.float32(kernel)[:, None])
    return built_model


def test_loss_matches_clipped_double_q_target():
    # The first target network selects the action -2, with Q = x + 2. The second has Q = 3x - 2.
    model = LinearCritic(
        action_bounds=(-2, 2), discount=0.5, weighted=True, cem=CrossEntropyMethod(256, 64, 8)
    )
    built_model = build_with_kernels(model, [1, 2], [1, -1], [3, 1])
    batch = create_transitions(
        [[[0], [1]], [[0], [4]], [[2], [4]], [[2], [2]]],
        is_terminal=[False, False, True, False],
        has_next=[True, True, True, False],
        importance_weight=tf.constant([1, 0.5, 1, 1]),
    )
    losses = built_model.compute_scores(batch, ModeKeys.TRAIN).losses["loss"]
    expected = [(1 - 1.5) ** 2, 0.5 * (1 - 4) ** 2, (3 - 1) ** 2, 0]
    np.testing.assert_allclose(losses, expected, atol=0.02)


def test_logit_loss_is_kl_divergence_from_target():
    built_model = build_with_kernels(LinearCritic(q_is_logit=True), [1, 0], [0, 0], [0, 0])
    states = [[[np.log(1 / 3)], [0]], [[0], [0]]]
    batch = create_transitions(states, [True, True], reward=tf.fill([2], 0.25))
    losses = built_model.compute_scores(batch, ModeKeys.TRAIN).losses["loss"]
    divergence = 0.25 * np.log(0.25 / 0.5) + 0.75 * np.log(0.75 / 0.5)
    np.testing.assert_allclose(losses, [0, divergence], atol=1e-6)


def test_apply_post_step_updates_moves_each_target_network_toward_its_predecessor():
    model = LinearCritic(lag_decay=0.75, create_optimizer_fn=create_sgd_fn(0.0))
    train_step = TrainStep(build_with_kernels(model, [8, 0], [4, 0], [0, 0]))
    train_step(create_transitions([[[0], [1]]], [False]))
    assert [float(kernel[0, 0]) for kernel in get_target_kernels(model)] == [5, 1]


def test_bellman_target_does_not_update_batch_norm():
    model = LinearCritic(has_batch_norm=True)
    built_model = BuiltModel(model)
    target_mean = model.lagged[0]["norm/moving_mean"].numpy()
    batch = create_transitions([[[1], [100]], [[3], [100]]], [False, False])
    built_model.compute_scores(batch, ModeKeys.TRAIN)
    assert model.norm.moving_mean.numpy().tolist() == [1]
    assert model.lagged[0]["norm/moving_mean"].numpy() == target_mean


def test_predict_encodes_state_once():
    model = LinearCritic()
    built_model = BuiltModel(model)
    model.encode_count = 0
    assert built_model.predict({"x": tf.ones((5, 1))})["action"].shape == (5, 1)
    assert model.encode_count == 1


def test_feature_window_includes_next_step():
    model = LinearCritic(Spec((2, 1), window=(-1, 0)))
    assert model.get_feature_specification(ModeKeys.TRAIN)["x"].window == (-1, 0, 1)


def test_next_state_shifts_history_by_one_step():
    model = LinearCritic(Spec((2, 1), window=(-1, 0)), discount=1, action_bounds=(0, 0))
    built_model = build_with_kernels(model, [1, 10, 0], [1, 10, 0], [1, 10, 0])
    means = built_model.compute_scores(
        create_transitions([[[1], [2], [3]]], [False]), ModeKeys.EVAL
    ).means
    assert (means["q_value"], means["td_error"]) == (21, 33 - 21)


def test_build_rejects_trainable_tf_variable():
    model = LinearCritic()
    model.gain = tf.Variable(1.0)
    with pytest.raises(T2RError, match="tf.Variable 'gain'. Use add_weight"):
        BuiltModel(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action_bounds": ([0, 0], [1, 1])}, "each a number or 1 of them"),
        ({"action_bounds": (0, np.inf)}, "finite"),
        ({"state_spec": Spec(())}, "vector of size 1"),
        ({"preprocessor_cls": functools.partial(Normalize, labels=True)}, "rescales 'labels/"),
    ],
)
def test_build_rejects_invalid_configuration(options, message):
    with pytest.raises(T2RError, match=message):
        BuiltModel(LinearCritic(**options))
