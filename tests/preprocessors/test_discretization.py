import numpy as np
import pytest
import tensorflow as tf

from t2r.preprocessors import Discretize
from tests.preprocessors.sample_data import VALUES, fit_preprocessor, preprocess_values

BIN_WIDTHS = np.ptp(VALUES, axis=0) / 10


@pytest.fixture(scope="module")
def uniform_step():
    return fit_preprocessor(Discretize, tf.int32, keys=["x"], bins=10)


@pytest.fixture(scope="module")
def quantile_step():
    return fit_preprocessor(Discretize, tf.uint8, keys=["x"], bins=10, method="quantile")


def test_uniform_bins_have_equal_width(uniform_step):
    expected = np.minimum((VALUES[:, 0] - VALUES[:, 0].min()) // BIN_WIDTHS[0], 9)
    np.testing.assert_array_equal(preprocess_values(uniform_step)[:, 0], expected)


def test_inverse_returns_bin_centers(uniform_step):
    centers = uniform_step.inverse("features/x", preprocess_values(uniform_step))
    assert (np.abs(centers - VALUES) <= BIN_WIDTHS / 2 + 1e-4).all()


def test_out_of_range_values_fall_into_outermost_bins(uniform_step):
    indices = preprocess_values(uniform_step, np.float32([[-9] * 4, [9999] * 4]))
    assert indices.tolist() == [[0] * 4, [9] * 4]


def test_quantile_bins_have_equal_frequency(quantile_step):
    np.testing.assert_allclose(np.bincount(preprocess_values(quantile_step)[:, 0]), 500, atol=30)


def test_quantile_bin_centers_map_to_their_bins(quantile_step):
    indices = preprocess_values(quantile_step)
    centers = quantile_step.inverse("features/x", indices)
    np.testing.assert_array_equal(preprocess_values(quantile_step, centers), indices)
