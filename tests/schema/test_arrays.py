import numpy as np
import pytest

from t2r.errors import T2RError
from t2r.schema.arrays import convert_to_array


def test_convert_to_array_rounds_floats():
    assert convert_to_array(0.1, np.float32, "x") == np.float32(0.1)


def test_convert_to_array_encodes_strings():
    assert convert_to_array(["é", b"b"], object, "x").tolist() == [b"\xc3\xa9", b"b"]


def test_convert_to_array_does_not_copy_matching_array():
    array = np.ones(2, np.float32)
    assert convert_to_array(array, np.float32, "x") is array


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        ([[1], [1, 2]], np.float32, "an array, found rows of unequal length"),
        ([1], object, "strings, found int64"),
        (["a"], np.float32, "float32, found str"),
        ([1.0], np.int64, "int64, found float64"),
        ([256], np.uint8, "uint8, found the value 256"),
        ([2], bool, "bool, found the value 2"),
        ([1e300], np.float32, r"float32, found the value 1e\+300"),
    ],
)
def test_convert_to_array_rejects_lossy_conversion(value, dtype, message):
    with pytest.raises(T2RError, match=f"x: expected {message}"):
        convert_to_array(value, dtype, "x")


@pytest.mark.parametrize("value", [0.5, 256.0, -1.0, np.nan])
def test_convert_to_array_with_integral_floats_rejects_other_floats(value):
    with pytest.raises(T2RError, match=f"expected uint8, found the value {value}"):
        convert_to_array([value], np.uint8, "x", allow_integral_floats=True)
