"""Groups records and files by size, and interleaves the records of several files."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

_MAX_OPEN_FILES = 16
_CHUNK_BYTES = 2**20
_CHUNK_ROW_COUNT = 2048


def chunk_rows[Row](
    rows: Iterable[Row], get_size: Callable[[Row], int], multiple: int = 1
) -> Iterator[list[Row]]:
    """Groups `rows` into lists of about 1 MiB or 2,048 rows, whichever is smaller.

    Args:
        rows: The rows, which keep their order.
        get_size: Returns the size of a row in bytes.
        multiple: The length of each list but the last is a multiple of this.
    """
    iterator = iter(rows)
    chunk: list[Row] = []
    byte_count = 0
    while new_rows := list(itertools.islice(iterator, multiple)):
        chunk += new_rows
        byte_count += sum(map(get_size, new_rows))
        if byte_count >= _CHUNK_BYTES or len(chunk) >= _CHUNK_ROW_COUNT:
            yield chunk
            chunk = []
            byte_count = 0
    if chunk:
        yield chunk


def partition_by_size(sizes: Sequence[int], min_total: int) -> list[slice]:
    """Returns consecutive slices of `sizes` that each sum to at least `min_total`, or one slice."""
    starts = [0]
    total = 0
    for stop, size in enumerate(sizes, 1):
        total += size
        if total >= min_total:
            starts.append(stop)
            total = 0
    starts = starts[:-1] or [0]  # A remainder is merged into the last slice.
    return list(map(slice, starts, [*starts[1:], None], strict=True))


def interleave_shards[Shard, Row](
    read_shard: Callable[[Shard], Iterator[Row]], shards: Sequence[Shard], rng: np.random.Generator
) -> Iterator[Row]:
    """Reads `shards` in a random order, round-robin within groups of up to 16."""
    group_count = math.ceil(len(shards) / _MAX_OPEN_FILES)
    groups = np.array_split(rng.permutation(len(shards)), group_count)
    return itertools.chain.from_iterable(
        _read_round_robin([read_shard(shards[index]) for index in group]) for group in groups
    )


def _read_round_robin[Row](streams: Sequence[Iterator[Row]]) -> Iterator[Row]:
    if len(streams) == 1:
        return streams[0]
    rows = itertools.chain.from_iterable(itertools.zip_longest(*streams))
    return (row for row in rows if row is not None)
