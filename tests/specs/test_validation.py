import numpy as np
import pytest
import tensorflow as tf

from t2r import specs
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.specs.validation import conform_batch


def test_validate_and_pack_lists_every_invalid_key():
    expected = {"image": Spec([4, 3], tf.uint8), "arm": {"q": Spec([7])}, "force": Spec([6])}
    actual = {"image": np.zeros((2, 4, 3)), "arm/q": tf.zeros((2, 6)), "forces": tf.zeros((2, 6))}
    with pytest.raises(ValueError, match="do not match") as error:
        specs.validate_and_pack(expected, actual, ignore_batch=True)
    assert str(error.value).splitlines()[1:] == [
        "  image: expected uint8 (batch, 4, 3), found float64 (2, 4, 3)",
        "  arm/q: expected float32 (batch, 7), found float32 (2, 6)",
        "  force: expected float32 (batch, 6), but the key is missing (is it 'forces'?)",
    ]


def test_conform_batch_rejects_different_batch_sizes():
    spec = {"x": Spec([])}
    with pytest.raises(ValueError, match="5 for features/x; 7 for labels/x"):
        conform_batch(spec, spec, {"x": tf.zeros(5)}, {"x": tf.zeros(7)}, "Batch")


def test_conform_batch_validates_dynamic_size_at_run_time():
    @tf.function(input_signature=[tf.TensorSpec([None, None])])
    def conform_feature(x):
        return conform_batch({"x": Spec([3])}, None, {"x": x}, None, "Batch")[0].x

    assert conform_feature(tf.zeros((2, 3))).shape == (2, 3)
    with pytest.raises(tf.errors.InvalidArgumentError):
        conform_feature(tf.zeros((2, 4)))
