"""Summarizes TFRecord files and infers their specs, without a model."""

import collections
import dataclasses
import itertools
import posixpath
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from t2r.graphs.assertions import GRAPH_ERRORS
from t2r.io import filesystem
from t2r.io.file_patterns import FilePatterns, find_files
from t2r.progress import create_progress_bar
from t2r.records.codec import NOT_AN_EXAMPLE, decode_features
from t2r.records.feature_summary import DTYPES_BY_KIND, FeatureSummary
from t2r.records.files import BadRecordError, detect_compression, read_records
from t2r.records.iteration import chunk_rows
from t2r.records.writer import SPECS_FILE, read_specs
from t2r.specs import ExtendedTensorSpec

_FeatureId = tuple[str, bool]  # (name, is_sequence)
_Kinds = dict[_FeatureId, str | None]  # None if the feature has had no value list so far.
_ParsedFeature = tuple[_FeatureId, str, tf.RaggedTensor]


@dataclasses.dataclass
class Inspection:
    """The summary of a dataset.

    Attributes:
        compressions: The compression of each file, by path: '', 'GZIP' or 'ZLIB'.
        record_count: The number of records that were read.
        features: The summary of each feature, by name.
        specs: A spec for each readable feature, by name. Stored specs override inferred specs.
    """

    compressions: dict[str, str]
    record_count: int
    features: dict[str, FeatureSummary]
    specs: dict[str, ExtendedTensorSpec]

    def to_json(self) -> dict[str, object]:
        """Returns the output of `t2r inspect --json`."""
        has_sequences = any(feature.is_sequence for feature in self.features.values())
        result: dict[str, object] = {}
        if has_sequences:
            result["episodes"] = self.record_count
            result["steps"] = max(feature.total_step_count for feature in self.features.values())
        return result | {
            "files": len(self.compressions),
            "compression": sorted({name or "none" for name in self.compressions.values()}),
            "records": self.record_count,
            "record_type": "SequenceExample" if has_sequences else "Example",
            "features": {
                name: feature.to_json(self.record_count, self.specs.get(name))
                for name, feature in self.features.items()
            },
        }


def inspect_records(patterns: FilePatterns, max_records: int | None = None) -> Inspection:
    """Reads all records, or the first `max_records`, and summarizes each feature.

    Raises:
        BadRecordError: A record is corrupt, or is neither a tf.Example nor a SequenceExample.
    """
    compressions = {path: detect_compression(path) for path in find_files(patterns)}
    summaries: dict[_FeatureId, FeatureSummary] = {}
    kinds: _Kinds = {}
    record_count = 0
    with create_progress_bar("Reading", "records") as progress_bar:
        for path in compressions:
            index = 0
            limit = max_records and max_records - record_count
            for records in chunk_rows(itertools.islice(read_records(path), limit), len):
                _discover_features(records, kinds, path, index)
                for feature_id, kind, feature in _parse_features(records, kinds):
                    if feature_id not in summaries:
                        summaries[feature_id] = FeatureSummary(*feature_id)
                    summaries[feature_id].add_records(kind, feature)
                index += len(records)
                progress_bar.update(len(records))
            record_count += index
    features = {name: summaries[name, is_sequence] for name, is_sequence in sorted(summaries)}
    specs = {name: feature.infer_spec(record_count) for name, feature in features.items()}
    specs |= _read_stored_specs(next(iter(compressions)))
    readable_specs = {name: spec for name, spec in specs.items() if spec is not None}
    return Inspection(compressions, record_count, features, readable_specs)


def _discover_features(records: Sequence[bytes], kinds: _Kinds, path: str, start: int) -> None:
    """Adds to `kinds` the features of `records` whose kind is not known yet."""
    context_names, sequence_names = _group_typed_names(kinds)
    for index, record in enumerate(records, start):
        features = decode_features(record)
        if features is None:
            raise BadRecordError(path, index, NOT_AN_EXAMPLE)
        is_context_known = context_names.issuperset(features.context_names)
        if is_context_known and sequence_names.issuperset(features.sequence_names):
            continue
        for name, feature in features.items():
            feature_id = name, feature.is_sequence
            kinds[feature_id] = kinds.get(feature_id) or feature.kind
        context_names, sequence_names = _group_typed_names(kinds)


def _group_typed_names(kinds: _Kinds) -> tuple[set[str], set[str]]:
    """Returns the names of the context features and of the sequences whose kind is known."""
    feature_ids = [feature_id for feature_id, kind in kinds.items() if kind]
    return (
        {name for name, is_sequence in feature_ids if not is_sequence},
        {name for name, is_sequence in feature_ids if is_sequence},
    )


def _parse_features(records: Sequence[bytes], kinds: _Kinds) -> Iterator[_ParsedFeature]:
    """Parses `records` together or, if a feature has several kinds, in groups of equal kinds."""
    try:
        yield from _parse_uniform_records(records, kinds)
    except GRAPH_ERRORS:
        groups = collections.defaultdict(list)
        for record in records:
            features = (decode_features(record) or {}).items()
            signature = tuple(
                ((name, feature.is_sequence), feature.kind) for name, feature in features
            )
            groups[signature].append(record)
        for signature, group in groups.items():
            yield from _parse_uniform_records(group, dict(signature))


def _parse_uniform_records(records: Sequence[bytes], kinds: _Kinds) -> list[_ParsedFeature]:
    if not kinds:
        return []
    context_features: dict[str, tf.io.RaggedFeature] = {}
    sequence_features: dict[str, tf.io.RaggedFeature] = {}
    for (name, is_sequence), kind in kinds.items():
        features = sequence_features if is_sequence else context_features
        features[name] = tf.io.RaggedFeature(DTYPES_BY_KIND[kind or "float"])
    context, sequences, _ = tf.io.parse_sequence_example(
        np.array(records, object), context_features, sequence_features
    )
    return [
        ((name, is_sequence), kind or "float", sequences[name] if is_sequence else context[name])
        for (name, is_sequence), kind in kinds.items()
    ]


def _read_stored_specs(record_path: str) -> dict[str, ExtendedTensorSpec]:
    """Returns the specs by feature name if a RecordWriter wrote the file, and otherwise {}."""
    directory = posixpath.dirname(posixpath.dirname(record_path)) or "."
    if not filesystem.exists(posixpath.join(directory, SPECS_FILE)):
        return {}
    specs = read_specs(directory)
    return {spec.name or key: spec.from_spec(spec, name=None) for key, spec in specs.items()}
