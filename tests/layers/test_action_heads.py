import functools
import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from t2r.layers import (
    ActionHead,
    DiscreteHead,
    FlowMatchingHead,
    GaussianMixtureHead,
    RegressionHead,
    ResidualMLP,
)

HEAD_FACTORIES = {
    "regression": RegressionHead,
    "mixture": functools.partial(GaussianMixtureHead, components=3),
    "discrete": functools.partial(DiscreteHead, bins=20),
    "flow": functools.partial(FlowMatchingHead, network_cls=lambda: ResidualMLP(32, 1), steps=20),
}
RNG = np.random.default_rng(0)
EMBEDDING = np.float32(RNG.random((4, 5)))
ACTIONS = np.float32(RNG.random((4, 3, 2)))
MASK = np.broadcast_to(np.array([True, True, False])[:, None], ACTIONS.shape)


@pytest.fixture(scope="module", params=HEAD_FACTORIES)
def head(request):
    return HEAD_FACTORIES[request.param](ACTIONS.shape[1:])


def test_loss_ignores_masked_steps(head):
    loss = head.loss(EMBEDDING, ACTIONS, MASK)
    np.testing.assert_array_equal(head.loss(EMBEDDING, np.where(MASK, ACTIONS, np.nan), MASK), loss)
    assert not np.allclose(head.loss(EMBEDDING, ACTIONS), loss)


def test_loss_propagates_nan_actions(head):
    assert np.isnan(head.loss(EMBEDDING, ACTIONS * np.nan, MASK)).all()


def test_actions_propagate_nan_embedding(head):
    embedding = tf.constant([[np.nan, 1, 1, 1, 1], [0, 1, 1, 1, 1]])
    for actions in (head.mode(embedding), head.sample(embedding, tf.range(2))):
        assert np.isnan(actions[0]).all()
        assert not np.isnan(actions[1]).any()


@pytest.fixture
def mixture_head():
    """A head that predicts 0.25 * N(0, 1) + 0.75 * N(1, 2**2) in 3 dimensions, for any input."""
    head = GaussianMixtureHead((3,), components=2)
    head.mode(tf.ones((1, 1)))
    raw_scales = np.log(np.expm1(np.repeat([1, 2], 3) - 1e-3))
    biases = {"logits": np.log([0.25, 0.75]), "means": np.repeat([0, 1], 3), "scales": raw_scales}
    for name, bias in biases.items():
        getattr(head, name).set_weights([np.zeros((1, len(bias))), bias])
    return head


def test_mixture_loss_is_negative_log_likelihood_of_unmasked_values(mixture_head):
    density = 0.25 / (2 * np.pi) * np.exp(-0.5) + 0.75 / (8 * np.pi) * np.exp(-1 / 8)
    mask = tf.constant([[True, True, False]])
    loss = mixture_head.loss(tf.ones((1, 1)), tf.constant([[0.0, 1, 9]]), mask)
    assert loss.numpy() == pytest.approx([-np.log(density) / 2], 1e-5)


def test_mixture_mode_is_mean_of_largest_component(mixture_head):
    assert mixture_head.mode(tf.ones((1, 1))).numpy().tolist() == [[1, 1, 1]]


def sample_after_bimodal_training(head_name):
    """Trains a head on actions near -0.75 and 0.75, and returns 128 samples."""
    keras.utils.set_random_seed(0)
    head = HEAD_FACTORIES[head_name]((1,))
    optimizer = keras.optimizers.Adam(0.01)
    actions = np.float32(np.repeat([-0.75, 0.75], 64) + np.tile(np.linspace(-0.04, 0.04, 64), 2))
    embedding = tf.ones((128, 2))

    @tf.function(autograph=False)
    def run_train_step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(head.loss(embedding, actions[:, None], training=True))
        weights = head.trainable_variables
        optimizer.apply(tape.gradient(loss, weights), weights)

    head.mode(embedding)
    for _ in range(700):
        run_train_step()
    return head.sample(embedding, tf.range(128)).numpy()


def test_regression_head_averages_modes():
    np.testing.assert_allclose(sample_after_bimodal_training("regression"), 0, atol=0.01)


@pytest.mark.parametrize("head_name", ["mixture", "discrete", "flow"])
def test_random_head_samples_both_modes(head_name):
    samples = sample_after_bimodal_training(head_name)
    assert np.mean(np.abs(np.abs(samples) - 0.75) < 0.2) > 0.85
    assert 0.25 < np.mean(samples > 0) < 0.75


class AbsoluteErrorHead(ActionHead):
    is_random = False

    def __init__(self, action_shape, **kwargs):
        super().__init__(action_shape, **kwargs)
        self.dense = keras.layers.Dense(self.flat_size, kernel_initializer="zeros", dtype="float32")

    def _compute_loss_sum(self, embedding, actions, mask, training):
        return tf.reduce_sum(tf.where(mask, tf.abs(self.dense(embedding) - actions), 0), 1)

    def _compute_actions(self, embedding, seeds):
        return self.dense(embedding)


def test_custom_head_loss_is_averaged_over_unmasked_values():
    loss = AbsoluteErrorHead(ACTIONS.shape[1:]).loss(EMBEDDING, ACTIONS, MASK)
    np.testing.assert_allclose(loss, ACTIONS[:, :2].mean((1, 2)), 1e-6)


def test_custom_head_actions_have_action_shape():
    assert AbsoluteErrorHead(ACTIONS.shape[1:]).mode(EMBEDDING).shape == ACTIONS.shape


def test_flow_head_config_contains_default_network():
    config = json.loads(json.dumps(FlowMatchingHead((2,)).get_config()))
    network = FlowMatchingHead.from_config(config).network
    assert (network.width, len(network.blocks)) == (256, 3)
