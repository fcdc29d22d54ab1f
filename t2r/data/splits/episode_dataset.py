"""Describes an episode dataset for a checkpoint, and recognizes it after it is moved or edited."""

import contextlib
import dataclasses
import itertools
import json
import posixpath
import zlib
from collections.abc import Iterable, Sequence

from t2r.data.splits.source import DatasetDescription
from t2r.episodes import Episode, Selection, is_image_shape
from t2r.episodes.columns import Column, UnknownKeyError
from t2r.episodes.holdout import Holdout
from t2r.episodes.paths import get_relative_name, resolve_path
from t2r.episodes.subset import SubsetReader
from t2r.errors import T2RError
from t2r.io import filesystem

_SAMPLE_SIZE = 16
_MAX_PINNED_FINGERPRINTS = 32
_FINGERPRINT_STEPS = 256


class EpisodeDataset:
    """The entire split of `selection`, with fingerprints over the columns in `column_names`."""

    def __init__(self, selection: Selection, column_names: Iterable[str]) -> None:
        self._selection = dataclasses.replace(selection, holdout=None)
        self.path = selection.reader.path
        reader = selection.reader
        self._split = selection.split
        self._numbers: set[int] | None = None  # None is the entire split.
        subset_description = ""
        if isinstance(reader, SubsetReader):
            self._numbers = set(reader.list_numbers(selection.split))
            self._split = reader.source_split if reader.has_eval_episodes else selection.split
            subset_description = reader.description and f"#{selection.split}{reader.description}"
        self.location = self._format_location(self.path)
        self.subset_location = self.location + subset_description
        self._rename_json = json.dumps(dict(selection.rename), sort_keys=True)
        self._file_sizes = {
            get_relative_name(self.path, file.path): file.size
            for file in selection.reader.list_files(selection.split)
        }
        self._columns: list[Column] = []
        for name in column_names:
            with contextlib.suppress(UnknownKeyError):  # The input pipeline reports it.
                self._columns.append(self._selection.create_column(name))

    def apply_holdout(self, holdout: Holdout | None, is_held_out: bool) -> Selection:
        """Returns the selection of the held-out episodes, or of the remaining episodes."""
        return dataclasses.replace(self._selection, holdout=holdout, is_held_out=is_held_out)

    def compute_fingerprint(self, episode: Episode) -> int:
        """Hashes the length, the first steps of each vector, and the first frame of each image."""
        checksum = episode.length
        for column in self._columns:
            values = column.read(
                episode, 0, 1 if is_image_shape(column.spec) else _FINGERPRINT_STEPS
            )
            data = b"".join(values.flat) if values.dtype.hasobject else values.tobytes()
            checksum = zlib.crc32(data, checksum)
        return checksum

    def is_disjoint_from(self, other: DatasetDescription) -> bool:
        """Returns whether `other` is a subset of the same files that has none of these episodes."""
        if self._numbers is None or self.location not in other["locations"]:
            return False
        return "number_ranges" in other and self._numbers.isdisjoint(_expand_ranges(other))

    def find_match(
        self, datasets: Sequence[DatasetDescription], compare_samples: bool
    ) -> DatasetDescription | None:
        """Returns the stored dataset that this dataset equals, is a subset of, or is a copy of.

        Raises:
            T2RError: A dataset matches, but its `rename` or its held-out episodes have changed.
        """
        match = next((other for other in datasets if self.location in other["locations"]), None)
        if match is None and compare_samples:
            match = next(filter(self._has_overlap, datasets), None)
        if match and match.get("rename", self._rename_json) != self._rename_json:
            raise T2RError(
                f"The run reads {self.path} with rename={match['rename']}, not "
                f"{self._rename_json}. Restore that value, or use a new model_dir with "
                "warm_start_from."
            )
        if match and "fingerprints" in match:
            self._verify_holdout(match)
        return match

    def create_description(
        self, fraction: float, stored_description: DatasetDescription | None
    ) -> DatasetDescription:
        """Describes the dataset with the holdout of `stored_description`, or with a new holdout."""
        episodes = self._selection.episodes()
        sample = self._select_sample()
        description = DatasetDescription(
            locations=[self.location],
            sample=list(map(self.compute_fingerprint, sample)),
            size=len(episodes)
            if isinstance(episodes, Sequence)
            else self._selection.reader.file_bytes,
            sample_names=list(map(self._get_name, sample)),
            rename=self._rename_json,
        )
        has_trained_on_all = stored_description and "number_ranges" not in stored_description
        if self._numbers is not None and not has_trained_on_all:
            numbers = self._numbers.union(_expand_ranges(stored_description or description))
            description["number_ranges"] = _compress_to_ranges(numbers)
        if stored_description and "fingerprints" in stored_description:
            stored_description = stored_description.copy()
            stored_description.pop("number_ranges", None)
            return stored_description | description
        if not fraction:
            return description
        if self._file_sizes:
            description["file_names"] = list(self._file_sizes)
        else:
            holdout_episodes = self.apply_holdout(Holdout(fraction), True).episodes()
            description["episode_names"] = list(map(self._get_name, holdout_episodes))
        description["fingerprints"] = self._compute_holdout_fingerprints(description)
        return description

    def _format_location(self, path: str) -> str:
        return f"{resolve_path(path)}#{self._split or ''}"

    def _get_name(self, episode: Episode) -> str:
        return get_relative_name(self.path, episode.location)

    def _has_overlap(self, other: DatasetDescription) -> bool:
        parent_location = self._format_location(posixpath.dirname(self.path))
        if parent_location in other["locations"] and not filesystem.is_directory(self.path):
            return True  # A file or a glob in the other dataset's directory.
        episodes = self._selection.episodes()
        candidates = self._select_sample()
        if isinstance(episodes, Sequence):
            names = set(other.get("sample_names", ()))
            candidates[:0] = [episode for episode in episodes if self._get_name(episode) in names]
        return not set(other["sample"]).isdisjoint(map(self.compute_fingerprint, candidates))

    def _select_sample(self) -> list[Episode]:
        """Returns evenly spaced episodes, or the first episodes of a sequential format."""
        episodes = self._selection.episodes()
        if isinstance(episodes, Sequence):
            return list(episodes[:: len(episodes) // _SAMPLE_SIZE + 1])
        return list(itertools.islice(episodes, _SAMPLE_SIZE))

    def _verify_holdout(self, description: DatasetDescription) -> None:
        """Raises if a name in the stored holdout now refers to different data."""
        expected = description["fingerprints"]
        actual = self._compute_holdout_fingerprints(description)
        changed_names = [
            name for name in expected if name in actual and actual[name] != expected[name]
        ]
        if changed_names or not actual:
            problem = f"'{changed_names[0]}' has changed" if changed_names else "all are missing"
            raise T2RError(
                f"{self.path} is this run's training data, but lacks its held-out episodes: "
                f"{problem}. Restore the dataset, or use a new model_dir."
            )

    def _compute_holdout_fingerprints(self, description: DatasetDescription) -> dict[str, int]:
        if self._file_sizes:
            names = description.get("file_names", ())
            return {name: self._file_sizes[name] for name in names if name in self._file_sizes}
        holdout = Holdout(episode_names=description.get("episode_names", ()))
        episodes = self.apply_holdout(holdout, True).episodes()
        return {
            self._get_name(episode): self.compute_fingerprint(episode)
            for episode in itertools.islice(episodes, _MAX_PINNED_FINGERPRINTS)
        }


def _expand_ranges(description: DatasetDescription) -> Iterable[int]:
    ranges = description.get("number_ranges", ())
    return itertools.chain.from_iterable(itertools.starmap(range, ranges))


def _compress_to_ranges(numbers: set[int]) -> list[list[int]]:
    starts = sorted(number for number in numbers if number - 1 not in numbers)
    stops = sorted(number + 1 for number in numbers if number + 1 not in numbers)
    return [[start, stop] for start, stop in zip(starts, stops, strict=True)]
