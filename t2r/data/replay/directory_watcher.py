"""Loads the files of a replay directory into a buffer as they appear."""

import itertools
import posixpath
import time
from collections.abc import Iterator

from t2r.data.memory_budget import MemoryBudget
from t2r.data.replay.buffer import ReplayBuffer
from t2r.data.replay.episode_log import list_logged_files
from t2r.episodes.loading import SegmentLoader
from t2r.episodes.reader import Episode
from t2r.episodes.records import RecordEpisodeReader
from t2r.episodes.segments import Segment
from t2r.episodes.windows import LoadedSegment

POLL_INTERVAL_SECONDS = 0.25
_EPISODE_CHUNK_SIZE = 256


class DirectoryWatcher:
    """Creates a replay buffer, and adds each file of a directory to it once.

    Args:
        reader: The reader of the directory.
        loader: Loads the episodes of `reader`.
        capacity: The maximum number of steps.
        budget: Lowers the capacity, based on the step size in the first episode.
    """

    def __init__(
        self,
        reader: RecordEpisodeReader,
        loader: SegmentLoader,
        capacity: int,
        budget: MemoryBudget,
    ) -> None:
        self._reader = reader
        self._loader = loader
        episode = loader.selection.first_episode
        segment = Segment(episode, range(episode.length))
        step_bytes = loader.compute_size(segment, loader.load_segment(segment)) / episode.length
        self.buffer = ReplayBuffer(loader.plan, min(capacity, budget.compute_capacity(step_bytes)))
        self._last_poll_time = 0.0
        self._total_steps = 0
        # Files older than those that fill the buffer are skipped, since they would be evicted.
        names = list_logged_files(reader.path)
        free_steps = self.buffer.capacity
        while names and free_steps > 0:
            free_steps -= sum(episode.length for episode in self._read_files([names.pop()]))
        self._processed_names = set(names)

    def poll(self) -> int:
        """Loads new files, at most once per poll interval, and returns the total steps loaded."""
        if time.monotonic() - self._last_poll_time < POLL_INTERVAL_SECONDS:
            return self._total_steps
        names = list_logged_files(self._reader.path)
        new_names = [name for name in names if name not in self._processed_names]
        episodes = (episode for episode in self._read_files(new_names) if episode.length)
        for chunk in itertools.batched(episodes, _EPISODE_CHUNK_SIZE, strict=False):
            self.buffer.add_episodes(dict(map(self._load_episode, chunk)))
            self._total_steps += sum(episode.length for episode in chunk)
        self._processed_names.update(new_names)
        self._last_poll_time = time.monotonic()
        return self._total_steps

    def _read_files(self, names: list[str]) -> Iterator[Episode]:
        return self._reader.read_paths([f"{self._reader.path}/train/{name}" for name in names])

    def _load_episode(self, episode: Episode) -> tuple[str, LoadedSegment]:
        segment = Segment(episode, range(episode.length))
        return posixpath.basename(episode.location), self._loader.load_segment(segment)
