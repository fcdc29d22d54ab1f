"""Restricts a dataset to the episodes that the user lists, and defines a validation split."""

import collections
import inspect
import operator
import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import override

import numpy as np

from t2r.episodes.paths import get_relative_name
from t2r.episodes.reader import Episode, EpisodeFile, EpisodeReader
from t2r.errors import T2RError, format_suggestion

# Numbers, half-open ranges of numbers such as '0:50', and the names of episodes or files.
type EpisodeList = Iterable[int | str] | int | str

_TRAINING_SPLIT = "train"
_VALIDATION_SPLIT = "validation"


class SubsetReader(EpisodeReader):
    """A view of `reader`. `open_episodes` documents the other arguments.

    Attributes:
        source_split: The split of `reader` from which the training episodes come.
        description: Identifies `episodes` and `eval_episodes`. It is empty if both are None.
    """

    def __init__(
        self,
        reader: EpisodeReader,
        episodes: EpisodeList | None = None,
        exclude_episodes: EpisodeList | None = None,
        eval_episodes: EpisodeList | None = None,
    ) -> None:
        self._reader = reader
        for name in inspect.get_annotations(EpisodeReader):
            setattr(self, name, getattr(reader, name))
        self.source_split = reader.training_split
        excluded_entries = _list_entries(exclude_episodes)
        self._catalog = _Catalog(reader, excluded_entries)
        self._excluded = self._catalog.resolve_entries("exclude_episodes", excluded_entries)
        self._included = self._resolve_required("episodes", episodes)
        self._held_out = self._resolve_required("eval_episodes", eval_episodes)
        listed_sets = [sorted(locations or ()) for locations in (self._included, self._held_out)]
        self.description = repr(listed_sets) if any(listed_sets) else ""
        if self._held_out is not None:
            if reader.splits[1:] and not self.source_split:
                raise T2RError(
                    f"eval_episodes needs a split named 'train', but {reader.path} has the splits "
                    f"{list(reader.splits)}."
                )
            self.splits = [_TRAINING_SPLIT, _VALIDATION_SPLIT]

    @property
    def has_eval_episodes(self) -> bool:
        """Whether `eval_episodes` defines the validation split."""
        return self._held_out is not None

    def list_numbers(self, split: str | None) -> list[int]:
        """Returns the numbers of the episodes in `split`."""
        numbers = self._catalog.numbers
        if files := self.list_files(split):
            paths = {file.path for file in files}
            locations = [
                location
                for location in numbers
                if _get_file_path(location) in paths and self._is_selected(location, split)
            ]
        else:
            locations = [episode.location for episode in self._episodes(split, None)]
        return [numbers[location] for location in locations]

    @override
    def list_files(self, split: str | None = None) -> list[EpisodeFile]:
        files = self._reader.list_files(self._get_source_split(split))
        if not files:
            return []
        paths = {
            _get_file_path(location)
            for location in self._catalog.numbers
            if self._is_selected(location, split)
        }
        return [file._replace(split=split) for file in files if file.path in paths]

    @override
    def read_files(
        self, files: Sequence[EpisodeFile], rng: np.random.Generator | None = None
    ) -> Iterable[Episode]:
        episodes = self._reader.read_files(files, rng)
        return (
            episode for episode in episodes if self._is_selected(episode.location, files[0].split)
        )

    @override
    def _episodes(self, split: str | None, rng: np.random.Generator | None) -> Iterable[Episode]:
        if self._reader.list_files():
            return self.read_files(self.list_files(split), rng)
        episodes = self._reader._episodes(self._get_source_split(split), rng)
        selected = (episode for episode in episodes if self._is_selected(episode.location, split))
        return list(selected) if isinstance(episodes, Sequence) else selected

    def _get_source_split(self, split: str | None) -> str | None:
        if self._held_out is None:
            return split
        return self.source_split if split == _TRAINING_SPLIT else None

    def _is_selected(self, location: str, split: str | None) -> bool:
        if location in self._excluded:
            return False
        if self._held_out is not None:
            if location in self._held_out:
                return split != _TRAINING_SPLIT
            if split == _VALIDATION_SPLIT:
                return False
        elif split is not None and split == self.validation_split:
            return True
        return self._included is None or location in self._included

    def _resolve_required(self, parameter: str, episodes: EpisodeList | None) -> set[str] | None:
        if episodes is None:
            return None
        if not (entries := _list_entries(episodes)):
            raise T2RError(f"{parameter} is empty. Pass None to leave it unset.")
        return self._catalog.resolve_entries(parameter, entries)


class _Catalog:
    """The number and the names of each episode of a reader.

    Attributes:
        numbers: By location. An episode with random access has its `index` as its number. The
            episodes of sequential files are counted, beginning with the training split.
    """

    def __init__(self, reader: EpisodeReader, excluded_entries: Sequence[int | str]) -> None:
        self._path = reader.path
        if reader.list_files():
            locations = _list_file_locations(reader, excluded_entries)
            self.numbers = {location: number for number, location in enumerate(locations)}
        else:
            episodes = reader._episodes(None, None)
            self.numbers = {episode.location: episode.index for episode in episodes}
        self._locations = {number: location for location, number in self.numbers.items()}
        self._locations_by_name = collections.defaultdict(list)
        self._locations_by_suffix = collections.defaultdict(list)
        for location in self.numbers:
            name = get_relative_name(self._path, location)
            file, separator, suffix = name.partition(", ")
            for alias in {name, location, file, posixpath.basename(file)}:
                self._locations_by_name[alias].append(location)
            if separator:
                self._locations_by_suffix[suffix].append(location)
            elif match := re.search(r"(\d+)(\.\w+)?$", name):
                self._locations_by_suffix[str(int(match[1]))].append(location)

    def resolve_entries(self, parameter: str, entries: Sequence[int | str]) -> set[str]:
        """Returns the locations that `entries` denote. Each entry must denote at least one."""
        locations = set()
        for entry in entries:
            if not (matches := self._resolve_entry(entry, parameter)):
                names = [get_relative_name(self._path, location) for location in self.numbers]
                raise T2RError(
                    f"{parameter} has {entry!r}, but {self._path} has no such episode. Its numbers "
                    f"are {min(self._locations, default=0)} to {max(self._locations, default=0)}. "
                    f"{format_suggestion(str(entry), names)}"
                )
            locations.update(matches)
        return locations

    def _resolve_entry(self, entry: int | str, parameter: str) -> list[str]:
        if isinstance(entry, int):
            matches = [self._locations[entry]] if entry in self._locations else []
            named_matches = self._locations_by_suffix.get(str(entry), [])
            if matches and named_matches and matches[0] not in named_matches:
                self._reject_ambiguity(parameter, entry, [*matches, *named_matches])
            return matches
        if match := re.fullmatch(r"(\d*):(\d*)", entry):
            start, stop = int(match[1] or 0), float(match[2] or "inf")
            return [location for location, number in self.numbers.items() if start <= number < stop]
        if entry in self._locations_by_name:
            return self._locations_by_name[entry]
        if len(matches := self._locations_by_suffix.get(entry, [])) > 1:
            self._reject_ambiguity(parameter, entry, matches)
        return matches

    def _reject_ambiguity(self, parameter: str, entry: int | str, locations: list[str]) -> None:
        first, second = (get_relative_name(self._path, location) for location in locations[:2])
        raise T2RError(
            f"{parameter} has {entry!r}, which could mean '{first}' or '{second}' in {self._path}. "
            "Use one of those names."
        )


def _list_file_locations(reader: EpisodeReader, excluded_entries: Sequence[int | str]) -> list[str]:
    files = {file.path: file for file in reader.list_files(reader.training_split)}
    files |= {file.path: file for file in reader.list_files()}
    locations = []
    for file in files.values():
        try:
            episode_count = reader.count_episodes(file)
        except T2RError:
            names = {get_relative_name(reader.path, file.path), posixpath.basename(file.path)}
            if names.isdisjoint(excluded_entries):
                raise
            episode_count = 1
        locations += [f"{file.path}, episode {index}" for index in range(episode_count)]
    return locations


def _get_file_path(location: str) -> str:
    return location.rpartition(", episode ")[0]


def _list_entries(episodes: EpisodeList | None) -> list[int | str]:
    if episodes is None:
        return []
    if isinstance(episodes, range) and episodes.step == 1:
        return [f"{episodes.start}:{episodes.stop}"]
    entries: list[int | str] = []
    for entry in [episodes] if isinstance(episodes, int | str) else episodes:
        if isinstance(entry, str):
            entries.append(int(entry) if entry.strip().isdecimal() else entry.strip())
        elif hasattr(entry, "__index__"):
            entries.append(operator.index(entry))
        else:
            raise T2RError(f"An episode must be a number, a range or a name, not {entry!r}.")
    return entries
