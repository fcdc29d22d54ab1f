import pytest
from hypothesis import given
from hypothesis import strategies as st

from t2r.errors import T2RError
from t2r.records.holdout import (
    is_episode_held_out,
    is_group_held_out,
    is_record_held_out,
    validate_holdout_fraction,
)


def test_record_threshold_is_its_crc32():
    # The CRC-32 check value of "123456789" is 0xCBF43926, which is 0.79669 of 2**32.
    assert is_record_held_out(b"123456789", 0.7967)
    assert not is_record_held_out(b"123456789", 0.7966)


def test_episodes_follow_the_golden_ratio_sequence():
    # The fractional parts of 0.618 * index are 0, .62, .24, .85, .47, .09, .71, .33, .94, .56, .18.
    assert [index for index in range(11) if is_episode_held_out(index, 0.25)] == [0, 2, 5, 10]


@given(st.integers(0, 10**9), st.floats(0, 1), st.floats(0, 1))
def test_larger_fraction_holds_out_a_superset(index, first_fraction, second_fraction):
    low, high = sorted([first_fraction, second_fraction])
    record = str(index).encode()
    assert is_record_held_out(record, low) <= is_record_held_out(record, high)
    assert is_group_held_out(index, 0, low) <= is_group_held_out(index, 0, high)
    assert is_episode_held_out(index, low) <= is_episode_held_out(index, high)


@pytest.mark.parametrize("fraction", [-0.1, 1, float("nan")])
def test_fraction_outside_the_unit_interval_is_rejected(fraction):
    with pytest.raises(T2RError, match=f"eval_fraction must be .* not {fraction}"):
        validate_holdout_fraction("eval_fraction", fraction)
