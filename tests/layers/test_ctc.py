import numpy as np
import pytest
import tensorflow as tf

from t2r.layers.ctc import compute_feasible_lengths, ctc_loss
from t2r.layers.custom_gradients import disable_custom_gradients
from tests.layers.ctc_reference import (
    LOGITS,
    STEP_COUNTS,
    UNPADDED_LOGITS,
    compute_label_probabilities,
)


def compute_loss_and_gradient(loss_fn, logits):
    logits = tf.convert_to_tensor(logits)
    with tf.GradientTape() as tape:
        tape.watch(logits)
        loss = loss_fn(logits)
    return loss, tape.gradient(loss, logits)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_ctc_loss_matches_sum_over_paths(jit_compile):
    labels = np.random.default_rng(1).integers(0, 2, (30, 3))
    lengths = np.arange(30) % 4
    expected = [
        compute_label_probabilities(logits)[tuple(label[:length])]
        for logits, label, length in zip(UNPADDED_LOGITS, labels, lengths, strict=True)
    ]
    assert 0 in expected
    compute_loss = tf.function(ctc_loss, autograph=False, jit_compile=jit_compile)
    actual = np.exp(-compute_loss(LOGITS, STEP_COUNTS, labels, lengths))
    np.testing.assert_allclose(actual, expected, 1e-4)


def test_ctc_loss_matches_sparse_kernel_on_long_padded_sequences():
    rng = np.random.default_rng(0)
    logits = np.float32(rng.normal(0, 3, (2, 300, 20)))
    labels = np.int32(rng.integers(0, 19, (2, 30)))
    steps, lengths = np.int32([300, 170]), [30, 11]
    sparse_labels = tf.RaggedTensor.from_tensor(labels, lengths).to_sparse()
    expected_loss, expected_gradient = compute_loss_and_gradient(
        lambda x: tf.nn.ctc_loss(sparse_labels, x, None, steps, False, blank_index=-1), logits
    )
    logits[1, 170:] = np.nan
    labels[1, 11:] = 99
    loss, gradient = tf.function(compute_loss_and_gradient, autograph=False)(
        lambda x: ctc_loss(x, steps, labels, lengths), logits
    )
    assert expected_loss[0] > 1000
    np.testing.assert_allclose(loss, expected_loss, 1e-5)
    np.testing.assert_allclose(gradient, expected_gradient, atol=3e-3)
    assert not gradient[1, 170:].numpy().any()


def test_ctc_loss_second_derivative_matches_finite_differences():
    def compute_gradient(logits):
        labels = [[0, 1], [1, 0]]
        return compute_loss_and_gradient(lambda x: ctc_loss(x, [4, 3], labels, [2, 1]), logits)[1]

    @tf.function
    def compute_hessian_product(logits):
        return compute_loss_and_gradient(lambda x: compute_gradient(x) * direction, logits)[1]

    logits, direction = np.float32(np.random.default_rng(0).normal(size=(2, 2, 4, 3)))
    delta = direction / 100
    expected = (compute_gradient(logits + delta) - compute_gradient(logits - delta)) * 50
    with disable_custom_gradients():
        np.testing.assert_allclose(compute_hessian_product(logits), expected, atol=1e-3)


def test_ctc_loss_is_nan_for_out_of_range_class():
    loss = ctc_loss(LOGITS[:3], [5, 5, 5], [[2], [-1], [1]], [1, 1, 1])
    assert np.isnan(loss).tolist() == [True, True, False]


def test_feasible_lengths_reserve_blank_between_repeats():
    lengths = compute_feasible_lengths([2, 3, 4, 9], tf.constant([[0, 0, 1]] * 4), [3, 3, 3, 2])
    assert lengths.numpy().tolist() == [1, 2, 3, 2]
