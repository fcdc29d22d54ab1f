import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from t2r.preprocessors import float64_ops


@given(
    st.sampled_from([0, 1.57, 1.7e9 + 0.1, 2.0**30, -(2.0**30), 1.7e18]),
    st.lists(st.floats(-1e3, 1e3, width=32) | st.floats(-1e19, 1e19), min_size=1, max_size=5),
)
def test_offset_arithmetic_matches_numpy(offset, differences):
    offset, differences = np.float64([offset]), np.float32(differences)[:, None]
    values = offset + differences
    resolution = np.spacing(abs(offset[0])) + 1e-37
    actual = float64_ops.subtract_offset(tf.constant(values), offset)
    np.testing.assert_allclose(actual, values - offset, 1e-6, resolution)
    error = float64_ops.add_offset(tf.constant(differences), offset).numpy() - values
    assert (np.abs(error) <= 1e-6 * np.abs(differences) + resolution).all()


def test_offset_arithmetic_propagates_non_finite_values():
    offset = np.float64([1.7e9])
    values = np.array([[np.nan], [np.inf], [-np.inf]])
    differences = float64_ops.subtract_offset(tf.constant(values), offset)
    np.testing.assert_array_equal(float64_ops.add_offset(differences, offset), values)
