import numpy as np
import pytest
import tensorflow as tf

from t2r.graphs.inspection import get_op_types
from t2r.graphs.rows import select_per_row
from t2r.training.executors.op_substitutes import substitute_ops


def run_with_substitutes(function, *arguments):
    """Returns the result under XLA, after checking that an op was substituted."""
    with substitute_ops(includes_random=True):
        xla_function = tf.function(function, autograph=False, jit_compile=True)
        xla_function = xla_function.get_concrete_function(*arguments)
    original_function = tf.function(function, autograph=False).get_concrete_function(*arguments)
    assert get_op_types(xla_function) != get_op_types(original_function)
    return xla_function(*arguments)


@pytest.mark.parametrize("draw_fn", [tf.random.stateless_uniform, tf.random.stateless_normal])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((5, 7), tf.float32),
        pytest.param((), tf.float32, marks=pytest.mark.exhaustive),
        pytest.param((40, 3, 8), tf.bfloat16, marks=pytest.mark.exhaustive),
        pytest.param((6, 3), tf.float16, marks=pytest.mark.exhaustive),
    ],
)
def test_substituted_draws_equal_tensorflow_kernels(draw_fn, shape, dtype):
    def draw_floats(seed):
        return tf.cast(draw_fn(shape, seed, dtype=dtype), tf.float32)

    seed = tf.constant([1234, 56])
    tolerance = 1e-5 if dtype == tf.float32 or draw_fn is tf.random.stateless_uniform else 1e-2
    actual = run_with_substitutes(draw_floats, seed)
    np.testing.assert_allclose(actual, draw_floats(seed), tolerance, 1e-5)


@pytest.mark.parametrize("size", [(7, 5), (2, 3)])
def test_substituted_resize_gradient_equals_tensorflow_kernel(size):
    def compute_gradient(images):
        with tf.GradientTape() as tape:
            tape.watch(images)
            weights = tf.reshape(tf.range(np.prod(size), dtype=tf.float32), [*size, 1])
            weighted_images = tf.image.resize(images, size, "nearest") * weights
        return tape.gradient(weighted_images, images)

    images = tf.ones((2, 3, 4, 2))
    np.testing.assert_allclose(
        run_with_substitutes(compute_gradient, images), compute_gradient(images)
    )


def test_select_per_row_ignores_non_finite_unselected_values():
    values = tf.constant([[[np.nan], [np.inf], [3]], [[4], [-np.inf], [6]]])
    assert select_per_row(values, tf.constant([2, 0])).numpy().tolist() == [[3], [4]]
