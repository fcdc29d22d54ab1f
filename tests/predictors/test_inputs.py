import numpy as np
import pytest
import tensorflow as tf

from t2r.errors import T2RError
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.predictors import create_predictor


def convert_features(specs, features):
    """Returns the batch that the model receives, as lists."""
    batch = create_predictor(dict, specs, {}).predict(features)
    return {key: array.tolist() for key, array in batch.items()}


def create_argmax_predictor(dtype=tf.float32):
    """Like a discrete head, the model returns a finite output for any input."""
    specs = {"x": Spec([3], dtype)}, {"y": Spec([], tf.int64)}
    return create_predictor(lambda batch: {"y": batch["x"].argmax(1)}, *specs)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    "convert_value", [list, np.float32, np.float64, lambda x: np.float32([x, x])]
)
@pytest.mark.parametrize("dtype", [tf.float16, tf.float32, tf.float64])
def test_predict_rejects_non_finite_input(value, convert_value, dtype):
    with pytest.raises(T2RError, match=f"feature 'x': expected finite numbers, found {value}"):
        create_argmax_predictor(dtype).predict({"x": convert_value([0, value, 1])})


def test_predict_accepts_extreme_finite_input():
    max_value = np.finfo(np.float32).max
    assert (
        create_argmax_predictor().predict({"x": np.float32([-max_value, max_value, 0])})["y"] == 1
    )


@pytest.mark.filterwarnings("ignore:overflow")
def test_predict_rejects_input_that_overflows_float32():
    with pytest.raises(T2RError, match="expected float32, found the value 1e"):
        create_argmax_predictor().predict({"x": np.float64([0, 1e300, 1])})


def test_predict_accepts_declared_nan_padding():
    batch = convert_features({"x": Spec([3], varlen_default_value=np.nan)}, {"x": [1, 2]})
    np.testing.assert_equal(batch["x"], [1, 2, np.nan])


def test_predict_rejects_nan_outside_declared_nan_padding():
    with pytest.raises(T2RError, match="feature 'x': expected finite"):
        convert_features({"x": Spec([3], varlen_default_value=np.nan)}, {"x": [1, np.nan]})


def test_predict_pads_sequences_of_different_lengths():
    specs = {
        "ids": Spec([4], tf.int64, varlen_default_value=-1),
        "touch": Spec([1], is_sequence=True, is_optional=True),
    }
    features = {"ids": [[3, 0, 4], [], [0]], "touch": [[[1]], np.ones((2, 1)), []]}
    assert convert_features(specs, features) == {
        "ids": [[3, 0, 4, -1], [-1] * 4, [0, -1, -1, -1]],
        "touch": [[[1], [0]], [[1], [1]], [[0], [0]]],
        "ids_length": [3, 0, 1],
        "touch_length": [1, 2, 0],
        "touch_present": [[True, False], [True, True], [False, False]],
    }


@pytest.mark.parametrize("value", [[[[1]], np.ones((2, 3)), []], [[1], [1, 2]]])
def test_predict_rejects_steps_of_different_shapes(value):
    with pytest.raises(T2RError, match="touch: expected .*steps of"):
        convert_features({"touch": Spec([1], is_sequence=True)}, {"touch": value})


def test_predict_reports_truncated_length_with_varlen_clip():
    specs = {"ids": Spec([2], tf.int64, varlen_default_value=0, varlen_clip=True)}
    assert convert_features(specs, {"ids": [5, 6, 7]}) == {"ids": [5, 6], "ids_length": 2}


def test_predict_pads_images_with_zeros_like_the_parser():
    specs = {"x": Spec([2, 1, 1, 1], tf.uint8, data_format="png", varlen_default_value=9)}
    assert convert_features(specs, {"x": [[[[5]]]]})["x"] == [[[[5]]], [[[0]]]]


def test_predict_fills_omitted_optional_feature():
    specs = {"x": Spec([]), "force": Spec([2], is_optional=True)}
    assert convert_features(specs, {"x": 1}) == {"x": 1, "force": [0, 0], "force_present": False}


def test_predict_rejects_different_batch_sizes():
    with pytest.raises(T2RError, match="x has no batch axis; y has a batch of 2"):
        convert_features({"x": Spec([]), "y": Spec([])}, {"x": np.zeros(()), "y": np.zeros(2)})
