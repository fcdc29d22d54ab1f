import numpy as np
import pytest
import tensorflow as tf

from t2r.layers import seeded

SEED_COUNT = 4000


@pytest.fixture(scope="module")
def normal_samples():
    """Eight samples from each of two streams, for each seed."""
    seeds = tf.range(SEED_COUNT, dtype=tf.int64)
    return np.concatenate([seeded.sample_normal(seeds, [8], stream) for stream in (0, 1)], 1)


def test_sample_normal_has_standard_moments(normal_samples):
    np.testing.assert_allclose(normal_samples.mean(0), 0, atol=0.06)
    assert np.mean(normal_samples**4) == pytest.approx(3, abs=0.15)


def test_sample_normal_is_uncorrelated_across_streams_and_seeds(normal_samples):
    covariance = np.cov(np.hstack([normal_samples[1:], normal_samples[:-1]]).T)
    np.testing.assert_allclose(covariance, np.eye(32), atol=0.08)


def test_sample_normal_is_independent_of_batch(normal_samples):
    actual = seeded.sample_normal(tf.constant([7], tf.int64), [8])
    np.testing.assert_equal(actual.numpy()[0], normal_samples[7, :8])


def test_sample_categorical_matches_probabilities():
    probabilities = [0.1, 0.2, 0.7]
    logits = tf.math.log(tf.tile([probabilities], [SEED_COUNT, 1]))
    indices = seeded.sample_categorical(tf.range(SEED_COUNT, dtype=tf.int64), logits)
    np.testing.assert_allclose(np.bincount(indices) / SEED_COUNT, probabilities, atol=0.025)
