"""Divides the windows of episodes into segments, which are the unit of loading and shuffling."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from t2r.episodes.reader import Episode


@dataclasses.dataclass(frozen=True)
class Segment:
    """Consecutive windows of one episode. `steps` contains the current step of each window."""

    episode: Episode
    steps: range

    def get_part(self, index: int, part_count: int) -> Segment:
        """Returns one of `part_count` consecutive parts of nearly equal length."""
        length = len(self.steps)
        start, stop = length * index // part_count, length * (index + 1) // part_count
        return Segment(self.episode, self.steps[start:stop])


class SegmentList:
    """The parts of `segments` with at most `max_windows` windows, which are created on demand."""

    def __init__(self, segments: Sequence[Segment], max_windows: int) -> None:
        self._segments = segments
        self._part_counts = [-(-len(segment.steps) // max_windows) for segment in segments]
        self._offsets = np.cumsum([0, *self._part_counts])

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def __iter__(self) -> Iterator[Segment]:
        for segment, part_count in zip(self._segments, self._part_counts, strict=True):
            yield from (segment.get_part(index, part_count) for index in range(part_count))

    def iterate_shuffled(self, rng: np.random.Generator) -> Iterator[Segment]:
        """Returns the parts in a random order."""
        return map(self._get_part, rng.permutation(len(self)))

    def _get_part(self, position: int) -> Segment:
        index = int(self._offsets.searchsorted(position, side="right")) - 1
        part_index = int(position - self._offsets[index])
        return self._segments[index].get_part(part_index, self._part_counts[index])
