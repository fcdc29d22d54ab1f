import keras
import numpy as np
import pytest
import tensorflow as tf

from t2r.errors import T2RError
from t2r.layers.temporal_encoders import (
    CausalAttentionEncoder,
    RecurrentEncoder,
    _compute_causal_attention,
)

RNG = np.random.default_rng(0)
FRAMES = np.float32(RNG.normal(size=(2, 9, 3)))


@pytest.fixture(
    params=[
        lambda: RecurrentEncoder(8, 2, dropout=0.1),
        lambda: RecurrentEncoder(8, cell="lstm"),
        lambda: CausalAttentionEncoder(8, 2, 2, kernel_size=2, dropout=0.1),
    ],
    ids=["gru", "lstm", "attention"],
)
def encoder(request):
    encoder = request.param()
    encoder.build(FRAMES.shape)
    for weight in encoder.weights:
        weight.assign(RNG.normal(0, 0.4, weight.shape))
    return encoder


def test_output_depends_on_exactly_current_and_past_steps(encoder):
    encode_frames = tf.function(encoder, autograph=False)
    frames = np.repeat(FRAMES[:1], 9, 0)
    perturbations = 100 * np.eye(9, dtype=np.float32)[..., None]  # Example t changes at step t.
    is_changed = np.any(encode_frames(frames + perturbations) != encode_frames(frames), -1)
    np.testing.assert_array_equal(is_changed, np.triu(np.ones((9, 9), bool)))


def test_gradient_is_zero_for_future_steps(encoder):
    @tf.function(autograph=False)
    def compute_gradient(frames):
        outputs = encoder(frames, training=True)
        return tf.gradients(tf.square(outputs[:, 4]), frames)[0]

    has_gradient = compute_gradient(FRAMES).numpy().any((0, 2))
    assert has_gradient.tolist() == [True] * 5 + [False] * 4


def test_saved_encoder_accepts_shorter_sequences(encoder, tmp_path):
    keras.Sequential([keras.Input((None, 3)), encoder]).save(tmp_path / "encoder.keras")
    model = keras.saving.load_model(tmp_path / "encoder.keras")
    np.testing.assert_allclose(model(FRAMES[:, :2]), encoder(FRAMES)[:, :2], atol=1e-5)


def compute_reference_attention(projections, head_count):
    length = projections.shape[1]
    queries, keys, values = tf.unstack(tf.reshape(projections, [length, 3, head_count, 4]), axis=1)
    distances = np.float32(np.subtract.outer(range(length), range(length)))[..., None]
    scores = tf.einsum("thd,shd->tsh", queries, keys) / 2 - distances * np.float32([2**-4, 2**-8])
    weights = tf.where(distances >= 0, tf.exp(tf.minimum(scores, 50)), 0)
    weights /= tf.reduce_sum(weights, 1, keepdims=True)
    return tf.reshape(tf.einsum("tsh,shd->thd", weights, values), [1, length, 8])


@pytest.mark.parametrize("length", [7, 150])
def test_attention_and_its_gradient_match_reference(length):
    projections = tf.constant(RNG.normal(size=(1, length, 24)), tf.float32)
    results = []
    for compute_attention in (_compute_causal_attention, compute_reference_attention):
        with tf.GradientTape() as tape:
            tape.watch(projections)
            outputs = tf.sin(compute_attention(projections, 2))
        results.append((outputs, tape.gradient(outputs, projections)))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_attention_encoder_rejects_indivisible_width():
    with pytest.raises(T2RError, match="width=10 must be divisible by heads=4"):
        CausalAttentionEncoder(10)


def test_recurrent_encoder_rejects_unknown_cell():
    with pytest.raises(T2RError, match="'gru' or 'lstm'"):
        RecurrentEncoder(cell="rnn")


def test_encoder_rejects_input_without_time_axis():
    with pytest.raises(T2RError, match=r"requires \(batch, time, features\)"):
        RecurrentEncoder()(FRAMES[0])
