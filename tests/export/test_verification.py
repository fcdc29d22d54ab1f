import numpy as np
import pytest

from t2r import T2RError
from t2r.export.verification import compare_outputs

EXPECTED_OUTPUTS = {"y": np.float32([1000, 0])}


def test_compare_outputs_scales_tolerance_by_largest_value():
    compare_outputs("model", {"y": np.float32([1000, 0.9])}, EXPECTED_OUTPUTS, shapes_only=False)


def test_compare_outputs_rejects_float_outside_tolerance():
    with pytest.raises(T2RError, match="The model differs .* 'y'"):
        compare_outputs("model", {"y": np.float32([1000, 1.1])}, EXPECTED_OUTPUTS, False)


def test_compare_outputs_requires_equal_integers():
    with pytest.raises(T2RError, match=r"expected \[10000\], got \[10001\]"):
        compare_outputs("model", {"y": np.int32([10001])}, {"y": np.int32([10000])}, False)


def test_compare_outputs_ignores_values_if_shapes_only():
    compare_outputs("model", {"y": np.float32([5, 5])}, EXPECTED_OUTPUTS, shapes_only=True)


def test_compare_outputs_rejects_different_shape():
    with pytest.raises(T2RError, match=r"expected the shape \(2,\), got \(1,\)"):
        compare_outputs("model", {"y": np.float32([1000])}, EXPECTED_OUTPUTS, shapes_only=True)
