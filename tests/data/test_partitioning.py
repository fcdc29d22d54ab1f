import collections
import itertools

from hypothesis import given
from hypothesis import strategies as st

from t2r.data.partitioning import schedule_epochs

UNIT_SIZES = st.lists(st.sampled_from([0, 0, 1, 2, 30]), min_size=5, max_size=12).filter(any)
SHARDS = st.integers(2, 5).flatmap(
    lambda count: st.tuples(st.integers(0, count - 1), st.just(count))
)
SEEDS = st.integers(0, 100)


def read_examples(sizes, shard, seed, start, count):
    """Returns (unit, example index) pairs, and how often each unit's size was requested."""
    size_requests = collections.Counter()

    def count_examples(unit):
        size_requests[unit] += 1
        return sizes[unit]

    epochs, offset = schedule_epochs(range(len(sizes)), count_examples, shard, [seed], start)
    examples = (
        (unit, index)
        for units, rng in epochs
        for unit in units
        for index in rng.permutation(sizes[unit]).tolist()
    )
    return list(itertools.islice(examples, offset, offset + count)), size_requests


@given(st.integers(5, 12), st.integers(2, 5), SEEDS)
def test_schedule_assigns_each_unit_to_one_host_per_epoch(unit_count, host_count, seed):
    units = range(unit_count)
    schedules = [
        schedule_epochs(units, None, (host_index, host_count), [seed], 0)[0]
        for host_index in range(host_count)
    ]
    for epoch in itertools.islice(zip(*schedules, strict=True), 2 * host_count + 1):
        assert sorted(unit for partition, _ in epoch for unit in partition) == list(units)


@given(UNIT_SIZES, SHARDS, SEEDS)
def test_schedule_weights_examples_equally(sizes, shard, seed):
    examples, _ = read_examples(sizes, shard, seed, 0, 2 * sum(sizes))
    expected = {(unit, index): 2 for unit, size in enumerate(sizes) for index in range(size)}
    assert collections.Counter(examples) == expected


@given(UNIT_SIZES, SHARDS, SEEDS, st.integers(0, 400))
def test_schedule_resumes_exactly(sizes, shard, seed, start):
    all_examples, _ = read_examples(sizes, shard, seed, 0, start + 2 * sum(sizes))
    assert read_examples(sizes, shard, seed, start, 2 * sum(sizes))[0] == all_examples[start:]


def test_schedule_changes_partition_in_each_epoch_and_cycle():
    epochs, _ = schedule_epochs(range(30), None, (1, 3), [0], 0)
    assert len({frozenset(units) for units, _ in itertools.islice(epochs, 9)}) == 9


def test_schedule_counts_each_unit_at_most_once():
    _, size_requests = read_examples([7, 1, 0, 40, 2, 5], (1, 3), 0, 10**15, 1)
    assert size_requests == dict.fromkeys(range(6), 1)


def test_schedule_counts_only_first_partition_for_early_start():
    _, size_requests = read_examples([5] * 6, (1, 3), 0, 3, 1)
    assert len(size_requests) == 2
