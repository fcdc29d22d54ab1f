"""A run's held-out episodes, pinned by name so that editing the dataset does not change them."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from t2r.episodes.paths import get_relative_name
from t2r.episodes.reader import Episode, EpisodeReader
from t2r.episodes.shards import INDICES_PER_FILE
from t2r.records.holdout import is_episode_held_out

_SEGMENT_NAME = re.compile(r"(?:(.*), )?steps (\d+):(\d+)")


@dataclasses.dataclass(frozen=True)
class Holdout:
    """A fraction of a dataset's episodes, selected by their indices.

    Deleting or inserting a file changes the indices, so a run also sets one of the two lists of
    names. An episode that is added later is then not held out.

    Args:
        fraction: The fraction of the episodes.
        episode_names: The held-out episodes, for a reader with random access.
        file_names: All files in their original order, for a reader of sequential files.
    """

    fraction: float = 0.0
    episode_names: Sequence[str] | None = None
    file_names: Sequence[str] | None = None

    def contains_episode(self, reader: EpisodeReader, episode: Episode) -> bool:
        """Returns whether an episode of `reader` is held out."""
        if self.episode_names is not None:
            return get_relative_name(reader.path, episode.location) in self._name_indices
        index = episode.index
        if self.file_names is not None:
            file_name = get_relative_name(reader.path, episode.location.rpartition(", episode ")[0])
            if file_name not in self._name_indices:
                return False
            index = index % INDICES_PER_FILE + self._name_indices[file_name] * INDICES_PER_FILE
        return is_episode_held_out(index, self.fraction)

    def label_episodes(
        self, reader: EpisodeReader, episodes: Sequence[Episode]
    ) -> list[tuple[Episode, bool]]:
        """Returns each episode of a list, with whether it is held out.

        Without `episode_names`, neither part is empty: if the indices would give that, the first
        episode is held out, and of a single episode, the final steps.
        """
        if self.episode_names is not None:
            episodes = [
                part for episode in episodes for part in self._split_pinned(reader, episode)
            ]
        elif len(episodes) == 1 and (length := episodes[0].length) > 1:
            cut = min(max(round(length * (1 - self.fraction)), 1), length - 1)
            head, tail = (
                _slice_episode(episodes[0], 0, cut),
                _slice_episode(episodes[0], cut, length),
            )
            return [(head, False), (tail, True)]
        flags = [self.contains_episode(reader, episode) for episode in episodes]
        if self.episode_names is None and len(set(flags)) == 1:
            flags = [index == 0 for index in range(len(flags))]
        return list(zip(episodes, flags, strict=True))

    def _split_pinned(self, reader: EpisodeReader, episode: Episode) -> Iterator[Episode]:
        """Divides the episode whose steps are held out in part. It may have grown since."""
        match = _SEGMENT_NAME.fullmatch(next(iter(self._name_indices), ""))
        if not match or get_relative_name(reader.path, episode.location) != (match[1] or ""):
            yield episode
            return
        start, stop = (min(int(group), episode.length) for group in match.groups()[1:])
        for first, end in ((0, start), (start, stop), (stop, episode.length)):
            if first < end:
                yield _slice_episode(episode, first, end)

    @functools.cached_property
    def _name_indices(self) -> dict[str, int]:
        names = self.episode_names or self.file_names or ()
        return {name: index for index, name in enumerate(names)}


def _slice_episode(episode: Episode, start: int, stop: int) -> Episode:
    def fetch_steps(key: str, steps: slice) -> np.ndarray:
        return episode.fetch(key, slice(start + steps.start, start + steps.stop))

    location = f"{episode.location}, steps {start}:{stop}"
    part = dataclasses.replace(episode, location=location, length=stop - start, fetch=fetch_steps)
    if stop == episode.length:
        return part
    return dataclasses.replace(part, final_keys=(), invalid_last_keys=())
