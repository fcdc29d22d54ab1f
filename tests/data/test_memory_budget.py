import pytest
from hypothesis import given
from hypothesis import strategies as st

from t2r.data.memory_budget import MemoryBudget


@pytest.mark.parametrize(
    ("decoded_bytes", "file_bytes", "expected"),
    [(100, 400, True), (101, 0, False), (0, 401, False)],
)
def test_is_within_limit_checks_decoded_and_file_size(decoded_bytes, file_bytes, expected):
    assert MemoryBudget(100).is_within_limit(decoded_bytes, file_bytes) == expected


def test_try_reserve_accepts_smaller_request_after_failure():
    budget = MemoryBudget(100)
    assert [budget.try_reserve(size) for size in (60, 50, 40, 1)] == [True, False, True, False]
    assert budget.reserved_bytes == 100


@given(st.lists(st.integers(0, 50)), st.integers(0, 200))
def test_budget_is_exceeded_only_if_total_is_above_limit(sizes, limit):
    budget = MemoryBudget(limit)
    for size in sizes:
        budget.try_reserve(size)
    assert budget.reserved_bytes <= limit
    assert budget.is_exceeded == (sum(sizes) > limit)


def test_compute_capacity_rounds_down():
    assert MemoryBudget(100).compute_capacity(7.5) == 13


def test_create_fraction_divides_limit():
    assert MemoryBudget(100).create_fraction(3).limit_bytes == 33


@pytest.mark.parametrize(("file_bytes", "expected"), [(20, 10), (100, 25)])
def test_compute_cost_counts_a_quarter_of_file_size(file_bytes, expected):
    assert MemoryBudget.compute_cost(10, file_bytes) == expected
