"""Reads episodes from TFRecords: one SequenceExample per episode, or one tf.Example per step."""

import dataclasses
import functools
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, override

import numpy as np
import tensorflow as tf

from t2r.episodes.reader import Dimensions, Episode, EpisodeFile
from t2r.episodes.record_annotations import ANNOTATION_NAMES, read_annotations
from t2r.episodes.rlds_steps import (
    INVALID_EPISODE_KEYS,
    INVALID_EPISODE_OMISSIONS,
    find_transition_keys,
    log_invalid_episode,
)
from t2r.episodes.shards import ShardedReader
from t2r.episodes.step_arrays import infer_episode_length, repeat_for_steps, validate_row_count
from t2r.errors import T2RError, wrap_errors
from t2r.graphs.assertions import GRAPH_ERRORS
from t2r.graphs.error_tags import get_error_message
from t2r.io.file_patterns import find_files
from t2r.records.codec import NOT_AN_EXAMPLE, decode_features
from t2r.records.fields import Field
from t2r.records.files import read_records
from t2r.records.inspection import inspect_records
from t2r.records.iteration import chunk_rows
from t2r.records.parser import parse_fields
from t2r.records.validator import RecordValidator
from t2r.records.writer import list_splits

_SAMPLE_RECORD_COUNT = 16
_EPISODE_OVERHEAD_BYTES = 2**12  # Keeps chunks short, since each is padded to its longest episode.
# For each key that marks the first step of an episode, its truth value at that step.
_FIRST_STEP_MARKERS = {"is_first": True, "step_type": False}
# For each key that marks a step without an action, its value there. 2 is TF-Agents' LAST.
LAST_STEP_MARKERS = {"is_last": 1, "step_type": 2}
_LOGGED_FILE_NAME = re.compile(r"\d{20}-[0-9a-f]{8}\.tfrecord")  # A file of an EpisodeLog.


class _SequenceRecord(NamedTuple):
    """A SequenceExample, and its row in the chunk of records that is parsed in one call."""

    record: bytes
    row_index: int
    parse_chunk: Callable[[str], np.ndarray | None]
    sequence_lengths: dict[str, int]
    episode_length: int


class RecordEpisodeReader(ShardedReader):
    """Reads records with the specs that a RecordWriter stored, or else with inferred specs.

    Args:
        patterns: A RecordWriter's directory, or file patterns.
        include_failed: Whether to read the episodes that are flagged `invalid`, as in RLDS.
    """

    format = "records"

    def __init__(self, patterns: str, include_failed: bool = False) -> None:
        splits = list_splits(patterns)
        paths_by_split = {name: find_files(split.directory) for name, split in splits.items()}
        paths_by_split = paths_by_split or {"": find_files(patterns)}
        first_path = next(iter(paths_by_split.values()))[0]
        specs = inspect_records([first_path], _SAMPLE_RECORD_COUNT).specs
        self._specs = {key: spec for key, spec in specs.items() if key not in ANNOTATION_NAMES}
        self._parsers: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {}
        self._has_sequences = any(spec.is_sequence for spec in self._specs.values())
        self._marker_key = next((key for key in _FIRST_STEP_MARKERS if key in self._specs), "")
        if not self._has_sequences and not self._marker_key:
            raise T2RError(
                f"The records in {patterns} are not episodes: they have neither sequences nor "
                f"{' or '.join(_FIRST_STEP_MARKERS)}. Read them with a DefaultRecordInputGenerator."
            )
        self._transition_keys = find_transition_keys(
            key for key, spec in specs.items() if spec.is_sequence or not self._has_sequences
        )
        is_rlds = specs.keys() >= {"is_first", "is_last"}
        self._last_marker_key = "is_last" if is_rlds else "step_type"
        self._invalid_flags = [
            key for key in INVALID_EPISODE_KEYS if key in specs and is_rlds and not include_failed
        ]
        if self._invalid_flags:
            self.omissions = INVALID_EPISODE_OMISSIONS
        self.frame_rate = next(filter(None, (spec.frame_rate for spec in specs.values())), None)
        self.dimensions = {
            key: Dimensions(spec.dimension_names, spec.units)
            for key, spec in specs.items()
            if spec.dimension_names or spec.units
        }
        overlapping_splits = [name for name, split in splits.items() if split.is_overlapping]
        super().__init__(patterns, list(self._specs), paths_by_split, overlapping_splits)

    def read_paths(self, paths: Sequence[str]) -> Iterator[Episode]:
        """Yields the episodes of any files with this dataset's specs, such as newly added files."""
        read_episodes = self._read_sequences if self._has_sequences else self._read_step_records
        for episode in read_episodes(paths):
            if any(self._has_flag(episode, key, 1, start=0) for key in self._invalid_flags):
                log_invalid_episode(episode.location)
            else:
                yield episode

    @override
    def count_episodes(self, file: EpisodeFile) -> int:
        read_items = read_records if self._has_sequences else self._group_step_records
        return sum(1 for _ in read_items(file.path))

    @override
    def _read_file(self, path: str) -> Iterator[Episode]:
        return self.read_paths([path])

    def _read_step_records(self, paths: Sequence[str]) -> Iterator[Episode]:
        for path in paths:
            for index, records in enumerate(self._group_step_records(path)):
                fetch_steps = functools.partial(self._fetch_step_records, records)
                location, size = f"{path}, episode {index}", sum(map(len, records))
                episode = Episode(index, location, len(records), fetch_steps, size)
                yield self._mark_last_step(episode, path)

    def _read_sequences(self, paths: Sequence[str]) -> Iterator[Episode]:
        rows = ((path, *row) for path in paths for row in enumerate(read_records(path)))
        for chunk in chunk_rows(rows, lambda row: len(row[2]) + _EPISODE_OVERHEAD_BYTES):
            records = [record for _, _, record in chunk]
            parse_chunk = functools.cache(functools.partial(self._try_parse_key, records))
            for row_index, (path, index, record) in enumerate(chunk):
                location = f"{path}, episode {index}"
                if (features := decode_features(record)) is None:
                    raise T2RError(f"{location} cannot be read: {NOT_AN_EXAMPLE}")
                with wrap_errors(location):
                    annotations = read_annotations(features)
                lengths = features.get_sequence_lengths()
                length = annotations.length if annotations else infer_episode_length(lengths)
                sequence = _SequenceRecord(record, row_index, parse_chunk, lengths, length)
                episode = Episode(
                    index,
                    location,
                    length,
                    functools.partial(self._fetch_sequence, sequence),
                    len(record),
                    final_keys=[key for key, count in lengths.items() if count == length + 1],
                    invalid_last_keys=annotations.invalid_last_keys if annotations else (),
                )
                yield episode if annotations else self._mark_last_step(episode, path)

    def _mark_last_step(self, episode: Episode, path: str) -> Episode:
        """Sets `invalid_last_keys` if the last step stores only the final observation."""
        key = self._last_marker_key
        # The layout of `t2r collect` always ends with such a step, and has no marker for it.
        is_collected = "is_terminal" in self._specs and _LOGGED_FILE_NAME.fullmatch(
            posixpath.basename(path)
        )
        if is_collected or self._has_flag(episode, key, LAST_STEP_MARKERS[key], episode.length - 1):
            return dataclasses.replace(episode, invalid_last_keys=self._transition_keys)
        return episode

    def _has_flag(self, episode: Episode, key: str, value: int, start: int) -> bool:
        """Returns whether `key` is `value` at every step from `start`. The key may be absent."""
        if key not in self._specs or not episode.length:
            return False
        try:
            rows = episode.read(key, start)
        except T2RError:
            return False
        # TF-Agents stores an integer as little-endian bytes, so a row may have several elements.
        return bool(np.all(rows.reshape(len(rows), -1)[:, 0] == value))

    def _group_step_records(self, path: str) -> Iterator[list[bytes]]:
        """Yields the records of each episode in a file that has one record per step."""
        key = self._marker_key
        records: list[bytes] = []
        for record in read_records(path):
            is_first_step = self._parse_key([record], key).any() == _FIRST_STEP_MARKERS[key]
            if not is_first_step and not records:
                raise T2RError(f"{path} starts in the middle of an episode, according to '{key}'.")
            if is_first_step and records:
                yield records
                records = []
            records.append(record)
        yield records

    def _fetch_step_records(self, records: list[bytes], key: str, steps: slice) -> np.ndarray:
        return self._parse_key(records[steps], key)

    def _fetch_sequence(self, sequence: _SequenceRecord, key: str, steps: slice) -> np.ndarray:
        if (chunk_values := sequence.parse_chunk(key)) is None:
            values = self._parse_key([sequence.record], key)[0, ...]
        else:
            values = chunk_values[sequence.row_index, ...]
        if not self._specs[key].is_sequence:
            return repeat_for_steps(values, steps)
        validate_row_count(sequence.sequence_lengths.get(key, 0), sequence.episode_length)
        return values[steps].copy()

    def _try_parse_key(self, records: list[bytes], key: str) -> np.ndarray | None:
        """Returns None on failure. Each record is then parsed separately, to locate the error."""
        try:
            return self._parse_key(records, key)
        except ValueError:
            return None

    def _parse_key(self, records: list[bytes], key: str) -> np.ndarray:
        spec = self._specs[key]
        if spec.is_varlen:
            raise ValueError("its size varies between steps")
        # A step without a value must be an error, and not zero padding.
        field = Field(key, spec.from_spec(spec, is_optional=False))

        def parse_batch(batch: tf.Tensor) -> tf.Tensor:
            values = parse_fields([field], batch)[key]
            return values.contents if spec.is_image else values

        if key not in self._parsers:
            function = tf.function(parse_batch, [tf.TensorSpec([None], tf.string)], autograph=False)
            self._parsers[key] = function.get_concrete_function()
        try:
            return self._parsers[key](tf.constant(records)).numpy()
        except GRAPH_ERRORS as error:
            problems = RecordValidator([field], "the first record").find_problems(records)
            reason = next((problem for _, problem in problems), get_error_message(error))
            raise ValueError(reason) from None
