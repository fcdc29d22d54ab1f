import numpy as np
import tensorflow as tf

from t2r.specs import data_mask, mean_over_data

WINDOW_BATCH = {
    "x": tf.zeros((1, 4)),
    "x_length": tf.constant([3]),
    "x_overlap": tf.constant([1]),
    "x_in_episode": tf.constant([[True, False, True, True]]),
}


def test_data_mask_is_none_without_auxiliary_tensors():
    assert data_mask({"x": tf.zeros((1, 2))}, "x") is None


def test_data_mask_excludes_padding_and_repeated_steps():
    assert data_mask(WINDOW_BATCH, "x").numpy().tolist() == [[False, False, True, False]]


def test_data_mask_includes_repeated_steps_on_request():
    assert data_mask(WINDOW_BATCH, "x", include_repeated_steps=True).numpy().tolist() == [
        [True, True, True, False]
    ]


def test_data_mask_combines_step_lengths_and_presence_flags():
    batch = {
        "x": tf.zeros((1, 2, 2)),
        "x_step_length": tf.constant([[1, 2]]),
        "x_present": tf.constant([[True, False]]),
    }
    assert data_mask(batch, "x").numpy().tolist() == [[[True, False], [False, False]]]


def test_mean_over_data_ignores_masked_values():
    values = tf.constant([[1.0, 3.0, np.nan], [5.0, 5.0, 5.0]])
    mask = tf.constant([[True, True, False], [False, False, False]])
    assert mean_over_data(values, mask).numpy().tolist() == [2, 0]
