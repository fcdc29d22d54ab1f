"""The base class of readers whose files, such as TFRecord shards, are read sequentially."""

import abc
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import override

import numpy as np

from t2r.episodes.reader import Episode, EpisodeFile, EpisodeReader
from t2r.errors import T2RError
from t2r.io import filesystem
from t2r.records.iteration import interleave_shards

# Each file owns this many episode indices, so appending a file changes no index. With this value,
# the holdout hash also distributes the first episodes of consecutive files evenly.
INDICES_PER_FILE = 1_026_640


class ShardedReader(EpisodeReader):
    """A reader of files that are read from beginning to end. Subclasses implement `_read_file`.

    Args:
        path: The location of the dataset.
        keys: The names of the values that each step has.
        paths_by_split: The files of each split. The key '' lists files that belong to no split.
        overlapping_splits: The splits that contain only copies of episodes in other splits. They
            are read only by name.

    Raises:
        T2RError: A file does not exist.
    """

    def __init__(
        self,
        path: str,
        keys: Sequence[str],
        paths_by_split: Mapping[str, Sequence[str]],
        overlapping_splits: Collection[str] = (),
    ) -> None:
        self.path = path
        self.keys = keys
        self.splits = [split for split in paths_by_split if split]
        self._paths_by_split = paths_by_split
        self._paths = [
            file
            for split, files in paths_by_split.items()
            if split not in overlapping_splits
            for file in files
        ]
        all_paths = [file for files in paths_by_split.values() for file in files]
        if missing_paths := [file for file in all_paths if not filesystem.exists(file)]:
            raise T2RError(
                f"{len(missing_paths)} of {len(all_paths)} shards are missing: {missing_paths[0]}"
            )
        self._file_sizes = {file: filesystem.get_file_size(file) for file in all_paths}
        self.file_bytes = sum(self._file_sizes[file] for file in self._paths)

    @override
    def list_files(self, split: str | None = None) -> list[EpisodeFile]:
        paths = self._paths if split is None else self._paths_by_split.get(split, ())
        return [
            EpisodeFile(index, path, self._file_sizes[path]) for index, path in enumerate(paths)
        ]

    @override
    def read_files(
        self, files: Sequence[EpisodeFile], rng: np.random.Generator | None = None
    ) -> Iterator[Episode]:
        def read_with_offset(file: EpisodeFile) -> Iterator[Episode]:
            offset = file.file_index * INDICES_PER_FILE
            for episode in self._read_file(file.path):
                yield dataclasses.replace(episode, index=episode.index + offset)

        if rng is None:
            return (episode for file in files for episode in read_with_offset(file))
        return interleave_shards(read_with_offset, files, rng)

    @override
    def _episodes(self, split: str | None, rng: np.random.Generator | None) -> Iterator[Episode]:
        return self.read_files(self.list_files(split), rng)

    @abc.abstractmethod
    def _read_file(self, path: str) -> Iterator[Episode]:
        """Yields the episodes of one file.

        Each has an `index` that counts from 0, the location f'{path}, episode {index}', and its
        stored size as `bytes_read`.
        """
