"""Partitions the units of a dataset, which are files or episodes, among hosts or processes.

For training on several hosts, a cycle has one epoch per host. It splits a seeded permutation of the
units into one partition per host, and the partitions rotate by one host in each epoch. So each
epoch assigns each unit to one host, and each host reads each unit once per cycle. All cycles
therefore have the same example count on all hosts, however uneven the units are: examples have
equal weights, hosts stay aligned, and resuming skips the finished cycles with a division.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence, Sized

import numpy as np

from t2r.io import filesystem
from t2r.records.iteration import partition_by_size

HostShard = tuple[int, int]  # (host_index, host_count)


def can_partition(units: Sized, shard: HostShard) -> bool:
    """Returns whether there are several hosts, and at least one unit for each."""
    return 1 < shard[1] <= len(units)


def select_partition[Unit](
    units: Sequence[Unit], shard: HostShard, seed: Sequence[int], epoch: int
) -> list[Unit]:
    """Returns the units that the host reads in `epoch`."""
    host_index, host_count = shard
    permutation = np.random.default_rng([*seed, epoch // host_count]).permutation(len(units))
    return [units[index] for index in permutation[(host_index + epoch) % host_count :: host_count]]


def schedule_epochs[Unit](
    units: Sequence[Unit],
    count_examples: Callable[[Unit], int],
    shard: HostShard,
    seed: Sequence[int],
    start: int,
) -> tuple[Iterator[tuple[list[Unit], np.random.Generator]], int]:
    """Returns a host's epochs, beginning with the one that contains position `start`.

    Args:
        units: The same on all hosts. At least one must contain an example.
        count_examples: Is called at most once for each unit, and never if `start` is 0.
        shard: (host_index, host_count).
        seed: The same on all hosts.
        start: The number of examples that this host has already consumed.

    Returns:
        An endless iterator of each epoch's units and the generator that shuffles their examples,
        and the number of examples to skip in the first of these epochs.
    """
    host_index, host_count = shard
    get_size = functools.cache(lambda index: count_examples(units[index]))
    first_epoch = 0
    offset = start
    while offset:
        size = sum(map(get_size, select_partition(range(len(units)), shard, seed, first_epoch)))
        if offset < size:
            break
        first_epoch += 1
        offset -= size
        if first_epoch == host_count:  # The first cycle has counted the whole dataset.
            cycle_count, offset = divmod(start, start - offset)
            first_epoch = cycle_count * host_count
    epochs = (
        (
            select_partition(units, shard, seed, epoch),
            # A trailing 0 would not change the seed, and so repeat that of a permutation.
            np.random.default_rng([*seed, epoch, host_index + 1]),
        )
        for epoch in itertools.count(first_epoch)
    )
    return epochs, offset


def partition_files(paths: Sequence[str], min_bytes: int) -> list[list[str]]:
    """Returns consecutive groups of `paths` that each have at least `min_bytes`, or one group."""
    sizes = [filesystem.get_file_size(path) for path in paths]
    return [list(paths[group]) for group in partition_by_size(sizes, min_bytes)]
