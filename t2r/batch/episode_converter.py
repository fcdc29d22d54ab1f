"""Encodes episodes of any format as one SequenceExample each."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from t2r.batch.conversion_splits import plan_splits
from t2r.episodes import Episode, create_sequence_spec, open_episodes
from t2r.episodes.columns import Column
from t2r.episodes.record_annotations import Annotations, add_annotations
from t2r.episodes.records import LAST_STEP_MARKERS
from t2r.episodes.selection import Units
from t2r.errors import T2RError, raise_problems
from t2r.io.filesystem import PathLike
from t2r.records.codec import append_sequences
from t2r.records.encoder import RecordEncoder
from t2r.records.files import MAX_RECORD_BYTES
from t2r.schema.auxiliary_keys import Auxiliary
from t2r.specs import ExtendedTensorSpec

_READ_CHUNK_BYTES = 2**28
_MAX_VECTORIZED_STEP_VALUES = 1024  # For a larger step, the Python work per step is negligible.
_EXACT_IMAGE_NAME = re.compile("(?i)depth|disparity|segment|mask")  # Pixels that are not colors.


class EpisodeRecord(NamedTuple):
    """One episode as a serialized SequenceExample, with its output split and its step count."""

    split: str
    steps: int
    record: bytes


class EpisodeConverter:
    """Derives the specs of a dataset's records, and encodes its episodes. It writes no files.

    Args:
        path: The dataset.
        keys: The keys to keep. The default is all keys, except those that have no file at all.
        split: One stored split, which keeps its name. The default is all episodes and splits.
        image_format: For color images that are not encoded already: 'png' is lossless, and 'jpeg'
            is much smaller.
        read_options: The keyword arguments of `open_episodes`.

    Attributes:
        specs: The specs of the records.
        selections: The episodes, by output split.
        overlapping_splits: The output splits that contain only copies of other splits' episodes.

    Raises:
        T2RError: A key is unreadable.
    """

    def __init__(
        self,
        path: PathLike,
        keys: Sequence[str] | None,
        split: str | None,
        image_format: str,
        read_options: Mapping[str, object] | None = None,
    ) -> None:
        if image_format not in ("png", "jpeg"):
            raise T2RError(f"image_format must be 'png' or 'jpeg', got {image_format!r}.")
        self._reader = open_episodes(path, **read_options or {})
        self.selections, self.overlapping_splits, self._omissions = plan_splits(self._reader, split)
        selection = next(iter(self.selections.values()))
        if keys:
            columns = {key: selection.create_column(key) for key in keys}
        else:
            columns, errors = selection.find_readable_columns()
            self._reject_unreadable_keys(errors, columns)
            self._omissions |= errors
        self._columns = {_create_spec_key(key, columns): column for key, column in columns.items()}
        self.specs = {
            key: _create_spec(column, image_format) for key, column in self._columns.items()
        }
        self._vectorized_keys = {key for key, spec in self.specs.items() if _is_vectorized(spec)}
        self._encoder = RecordEncoder(
            {key: spec for key, spec in self.specs.items() if key not in self._vectorized_keys}
        )
        self._units: dict[str, Units] = {}
        self._has_markers = any(column.name in LAST_STEP_MARKERS for column in columns.values())

    @property
    def omissions(self) -> dict[str, str]:
        """The reason for each key, split or other stored item that is not converted."""
        return {**self._reader.omissions, **self._omissions}

    def encode_partition(self, split: str, partition: slice) -> Iterator[EpisodeRecord]:
        """Yields the record of each episode in one partition of the output split `split`."""
        selection = self.selections[split]
        if split not in self._units:  # Listing them for each partition would take quadratic time.
            self._units[split] = selection.list_units()
        units = self._units[split]
        for episode in selection.read_units(units[partition]) if units else selection.episodes():
            yield EpisodeRecord(split, episode.length, self._encode_episode(episode))

    def _encode_episode(self, episode: Episode) -> bytes:
        lazy_steps, arrays, invalid_last_keys = {}, {}, []
        has_final_step = False
        for key, column in self._columns.items():
            stored_keys = column.stored_keys
            steps = _LazySteps(column, episode, stored_keys.issubset(episode.final_keys))
            has_final_step |= steps.has_final_step
            if not stored_keys.isdisjoint(episode.invalid_last_keys):
                invalid_last_keys.append(column.name)
            if key in self._vectorized_keys:
                arrays[column.name] = np.concatenate(list(steps.read_chunks()))
            else:
                lazy_steps[key] = steps
        heading = f"{episode.location} cannot be converted"
        record = append_sequences(self._encoder.encode(lazy_steps, heading), arrays)
        # With a marker key, the reader of the records would otherwise infer the invalid keys.
        if has_final_step or invalid_last_keys or self._has_markers:
            record = add_annotations(record, Annotations(episode.length, invalid_last_keys))
        if len(record) > MAX_RECORD_BYTES:
            raise T2RError(
                f"{heading}: it has {len(record):,} bytes, and the limit is {MAX_RECORD_BYTES:,}."
            )
        return record

    def _reject_unreadable_keys(self, errors: Mapping[str, str], readable: Collection[str]) -> None:
        if not readable:
            raise_problems(f"No key of {self._reader.path} is readable", errors.values())
        raise_problems(
            f"{self._reader.path} has unreadable keys. To convert the others, pass "
            f"--keys='{','.join(readable)}'",
            [message for key, message in errors.items() if not self._lacks_all_files(key)],
        )

    def _lacks_all_files(self, key: str) -> bool:
        return all(
            _lacks_file(episode, key)
            for selection in self.selections.values()
            for episode in selection.episodes()
        )


@dataclasses.dataclass(frozen=True)
class _LazySteps:
    """The steps of one column of an episode, which are read in chunks during iteration."""

    column: Column
    episode: Episode
    has_final_step: bool

    def __len__(self) -> int:
        return self.episode.length + self.has_final_step

    def __iter__(self) -> Iterator[object]:
        for chunk in self.read_chunks():
            yield from chunk

    def read_chunks(self) -> Iterator[np.ndarray]:
        length = self.episode.length
        chunk_size = _READ_CHUNK_BYTES // (4 * self.column.spec.shape.num_elements() + 1) + 1
        for start in range(0, length, chunk_size):
            yield self.column.read(self.episode, start, start + chunk_size)
        if self.has_final_step:
            extended_episode = dataclasses.replace(self.episode, length=length + 1)
            yield self.column.read(extended_episode, length, length + 1)


def _lacks_file(episode: Episode, key: str) -> bool:
    try:
        episode.read(key, 0, 1)
    except T2RError as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, FileNotFoundError):
            cause = cause.__cause__
        return cause is not None
    return False


def _is_vectorized(spec: ExtendedTensorSpec) -> bool:
    """Returns whether `append_sequences` stores the steps of `spec` as a RecordEncoder would."""
    if spec.dtype == tf.string:
        return spec.shape.rank == 0
    return not spec.is_image and 0 < spec.shape.num_elements() <= _MAX_VECTORIZED_STEP_VALUES


def _create_spec(column: Column, image_format: str) -> ExtendedTensorSpec:
    image_format = "png" if _EXACT_IMAGE_NAME.search(column.name) else image_format
    spec = create_sequence_spec(column.spec, image_format)
    return spec.from_spec(spec, name=column.name)


def _create_spec_key(name: str, names: Collection[str]) -> str:
    """Appends '_' if `name` is a parent path or the length key of another name.

    The records keep the original name.
    """
    is_parent = any(other_name.startswith(f"{name}/") for other_name in names)
    is_length_key = Auxiliary.LENGTH.parse_owner_key(name) in names
    return f"{name}_" if is_parent or is_length_key else name
