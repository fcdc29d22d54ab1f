"""The interface that a reader of an episode format implements."""

import abc
import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Self, override

import numpy as np

from t2r.episodes.limits import MAX_EPISODES, MAX_KEYS, MAX_STEPS, validate_count
from t2r.episodes.paths import get_relative_name
from t2r.errors import T2RError, format_suggestion, wrap_errors

TRAINING_SPLITS = ("train", "training")
VALIDATION_SPLITS = ("validation", "val", "valid", "eval", "test")
_MAX_LISTED_ERRORS = 5

type FetchFn = Callable[[str, slice], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Episode:
    """A handle to one episode, whose values are read on demand.

    Args:
        index: Identifies the episode in its split. It determines whether the episode is held
            out, so appending episodes must not change it.
        location: A unique name that starts with the reader's `path`, such as
            'data/run.h5, demo_3'. Errors show it, and a run stores its holdout by it.
        length: The number of steps.
        fetch: A function `(key, steps) -> array` with one row per step. `steps` is a slice
            with integer `start` and `stop` in [0, length]. An image is either pixels or the
            bytes of a JPEG or PNG file; return bytes in an array with `dtype=object`. The function
            may run in a background thread, and any exception becomes a T2RError that names
            `location` and the key. Return a copy if a view would keep a large array in memory.
        bytes_read: The size of the record that was read to create this handle. It is 0 for a
            format with random access.
        final_keys: The keys with a final observation, which `fetch` returns as step `length`.
        invalid_last_keys: The keys whose last step is a placeholder, such as the action of an
            RLDS `is_last` step. Training, statistics and inspection mask it.
        error: Why the episode cannot be read. See `from_error`.
        verify_files: For a format with a file per step, a function that takes an image key, and
            raises an error if one of its files is missing. `inspect` and `check` call it.
    """

    index: int
    location: str
    length: int
    fetch: FetchFn
    bytes_read: int = 0
    final_keys: Collection[str] = ()
    invalid_last_keys: Collection[str] = ()
    error: str = ""
    verify_files: Callable[[str], None] | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.length <= MAX_STEPS:
            with wrap_errors(self.location):
                validate_count(self.length, MAX_STEPS, "steps")

    @classmethod
    def from_error(cls, index: int, location: str, error: Exception | str) -> Self:
        """Returns the entry of an unreadable episode or file.

        Listing the episodes raises `error`, unless the user excludes this entry.
        """

        def raise_error(key: str, steps: slice) -> np.ndarray:
            raise T2RError(str(error))

        return cls(index, location, 0, raise_error, error=str(error))

    def read(self, key: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Returns the values of `key`, one row per step. Text is returned as UTF-8 bytes.

        Args:
            key: One of the reader's `keys`.
            start: The first step.
            stop: One past the last step. It defaults to, and is clipped to, the episode's length.

        Raises:
            T2RError: The key is missing, or its data is corrupt or too short.
        """
        return self._read_rows(key, start, self.length if stop is None else min(stop, self.length))

    def read_final(self, key: str) -> np.ndarray:
        """Returns the final observation of one of `final_keys`, as an array with one row."""
        return self._read_rows(key, self.length, self.length + 1)

    def _read_rows(self, key: str, start: int, stop: int) -> np.ndarray:
        with wrap_errors(f"{self.location}: '{key}'"):
            values = np.asarray(self.fetch(key, slice(start, stop)))
            if values.dtype.kind == "U":
                values = np.char.encode(values)
            if values.dtype.kind == "S":
                values = values.astype(object)
            if values.dtype.kind in "VMm":
                raise ValueError(f"its dtype {values.dtype} is not supported")
            if values.dtype.hasobject and values.size and not isinstance(values.flat[0], bytes):
                raise ValueError(f"expected bytes, got a {type(values.flat[0]).__name__}")
            if len(values) != stop - start:
                raise ValueError(f"the data ends at step {start + len(values)} of {self.length}")
        return values


class EpisodeFile(NamedTuple):
    """A file that must be read sequentially, with its position in the split and its byte count.

    `split` is set only if the file also contains episodes of other splits.
    """

    file_index: int
    path: str
    size: int
    split: str | None = None


class Dimensions(NamedTuple):
    """The name and the unit of each element of a key's last axis. Either may be None."""

    names: tuple[str, ...] | None = None
    units: tuple[str, ...] | None = None


class EpisodeReader(abc.ABC):
    """A dataset of episodes. Pass an instance wherever a dataset path is accepted.

    To add a format, subclass one of these:

    * `IndexedReader`, if the episodes can be listed in advance and read in any order. Most formats
      can, and it needs only a constructor.
    * `ShardedReader`, if each file must be read from beginning to end.
    * This class, for any other source. Set the attributes and implement `_episodes`.

    Open files through `t2r.io.filesystem`, so that the reader also accepts URLs. To have
    `open_episodes` detect the format from a path, add a row to `t2r.episodes.formats.FORMATS`.

    Attributes:
        format: The name of the format, which `t2r inspect` shows.
        path: The location of the dataset.
        keys: The names of the values that each step has.
        splits: The names of the stored splits, if any.
        file_bytes: The total file size of a sequential format, and 0 for random access.
        frame_rate: The number of steps per second, if the dataset states it.
        dimensions: The names and units of the keys for which the dataset states them.
        boundary_rule: How a table was divided into episodes, which `t2r inspect` shows.
        omissions: For each stored item that the reader skips, such as failed episodes, the reason.
    """

    format: str
    path: str
    keys: Sequence[str]
    splits: Sequence[str] = ()
    file_bytes: int = 0
    frame_rate: float | None = None
    dimensions: Mapping[str, Dimensions] = MappingProxyType({})
    boundary_rule: str = ""
    omissions: Mapping[str, str] = MappingProxyType({})

    @property
    def training_split(self) -> str | None:
        """The split named 'train' or 'training', in any letter case, or None."""
        return find_split(self.splits, TRAINING_SPLITS)

    @property
    def validation_split(self) -> str | None:
        """The split that is used for evaluation, or None if there is none or no training split."""
        return find_split(self.splits, VALIDATION_SPLITS) if self.training_split else None

    def episodes(
        self, split: str | None = None, rng: np.random.Generator | None = None
    ) -> Iterable[Episode]:
        """Returns the episodes: a list if they have random access, and otherwise an iterator.

        Args:
            split: One of `splits`, or None for all episodes.
            rng: Shuffles an iterator as far as its files allow. The caller shuffles a list.

        Raises:
            T2RError: `split` does not exist, or a listed episode is unreadable.
        """
        if split is not None and split not in self.splits:
            raise T2RError(
                f"{self.path} has no split '{split}'. {format_suggestion(split, self.splits)}"
            )
        episodes = self._episodes(split, rng)
        if isinstance(episodes, Sequence):
            self._reject_unreadable([episode for episode in episodes if episode.error])
        return episodes

    def list_files(self, split: str | None = None) -> list[EpisodeFile]:
        """Returns the sequential files of `split`, which hosts and workers read independently.

        The default is no files. The work is then divided by episode, if the episodes are a list.
        """
        return []

    def read_files(
        self, files: Sequence[EpisodeFile], rng: np.random.Generator | None = None
    ) -> Iterable[Episode]:
        """Returns the episodes in a subset of `list_files()`. Override both methods or neither."""
        raise NotImplementedError

    def count_episodes(self, file: EpisodeFile) -> int:
        """Returns the number of episodes that one of `list_files()` stores. It reads the file."""
        return sum(1 for _ in self.read_files([file]))

    def _reject_unreadable(self, episodes: Sequence[Episode]) -> None:
        if not episodes:
            return
        errors = list(dict.fromkeys(episode.error for episode in episodes))[:_MAX_LISTED_ERRORS]
        names = [get_relative_name(self.path, episode.location) for episode in episodes]
        if all(names):
            listing = repr(names[:_MAX_LISTED_ERRORS])
            if len(names) > _MAX_LISTED_ERRORS:
                listing += f" and {len(names) - _MAX_LISTED_ERRORS:,} more"
            errors.append(f"To read the other episodes, add {listing} to exclude_episodes.")
        raise T2RError("\n".join(errors))

    @abc.abstractmethod
    def _episodes(self, split: str | None, rng: np.random.Generator | None) -> Iterable[Episode]:
        """Implements `episodes`, for a `split` that is already validated."""


class IndexedReader(EpisodeReader):
    """A reader whose episodes are listed in advance and can be read in any order.

    Args:
        path: The location of the dataset.
        keys: The names of the values that each step has.
        episodes: All episodes, in a deterministic order.
        splits: For each stored split, the positions of its episodes in `episodes`.

    Example:
        class NpyReader(IndexedReader):
            format = "npy"

            def __init__(self, path, files):
                def fetch_steps(file, key, steps):
                    return np.load(file)[steps]

                episodes = [
                    Episode(index, file, len(np.load(file)), functools.partial(fetch_steps, file))
                    for index, file in enumerate(files)
                ]
                super().__init__(path, ["state"], episodes)
    """

    def __init__(
        self,
        path: str,
        keys: Sequence[str],
        episodes: Sequence[Episode],
        splits: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        with wrap_errors(path):
            validate_count(len(episodes), MAX_EPISODES, "episodes")
            validate_count(len(keys), MAX_KEYS, "keys")
        self.path = str(path)
        self.keys = keys
        self._all_episodes = episodes
        self._positions_by_split = splits or {}
        self.splits = list(self._positions_by_split)

    @override
    def _episodes(self, split: str | None, rng: np.random.Generator | None) -> list[Episode]:
        if split is None:
            return list(self._all_episodes)
        return [self._all_episodes[position] for position in self._positions_by_split[split]]


def find_split(splits: Iterable[str], candidates: Sequence[str]) -> str | None:
    """Returns the split that matches the earliest of `candidates`, ignoring letter case."""
    by_lowercase = {split.lower(): split for split in splits}
    return next((by_lowercase[name] for name in candidates if name in by_lowercase), None)
