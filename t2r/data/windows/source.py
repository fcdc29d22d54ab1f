"""Orders the windows of one dataset within a memory budget.

A dataset that fits is cached. Any other is streamed in groups of segments that are drawn from the
entire dataset: the windows of one group are shuffled while the next group loads. In both cases each
epoch contains every window once, and the seed determines the order. Hosts partition streamed data.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from absl import logging

from t2r.data.memory_budget import MemoryBudget
from t2r.data.partitioning import HostShard, can_partition, schedule_epochs
from t2r.data.windows.streams import CancelCheck, WindowGroup, prefetch_groups, select_host_windows
from t2r.episodes.loading import SegmentLoader
from t2r.episodes.reader import Episode, EpisodeFile
from t2r.episodes.segments import Segment, SegmentList
from t2r.episodes.selection import Units
from t2r.episodes.windows import LoadedSegment, StepTable
from t2r.errors import T2RError
from t2r.progress import create_progress_bar
from t2r.schema.low_discrepancy import hash_to_unit_interval

_SEGMENTS_PER_GROUP = 256
_MAX_PASSES_PER_EPOCH = 16
_MIN_SEGMENTS_FOR_SHUFFLING = 16
# Long segments reduce seeking in videos, and small groups reduce the latency of the first batch.
_SEQUENTIAL_SEGMENT_BYTES = 2**26
_SEQUENTIAL_GROUP_BYTES = 2**18

type _Epoch = tuple[Units | None, np.random.Generator]  # None selects all units.


@dataclasses.dataclass
class _SegmentGroup:
    loaded_segments: list[LoadedSegment] = dataclasses.field(default_factory=list)
    pending_segments: list[Segment] = dataclasses.field(default_factory=list)
    window_count: int = 0
    byte_count: int = 0


class WindowSource:
    """Produces the windows of the dataset of `loader`, using no more memory than `budget`."""

    def __init__(self, loader: SegmentLoader, budget: MemoryBudget) -> None:
        self.loader = loader
        self._selection = loader.selection
        self._budget = budget
        self._cache: StepTable | None = None

    def cache_if_within_budget(self, allow_decoding: bool) -> bool:
        """Loads the dataset if it fits, and returns whether it does.

        Args:
            allow_decoding: Whether to cache images as pixels, if they also fit in that form.
        """
        loader = self.loader
        reader = self._selection.reader
        segments = self._get_segments(_SEQUENTIAL_SEGMENT_BYTES)
        is_measurable = loader.has_known_sizes and isinstance(segments, SegmentList)
        known_size = sum(map(loader.compute_size, segments)) if is_measurable else 0
        if not self._budget.is_within_limit(known_size, reader.file_bytes):
            return False
        locations, loaded_segments = [], []
        decoded_size = 0
        with create_progress_bar("Loading", "windows") as progress_bar:
            for segment in segments:
                locations.append(segment.episode.location)
                loaded_segments.append(loader.load_segment(segment))
                if not self._budget.try_reserve(loader.compute_size(segment, loaded_segments[-1])):
                    return False
                decoded_size += loader.compute_size(segment)
                progress_bar.update(len(segment.steps))
        size = self._budget.reserved_bytes
        if allow_decoding and loader.encoded_tracks and self._budget.is_within_limit(decoded_size):
            for location, loaded_segment in zip(locations, loaded_segments, strict=True):
                for track in loader.encoded_tracks:
                    start, files = loaded_segment.rows[track]
                    pixels = loader.columns[track].decode_images(files, track.spec, location)
                    loaded_segment.rows[track] = start, pixels
            loader.encoded_tracks = set()
            size = decoded_size
        self._cache = StepTable(loader.plan, loaded_segments)
        logging.info(
            f"Cached {len(self._cache):,} windows of {reader.path} ({size / 2**20:.1f} MiB)."
        )
        return True

    def is_partitioned(self, shard: HostShard) -> bool:
        """Returns whether each host reads only its own episodes or files."""
        return not self._cache and can_partition(self._selection.list_units(), shard)

    def iterate_in_order(self) -> Iterator[WindowGroup]:
        """Yields each window once, in the stored order."""
        if self._cache:
            yield self._cache, np.arange(len(self._cache))
            return
        segments = self._get_segments(min(self._budget.limit_bytes // 2, _SEQUENTIAL_SEGMENT_BYTES))
        for group in self._group_segments(segments, _SEQUENTIAL_GROUP_BYTES, lambda: None):
            yield self._load_table(group, lambda: None), np.arange(group.window_count)

    def stream_for_host(
        self, shard: HostShard, seed: tuple[int, int], start: int
    ) -> Iterator[WindowGroup]:
        """Returns one host's endless shuffled windows, from position `start` of its own stream."""
        _, host_count = shard
        if host_count == 1:
            return self._shuffle_all_windows(seed, start)
        if not self.is_partitioned(shard):
            return select_host_windows(self._shuffle_all_windows(seed, start * host_count), shard)
        units = self._selection.list_units()
        epochs, offset = schedule_epochs(units, self._count_unit_windows, shard, seed, start)
        return prefetch_groups(functools.partial(self._stream_epochs, epochs, offset, host_count))

    def _shuffle_all_windows(self, seed: tuple[int, int], start: int) -> Iterator[WindowGroup]:
        first_epoch, offset = divmod(start, self._count_windows(start + 1)) if start else (0, 0)
        rngs = (np.random.default_rng([*seed, epoch]) for epoch in itertools.count(first_epoch))
        if not (table := self._cache):
            epochs = ((None, rng) for rng in rngs)
            return prefetch_groups(functools.partial(self._stream_epochs, epochs, offset, 1))
        groups = ((table, rng.permutation(len(table))) for rng in rngs)
        _, first_indices = next(groups)
        return itertools.chain([(table, first_indices[offset:])], groups)

    def _stream_epochs(
        self, epochs: Iterator[_Epoch], offset: int, host_count: int, raise_if_canceled: CancelCheck
    ) -> Iterator[WindowGroup]:
        """Yields shuffled groups, omitting the first `offset` windows."""
        # One group is in use while the next group loads.
        group_bytes = self._budget.limit_bytes // 2
        has_warned = False
        for units, rng in epochs:
            segments = self._shuffle_segments(group_bytes // _SEGMENTS_PER_GROUP, rng, units)
            groups = self._group_segments(segments, group_bytes, raise_if_canceled)
            for group_index, group in enumerate(groups):
                segment_count = len(group.loaded_segments + group.pending_segments) * host_count
                is_poorly_mixed = group_index == 0 and segment_count < _MIN_SEGMENTS_FOR_SHUFFLING
                if is_poorly_mixed and not has_warned:
                    has_warned = True
                    logging.warning(
                        f"Batches are drawn from only {segment_count} episode segments at a time. "
                        "Increase memory_budget_bytes, or run `t2r convert --image_format=jpeg`."
                    )
                indices = rng.permutation(group.window_count)[offset:]
                offset = max(offset - group.window_count, 0)
                if len(indices):
                    yield self._load_table(group, raise_if_canceled), indices

    def _shuffle_segments(
        self, max_bytes: int, rng: np.random.Generator, units: Units | None
    ) -> Iterator[Segment]:
        """Yields the segments of one epoch.

        Records cannot be read in part. If they are so large that few fit in a group, the epoch
        reads the files several times, and keeps another part of each record in each pass.
        """
        pass_count = self._count_passes(max_bytes)
        for pass_index in range(pass_count):
            segments = self._get_segments(max_bytes, rng.spawn(1)[0], units)
            if isinstance(segments, SegmentList):
                segments = segments.iterate_shuffled(rng)
            for segment in segments:
                part_index = (
                    pass_index + int(hash_to_unit_interval(segment.episode.index) * 2**16)
                ) % pass_count
                if (part := segment.get_part(part_index, pass_count)).steps:
                    yield part

    def _count_passes(self, max_bytes: int) -> int:
        first_segment = self.loader.create_segment(self._selection.first_episode)
        if not first_segment.episode.bytes_read or not first_segment.steps:
            return 1
        size = self.loader.step_bytes * first_segment.episode.length
        return min(max(size // (2 * max_bytes + 1), 1), _MAX_PASSES_PER_EPOCH)

    def _group_segments(
        self, segments: Iterable[Segment], max_bytes: int, raise_if_canceled: CancelCheck
    ) -> Iterator[_SegmentGroup]:
        """Defers loading if sizes are known, so that a resumed run skips groups without reading."""
        group = _SegmentGroup()
        defers_loading = self.loader.has_known_sizes
        for segment in segments:
            raise_if_canceled()
            loaded_segment = None if defers_loading else self.loader.load_segment(segment)
            size = self.loader.compute_size(segment, loaded_segment)
            episode = segment.episode
            fraction = min(len(segment.steps) * segment.steps.step / episode.length, 1)
            size = self._budget.compute_cost(size, int(episode.bytes_read * fraction))
            if group.window_count and group.byte_count + size > max_bytes:
                yield group
                group = _SegmentGroup()
            if loaded_segment:
                group.loaded_segments.append(loaded_segment)
            else:
                group.pending_segments.append(segment)
            group.window_count += len(segment.steps)
            group.byte_count += size
        if group.window_count:
            yield group

    def _load_table(self, group: _SegmentGroup, raise_if_canceled: CancelCheck) -> StepTable:
        loaded_segments = group.loaded_segments
        group.loaded_segments = []  # The group outlives the table, and must not retain its data.
        # In the stored order, each file is opened only once.
        group.pending_segments.sort(key=lambda segment: (segment.episode.index, segment.steps[0]))
        for segment in group.pending_segments:
            raise_if_canceled()
            loaded_segments.append(self.loader.load_segment(segment))
        return StepTable(self.loader.plan, loaded_segments)

    def _count_windows(self, limit: int) -> int:
        """Returns the window count. Counting may stop early once it reaches `limit`."""
        if self._cache:
            return len(self._cache)
        window_count = 0
        for segment in self._get_segments(self._budget.limit_bytes):
            window_count += len(segment.steps)
            if window_count >= limit:
                break
        return window_count

    def _count_unit_windows(self, unit: Episode | EpisodeFile) -> int:
        segments = self._get_segments(self._budget.limit_bytes, units=[unit])
        return sum(len(segment.steps) for segment in segments)

    def _get_segments(
        self, max_bytes: int, rng: np.random.Generator | None = None, units: Units | None = None
    ) -> Iterable[Segment]:
        if units is not None:  # Unlike the entire dataset, a partition may have no window.
            return self.loader.split_episodes(self._selection.read_units(units, rng), max_bytes)
        segments = self.loader.split_episodes(self._selection.episodes(rng), max_bytes)
        if (first_segment := next(iter(segments), None)) is None:
            raise T2RError(
                f"No episode of {self._selection.reader.path} is as long as a window. "
                "Shorten the windows, or set pad_edges=True."
            )
        if isinstance(segments, SegmentList):
            return segments
        return itertools.chain([first_segment], segments)
