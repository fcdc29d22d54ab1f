"""Reads RLDS and other TensorFlow Datasets directories from their metadata, without TFDS."""

import functools
import json
import posixpath
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import override

import numpy as np
from absl import logging

from t2r.episodes.limits import MAX_EPISODES, MAX_KEYS, validate_count
from t2r.episodes.paths import sort_naturally
from t2r.episodes.reader import Episode, EpisodeFile
from t2r.episodes.rlds_steps import (
    INVALID_EPISODE_KEYS,
    INVALID_EPISODE_OMISSIONS,
    find_transition_keys,
    log_invalid_episode,
)
from t2r.episodes.shards import ShardedReader
from t2r.episodes.step_arrays import repeat_for_steps
from t2r.episodes.tfds_features import STEPS_PREFIX, TfdsFeature, flatten_features
from t2r.errors import T2RError, wrap_errors
from t2r.io import filesystem
from t2r.records.codec import NOT_AN_EXAMPLE, DecodedRecord, decode_features
from t2r.records.files import read_records

_DEFAULT_FILE_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_VERSION = re.compile(r"\d+\.\d+\.\d+")


class RldsReader(ShardedReader):
    """Reads each record as one episode. Features outside `steps` are repeated for every step.

    Such a feature gets the prefix 'episode/' if a step has a feature of the same name.

    Args:
        directory: The directory that contains features.json.
        include_failed: Whether to read the episodes that are flagged `invalid`.
    """

    format = "RLDS"

    def __init__(self, directory: str, include_failed: bool = False) -> None:
        self._features = _assign_keys(_read_features(directory))
        step_keys = [key for key, feature in self._features.items() if feature.is_per_step]
        self._transition_keys = find_transition_keys(step_keys)
        self._step_features = [
            self._features[key] for key in step_keys if not self._features[key].problem
        ]
        self._length_feature: TfdsFeature | None = None
        names = {feature.name for feature in self._features.values()}
        self._invalid_flags = set() if include_failed else names.intersection(INVALID_EPISODE_KEYS)
        if self._invalid_flags:
            self.omissions = INVALID_EPISODE_OMISSIONS
        shards_by_split = _list_shards(directory)
        self._record_counts = {
            path: count for shards in shards_by_split.values() for path, count in shards.items()
        }
        paths_by_split = {split: list(shards) for split, shards in shards_by_split.items()}
        super().__init__(directory, sorted(self._features), paths_by_split)

    @override
    def count_episodes(self, file: EpisodeFile) -> int:
        return self._record_counts[file.path]

    @override
    def _read_file(self, path: str) -> Iterator[Episode]:
        record_count = 0
        for index, record in enumerate(read_records(path)):
            record_count += 1
            location = f"{path}, episode {index}"
            with wrap_errors(location):
                if (example := decode_features(record)) is None:
                    raise ValueError(NOT_AN_EXAMPLE)
                if any(_get_last_flag(example, name) for name in self._invalid_flags):
                    log_invalid_episode(location)
                    continue
                length = self._count_steps(example) if self._step_features else 1
            is_last = _get_last_flag(example, f"{STEPS_PREFIX}is_last")
            yield Episode(
                index,
                location,
                length,
                functools.partial(self._fetch_steps, example, length),
                len(record),
                invalid_last_keys=self._transition_keys if is_last else (),
            )
        if record_count != self._record_counts[path]:
            raise T2RError(
                f"{path} has {record_count:,} records, but shardLengths in dataset_info.json "
                f"declares {self._record_counts[path]:,}."
            )

    def _count_steps(self, example: DecodedRecord) -> int:
        def count_rows(feature: TfdsFeature) -> int:
            return len(example[feature.stored_name].steps[0]) // feature.values_per_step

        if self._length_feature is None:
            # A majority vote, so that one wrong shape in features.json cannot change all lengths.
            features = [item for item in self._step_features if item.stored_name in example]
            counts = list(map(count_rows, features or self._step_features))
            self._length_feature = features[counts.index(statistics.mode(counts))]
        return count_rows(self._length_feature)

    def _fetch_steps(
        self, example: DecodedRecord, length: int, key: str, steps: slice
    ) -> np.ndarray:
        feature = self._features[key]
        if feature.problem:
            raise ValueError(feature.problem)
        values = example[feature.stored_name].steps[0]
        size = feature.values_per_step
        expected_count = size * length if feature.is_per_step else size
        if len(values) != expected_count:
            raise ValueError(f"expected {expected_count} values, got {len(values)}")
        if feature.is_per_step:
            return feature.decode_values(values[steps.start * size : steps.stop * size])
        return repeat_for_steps(feature.decode_values(values[:])[0, ...], steps)


def find_latest_version(paths: Iterable[str]) -> str | None:
    """Returns the complete TFDS directory with the highest version, such as '1.10.0', or None."""
    directories = [
        path
        for path in paths
        if _VERSION.fullmatch(posixpath.basename(path))
        and filesystem.is_file(f"{path}/features.json")
    ]
    for directory in reversed(sort_naturally(directories)):
        try:
            shards_by_split = _list_shards(directory).values()
        except T2RError as error:
            logging.warning(f"Skipping the version {directory}: {error}")
            continue
        if all(filesystem.exists(path) for shards in shards_by_split for path in shards):
            return directory
        logging.warning(f"Skipping the version {directory}, because a shard is missing.")
    return None


def _get_last_flag(example: DecodedRecord, name: str) -> bool:
    return name in example and any(example[name].steps[0][-1:])


def _read_features(directory: str) -> list[TfdsFeature]:
    with wrap_errors(path := f"{directory}/features.json"):
        metadata = json.loads(filesystem.read_bytes(path))
        if "featuresDict" not in metadata:
            raise ValueError("it has no featuresDict. Save the dataset with a newer TFDS")
        features = list(flatten_features(metadata))
        validate_count(len(features), MAX_KEYS, "features")
    return features


def _assign_keys(features: Sequence[TfdsFeature]) -> dict[str, TfdsFeature]:
    features_by_key = {
        feature.name.removeprefix(STEPS_PREFIX): feature
        for feature in features
        if feature.is_per_step
    }
    for feature in features:
        if not feature.is_per_step:
            key = feature.name
            while key in features_by_key:
                key = f"episode/{key}"
            features_by_key[key] = feature
    return features_by_key


def _list_shards(directory: str) -> dict[str, dict[str, int]]:
    """Returns, for each split, the record count of each non-empty shard by path."""
    with wrap_errors(path := f"{directory}/dataset_info.json"):
        info = json.loads(filesystem.read_bytes(path))
        if (file_format := info.get("fileFormat", "tfrecord")) != "tfrecord":
            raise ValueError(f"fileFormat is {file_format}, but only tfrecord is supported")
        shards_by_split = {}
        for split in info["splits"]:
            lengths = list(map(int, split.get("shardLengths", ())))
            validate_count(len(lengths), MAX_EPISODES, "shards")
            template = split.get("filepathTemplate", _DEFAULT_FILE_TEMPLATE)
            fields = {"DATASET": info["name"], "SPLIT": split["name"], "FILEFORMAT": file_format}
            shards_by_split[split["name"]] = {
                filesystem.join_contained_path(
                    directory, _format_shard_name(template, fields, index, len(lengths))
                ): length
                for index, length in enumerate(lengths)
                if length
            }
    return shards_by_split


def _format_shard_name(
    template: str, fields: Mapping[str, str], index: int, shard_count: int
) -> str:
    count_text = f"{shard_count:05}"
    index_text = str(index).zfill(len(count_text))
    values = {**fields, "SHARD_INDEX": index_text, "NUM_SHARDS": count_text}
    values["SHARD_X_OF_Y"] = f"{index_text}-of-{count_text}"
    return re.sub(r"{(\w+)}", lambda match: values[match[1]], template)
