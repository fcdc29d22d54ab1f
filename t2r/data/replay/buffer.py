"""Stores the most recent episodes, with a priority for each step."""

import collections
import threading
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from t2r.data.replay.sum_tree import SumTree
from t2r.episodes.windows import LoadedSegment, Track, WindowPlan, Windows
from t2r.errors import T2RError


class ReplayBuffer:
    """A thread-safe ring buffer of steps. When it is full, it evicts entire episodes, oldest first.

    A step's index counts all steps that were ever added, so an index is never reused. A step is
    sampled only if the future steps of its windows are inside its episode.

    Args:
        plan: The tracks to store, and the windows to gather from them.
        capacity: The maximum number of steps.
    """

    def __init__(self, plan: WindowPlan, capacity: int) -> None:
        self.capacity = capacity
        self._plan = plan
        self._max_offset = max(max_offset for _, max_offset in plan.offset_ranges.values())
        self._columns: dict[Track, np.ndarray] = {}
        self._steps = np.zeros(capacity, np.int32)  # Each slot's step within its episode.
        self._last_steps = np.zeros(capacity, np.int32)
        self._has_window = np.zeros(capacity, bool)
        self._is_short: dict[Track, np.ndarray] = {}
        self._priorities = SumTree(capacity)
        self._max_priority = 1.0
        self._episodes: collections.deque[tuple[str, int]] = collections.deque()  # (name, length)
        self._start_index = self._stop_index = 0
        self._lock = threading.RLock()

    def __len__(self) -> int:
        """Returns the number of stored steps."""
        return self._stop_index - self._start_index

    @property
    def can_sample(self) -> bool:
        """Whether any step has a positive priority."""
        return self._priorities.total > 0

    def add_episodes(self, episodes: Mapping[str, LoadedSegment]) -> None:
        """Adds complete episodes by name. Their steps get the maximum priority seen so far.

        Raises:
            T2RError: An episode is longer than the capacity.
        """
        with self._lock:
            old_start, old_stop = self._start_index, self._stop_index
            for name, episode in episodes.items():
                self._store_episode(name, episode)
            evicted_slots = np.arange(old_start, min(self._start_index, old_stop)) % self.capacity
            self._priorities[evicted_slots] = 0
            slots = np.arange(max(old_stop, self._start_index), self._stop_index) % self.capacity
            self._priorities[slots] = self._max_priority * self._has_window[slots]

    def sample(
        self, sample_count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, Windows]:
        """Draws `sample_count` steps with replacement, in proportion to their priorities.

        Returns:
            The index of each step, the probability of drawing it, and the windows by spec path.
        """
        with self._lock:
            slots = self._priorities.find_indices(rng.random(sample_count))
            current_steps, last_steps = self._steps[slots], self._last_steps[slots]
            is_short = {track: flags[slots] for track, flags in self._is_short.items()}

            def gather_rows(track: Track, steps: np.ndarray) -> np.ndarray | None:
                if (column := self._columns.get(track)) is None:
                    return None
                return column.take((slots - current_steps + steps).T % self.capacity, 0)

            return (
                self._start_index + (slots - self._start_index) % self.capacity,
                self._priorities[slots] / self._priorities.total,
                self._plan.gather_windows(current_steps, last_steps, gather_rows, is_short),
            )

    def get_priorities(self, indices: ArrayLike) -> np.ndarray:
        """Returns the priority of each step: 0 if it was evicted or can never be sampled."""
        indices = np.asarray(indices)
        with self._lock:
            return self._priorities[indices % self.capacity] * self._is_stored(indices)

    def set_priorities(self, indices: ArrayLike, priorities: ArrayLike) -> None:
        """Sets the priorities of steps, skipping steps that were evicted or can never be sampled.

        Raises:
            T2RError: A priority is not finite and positive.
        """
        indices, priorities = np.broadcast_arrays(np.atleast_1d(indices), priorities)
        max_priority = priorities.max(initial=self._max_priority)
        if not (priorities.min(initial=1) > 0 and max_priority < np.inf):
            raise T2RError(f"priorities must be finite and above 0, not {priorities}.")
        with self._lock:
            slots = indices % self.capacity
            is_valid = self._is_stored(indices) & self._has_window[slots]
            self._priorities[slots[is_valid]] = priorities[is_valid]
            self._max_priority = max_priority

    def get_priorities_by_episode(self) -> dict[str, np.ndarray]:
        """Returns the priorities of each stored episode's steps, by episode name."""
        with self._lock:
            names, lengths = zip(*self._episodes, strict=True)
            priorities = self.get_priorities(np.arange(self._start_index, self._stop_index))
            return dict(zip(names, np.split(priorities, np.cumsum(lengths)[:-1]), strict=True))

    def restore_priorities(self, saved_priorities: Mapping[str, np.ndarray]) -> None:
        """Applies a result of `get_priorities_by_episode`. Other episodes keep their priorities."""
        with self._lock:
            episode_priorities = self.get_priorities_by_episode()
            for name in episode_priorities.keys() & saved_priorities.keys():
                if len(saved_priorities[name]) == len(episode_priorities[name]):
                    episode_priorities[name] = saved_priorities[name]
            priorities = np.concatenate(list(episode_priorities.values()))
            indices = self._start_index + np.flatnonzero(priorities)
            self.set_priorities(indices, priorities[priorities > 0])

    def _store_episode(self, name: str, episode: LoadedSegment) -> None:
        length = episode.episode_length
        if length > self.capacity:
            raise T2RError(
                f"{name} has {length} steps, but the replay capacity is {self.capacity}."
            )
        while len(self) + length > self.capacity:
            self._start_index += self._episodes.popleft()[1]
        steps = np.arange(length)
        slots = (self._stop_index + steps) % self.capacity
        for track, (_, rows) in episode.rows.items():
            if track not in self._columns:
                self._columns[track] = np.empty((self.capacity, *rows.shape[1:]), rows.dtype)
            self._columns[track][slots] = rows
            if track in episode.short_tracks and track not in self._is_short:
                self._is_short[track] = np.zeros(self.capacity, bool)
        for track, flags in self._is_short.items():
            flags[slots] = track in episode.short_tracks
        window_steps = self._plan.get_window_steps(length, 1, True, episode.short_tracks)
        self._has_window[slots] = steps < min(len(window_steps), length - self._max_offset)
        self._steps[slots] = steps
        self._last_steps[slots] = length - 1
        self._episodes.append((name, length))
        self._stop_index += length

    def _is_stored(self, indices: np.ndarray) -> np.ndarray:
        return (indices >= self._start_index) & (indices < self._stop_index)
