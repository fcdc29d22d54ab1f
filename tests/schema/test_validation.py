import numpy as np
import pytest

from t2r.errors import T2RError
from t2r.schema.spec import ArraySpec
from t2r.schema.validation import ArrayValidator, has_first_axis, is_list_of_sequences


def create_validator(shape, dtype="float32", **fields):
    return ArrayValidator(ArraySpec(shape, dtype, **fields), "x")


def test_convert_step_casts_to_spec_dtype():
    array = create_validator((2,)).convert_step([1, 2])
    np.testing.assert_array_equal(array, np.float32([1, 2]), strict=True)


@pytest.mark.parametrize("value", [[1], [1, 2, 3], [[1, 2]], 1])
def test_convert_step_rejects_wrong_shape(value):
    with pytest.raises(T2RError, match=r"x: expected the shape \(2,\), found \("):
        create_validator((2,)).convert_step(value)


def test_convert_step_rejects_varlen_value_above_max_length():
    with pytest.raises(T2RError, match=r"expected at most the shape \(2,\), found \(3,\)"):
        create_validator((2,), varlen_default_value=0).convert_step([1, 2, 3])


def test_convert_step_gives_empty_list_the_inner_axes():
    assert create_validator((None, 3)).convert_step([]).shape == (0, 3)


def test_convert_dtype_accepts_integral_floats_on_request():
    validator = ArrayValidator(ArraySpec((1,), "uint8"), "x", allow_integral_floats=True)
    np.testing.assert_array_equal(validator.convert_dtype([255.0]), np.uint8([255]), strict=True)


def test_truncate_and_pad_match_list_arithmetic():
    rng = np.random.default_rng(0)
    for _ in range(50):
        max_length = int(rng.integers(1, 6))
        values = rng.integers(9, size=rng.integers(9)).tolist()
        validator = create_validator(
            (max_length,), "int64", varlen_default_value=-1, varlen_clip=True
        )
        array = validator.pad_axis(validator.convert_step(values), 0)
        assert array.tolist() == (values + [-1] * max_length)[:max_length]


def test_stack_examples_pads_to_longest_example():
    validator = create_validator((5,), varlen_default_value=-1)
    batch, lengths = validator.stack_examples([[1], [], [2, 3]])
    assert batch.tolist() == [[1, -1], [-1, -1], [2, 3]]
    assert lengths.tolist() == [1, 0, 2]


def test_stack_examples_pads_strings_with_empty_bytes():
    batch, _ = create_validator((None,), "string").stack_examples([["a"], ["b", "c"]])
    assert batch.tolist() == [[b"a", b""], [b"b", b"c"]]


def test_stack_examples_rejects_different_step_shapes():
    with pytest.raises(T2RError, match=r"steps of one shape, found \[\(1,\), \(2,\)\]"):
        create_validator((2,), is_sequence=True).stack_examples([[[1]], [[1, 2]]])


@pytest.mark.parametrize("value", ["ab", b"ab", 1.0, np.array(1), None])
def test_has_first_axis_is_false_for_scalars(value):
    assert not has_first_axis(value)


@pytest.mark.parametrize(
    ("value", "expected"), [([[1], np.ones(2)], True), ([1, 2], False), (np.ones((2, 2)), False)]
)
def test_is_list_of_sequences_requires_nested_list(value, expected):
    assert is_list_of_sequences(value) == expected
