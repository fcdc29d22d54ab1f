import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from t2r.records.iteration import chunk_rows, interleave_shards, partition_by_size


@pytest.mark.parametrize(
    ("row_bytes", "multiple", "expected"),
    [
        (1, 1, [2048, 52]),
        (1, 1000, [2100]),
        (2**10, 1, [1024, 1024, 52]),
        (2**10, 600, [1200, 900]),
    ],
)
def test_chunk_rows_limits_bytes_and_row_count(row_bytes, multiple, expected):
    assert list(map(len, chunk_rows(range(2100), lambda _: row_bytes, multiple))) == expected


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [([5, 5, 10, 1], [[5, 5], [10, 1]]), ([1, 2], [[1, 2]]), ([10, 10], [[10], [10]]), ([], [[]])],
)
def test_partition_by_size_merges_remainder_into_last_slice(sizes, expected):
    assert [sizes[group] for group in partition_by_size(sizes, 10)] == expected


@given(st.lists(st.integers(0, 5), min_size=1, max_size=40), st.integers(0, 9))
def test_interleave_shards_yields_each_row_once(sizes, seed):
    shards = [[(shard, index) for index in range(size)] for shard, size in enumerate(sizes)]
    rows = interleave_shards(iter, shards, np.random.default_rng(seed))
    assert sorted(rows) == [row for shard in shards for row in shard]
