import pytest

from t2r.specs import ExtendedTensorSpec as Spec
from t2r.testing import assert_specs_equal


def test_assert_specs_equal_lists_every_difference():
    actual = {"a": Spec([1], name="x"), "c": Spec([])}
    expected = {"a": Spec([2]), "b": Spec([])}
    with pytest.raises(AssertionError) as error:
        assert_specs_equal(actual, expected)
    assert str(error.value).splitlines()[1:] == [
        "  b: expected ExtendedTensorSpec((), tf.float32), got no spec",
        "  a: expected shape=(2,), got (1,)",
        "  a: expected name=None, got 'x'",
        "  c: expected no spec, got ExtendedTensorSpec((), tf.float32)",
    ]


def test_assert_specs_equal_accepts_nan_padding():
    actual, expected = (Spec([2], varlen_default_value=float("nan")) for _ in range(2))
    assert_specs_equal(actual, expected)
