"""Summarizes the content of an episode dataset, without a model's specs."""

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from typing import override

import numpy as np
import tensorflow as tf

from t2r.episodes import Episode, EpisodeReader, Selection, is_image_shape
from t2r.episodes.columns import Column
from t2r.episodes.verification import find_read_errors
from t2r.errors import T2RError, raise_problems
from t2r.progress import create_progress_bar
from t2r.records.feature_summary import SAMPLE_IMAGE_COUNT, FeatureSummary
from t2r.records.inspection import Inspection

_VALUE_CHUNK_SIZE = 2**22
_MAX_BUFFERED_VALUES = 2**15


@dataclasses.dataclass
class EpisodeInspection(Inspection):
    """The summary of an episode dataset. Its `specs` describe one step.

    Attributes:
        reader: The dataset.
        episode_lengths: The step count of each inspected episode.
        read_errors: An error message for each key that cannot be read in any episode.
        episode_errors: The error messages of the other keys, in the episodes where they fail.
    """

    reader: EpisodeReader
    episode_lengths: list[int]
    read_errors: dict[str, str]
    episode_errors: list[str]

    @override
    def to_json(self) -> dict[str, object]:
        features = {}
        for key, spec in self.specs.items():
            summary = self.features[key].to_json(1, spec)
            default_encoding = "text" if spec.dtype == tf.string else "array"
            features[key] = {
                "type": spec.dtype.name,
                "shape": summary["shape"],
                "encoding": spec.data_format or default_encoding,
                "range": summary["range"],
                "not_finite": summary["not_finite"],
                "dimension_names": spec.dimension_names,
                "units": spec.units,
            }
        return {
            "format": self.reader.format,
            "episodes": len(self.episode_lengths),
            "steps": sum(self.episode_lengths),
            "episode_length": [min(self.episode_lengths), max(self.episode_lengths)],
            "splits": list(self.reader.splits),
            "frame_rate": self.reader.frame_rate,
            "boundaries": self.reader.boundary_rule or None,
            "omissions": dict(self.reader.omissions),
            "features": features,
            "episode_errors": self.episode_errors,
            "unreadable": self.read_errors,
        }


def inspect_episodes(reader: EpisodeReader, max_episodes: int | None = None) -> EpisodeInspection:
    """Summarizes the training split, or all episodes, and verifies the files of validation too.

    It reads all numeric values, a few images, and the first and last step of other keys.

    Raises:
        T2RError: No key is readable.
    """
    selection = Selection(reader, reader.training_split)
    columns, errors = selection.find_readable_columns()
    if errors and isinstance(episodes := selection.episodes(), Sequence):
        for key in list(errors):  # The first episode may be the only unreadable one.
            with contextlib.suppress(T2RError):
                columns[key] = Column(reader, key, episodes[len(episodes) // 2])
                del errors[key]
    if not columns:
        raise_problems(f"No key of {reader.path} is readable", errors.values())
    summaries = {key: FeatureSummary(key, is_sequence=False) for key in columns}
    buffers = {key: _NumberBuffer(summary) for key, summary in summaries.items()}
    lengths: list[int] = []
    errors_by_key: dict[str, list[str]] = {key: [] for key in columns}
    with create_progress_bar("Reading", "episodes") as progress_bar:
        for episode in itertools.islice(selection.episodes(), max_episodes):
            needs_image = len(lengths) < SAMPLE_IMAGE_COUNT
            for key, column in columns.items():
                try:
                    _update_summary(buffers[key], column, episode, needs_image)
                except T2RError as error:
                    errors_by_key[key].append(str(error))
            lengths.append(episode.length)
            progress_bar.update()
    for buffer in buffers.values():
        buffer.flush_values()
    episode_errors = [error for key_errors in errors_by_key.values() for error in key_errors]
    if reader.validation_split:
        validation_episodes = Selection(reader, reader.validation_split).episodes()
        for episode in itertools.islice(validation_episodes, max_episodes):
            episode_errors += find_read_errors(episode, columns.values())
    specs = {key: column.spec for key, column in columns.items()}
    return EpisodeInspection(
        {}, len(lengths), summaries, specs, reader, lengths, errors, episode_errors
    )


class _NumberBuffer:
    """Adds the values of many short episodes to `summary` in one call."""

    def __init__(self, summary: FeatureSummary) -> None:
        self.summary = summary
        self._arrays: list[np.ndarray] = []
        self._value_count = 0

    def add_values(self, values: np.ndarray) -> None:
        self._arrays.append(values.ravel())
        self._value_count += values.size
        if self._value_count >= _MAX_BUFFERED_VALUES:
            self.flush_values()

    def flush_values(self) -> None:
        if self._arrays:
            values = np.concatenate(self._arrays)
            self.summary.add_numbers(values.astype(int) if values.dtype == bool else values)
        self._arrays, self._value_count = [], 0


def _update_summary(
    buffer: _NumberBuffer, column: Column, episode: Episode, needs_image: bool
) -> None:
    spec, summary = column.spec.array_spec, buffer.summary
    has_pixels = spec.dtype in ("uint8", "uint16") and is_image_shape(column.spec)
    if has_pixels or spec.dtype == "string":
        if errors := find_read_errors(episode, [column]):
            raise T2RError(errors[0])
        if has_pixels and needs_image:
            middle_step = episode.length // 2
            [image] = column.read(episode, middle_step, middle_step + 1)
            file = image if column.is_encoded else tf.io.encode_png(image).numpy()
            summary.sample = np.append(summary.sample.astype(object), np.array([file], object))
    elif not column.is_encoded:
        length = episode.length - column.is_short(episode)
        chunk_steps = _VALUE_CHUNK_SIZE // (column.value_count + 1) + 1
        for start in range(0, length, chunk_steps):
            buffer.add_values(column.read(episode, start, min(start + chunk_steps, length)))
