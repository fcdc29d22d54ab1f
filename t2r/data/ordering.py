"""The order of training examples, which depends only on the seed and can start at any position."""

import functools
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from t2r.data.partitioning import HostShard
from t2r.errors import T2RError
from t2r.records.holdout import validate_holdout_fraction
from t2r.schema.low_discrepancy import hash_to_unit_interval

StreamSeed = tuple[int, int]  # (the run's seed, the index of the dataset in its mixture)

_CHOICE_CHUNK_SIZE = 2**16
_BUFFER_SLOT_BYTES = 48  # Python's overhead per buffered record.


class ExampleSource[Example](Protocol):
    """A finite collection of examples that can be read repeatedly."""

    def read_shuffled_examples(self, rng: np.random.Generator) -> Iterable[Example]:
        """Returns every example once, in an order that `rng` determines."""

    def count_examples(self, limit: int) -> int:
        """Returns the number of examples, or `limit` if that is smaller."""


class IndexRange:
    """An ExampleSource of the indices from `start` to `stop`, for data in memory."""

    def __init__(self, start: int, stop: int) -> None:
        self._start = start
        self._size = stop - start

    def read_shuffled_examples(self, rng: np.random.Generator) -> Iterable[int]:
        """Returns a random permutation of the indices."""
        return (rng.permutation(self._size) + self._start).data

    def count_examples(self, limit: int) -> int:
        """Returns the number of indices, or `limit` if that is smaller."""
        return min(self._size, limit)


class Mixture:
    """Assigns a source to each position, so that even one batch has the weights' proportions.

    Hosts have evenly spaced phases, so a global batch keeps the proportions with one row per host.
    """

    def __init__(self, weights: Sequence[float], seed: int, shard: HostShard = (0, 1)) -> None:
        host_index, host_count = shard
        self._boundaries = np.cumsum(weights)[:-1] / np.sum(weights)
        self._phase = np.random.default_rng(seed).random() + host_index / host_count

    def assign_sources(self, start: int, stop: int) -> np.ndarray:
        """Returns the source index of each position from `start` to `stop`."""
        points = hash_to_unit_interval(np.arange(start, stop), self._phase)
        return np.searchsorted(self._boundaries, points, side="right")

    def generate_choices(self, start: int, chunk_size: int) -> Iterator[np.ndarray]:
        """Yields the source indices of all positions from `start`, in chunks."""
        for chunk_start in itertools.count(start, chunk_size):
            yield self.assign_sources(chunk_start, chunk_start + chunk_size)

    def count_draws_before(self, position: int) -> list[int]:
        """Returns, for each source, how many positions before `position` are assigned to it."""
        if not len(self._boundaries):
            return [position]
        counts = np.zeros(len(self._boundaries) + 1, int)
        for start in range(0, position, _CHOICE_CHUNK_SIZE):
            source_indices = self.assign_sources(start, min(start + _CHOICE_CHUNK_SIZE, position))
            counts += np.bincount(source_indices, minlength=len(counts))
        return counts.tolist()


def validate_mixture(dataset_count: int, weights: Sequence[float], eval_fraction: float) -> None:
    """Raises a T2RError unless each dataset has a positive weight and `eval_fraction` is valid."""
    if len(weights) != dataset_count or not all(weight > 0 for weight in weights):
        raise T2RError(
            f"weights must be {dataset_count} positive numbers, one per dataset, "
            f"got {list(weights)}."
        )
    validate_holdout_fraction("eval_fraction", eval_fraction)


def create_training_order[Example](
    sources: Sequence[ExampleSource[Example]], weights: Sequence[float], seed: int, start: int
) -> Iterator[Example]:
    """Returns an infinite weighted mixture of shuffled epochs, from position `start`."""
    factories = [functools.partial(repeat_epochs, source) for source in sources]
    return mix_streams(factories, weights, seed, start)


def mix_streams[Example](
    factories: Sequence[Callable[[StreamSeed, int], Iterator[Example]]],
    weights: Sequence[float],
    seed: int,
    start: int,
    shard: HostShard = (0, 1),
) -> Iterator[Example]:
    """Mixes infinite streams by weight. A factory takes its stream's seed and start position."""
    if len(factories) == 1:
        return factories[0]((seed, 0), start)
    mixture = Mixture(weights, seed, shard)
    starts = mixture.count_draws_before(start)
    streams = [factory((seed, index), starts[index]) for index, factory in enumerate(factories)]
    return (
        next(streams[source_index])
        for source_indices in mixture.generate_choices(start, _CHOICE_CHUNK_SIZE)
        for source_index in source_indices.tolist()
    )


def shuffle_with_buffer[Item](
    items: Iterable[Item], get_size: Callable[[Item], int], max_bytes: int, rng: np.random.Generator
) -> Iterator[Item]:
    """Shuffles a stream with a buffer of at most `max_bytes`, as measured by `get_size`."""
    buffer: list[Item] = []
    buffered_bytes = 0
    draw_uniform = random.Random(int(rng.integers(2**63))).random
    for item in items:
        buffer.append(item)
        buffered_bytes += get_size(item) + _BUFFER_SLOT_BYTES
        while buffered_bytes > max_bytes:
            index = int(draw_uniform() * len(buffer))
            selected_item = buffer[index]
            buffer[index] = buffer[-1]
            buffer.pop()
            buffered_bytes -= get_size(selected_item) + _BUFFER_SLOT_BYTES
            yield selected_item
    buffer = np.fromiter(buffer, object, len(buffer))[rng.permutation(len(buffer))].tolist()
    while buffer:  # Popping releases each item as soon as it is consumed.
        yield buffer.pop()


def repeat_epochs[Example](
    source: ExampleSource[Example], seed: StreamSeed, start: int
) -> Iterator[Example]:
    """Returns infinitely many shuffled epochs of `source`, from position `start`."""
    first_epoch, offset = divmod(start, source.count_examples(start + 1)) if start else (0, 0)
    epochs = (
        source.read_shuffled_examples(np.random.default_rng([*seed, epoch]))
        for epoch in itertools.count(first_epoch)
    )
    return itertools.islice(itertools.chain.from_iterable(epochs), offset, None)
