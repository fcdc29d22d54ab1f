"""Decodes the rows of TFRecord files. No other input format needs TensorFlow."""

import dataclasses
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import override

import numpy as np
import tensorflow as tf

from t2r.batch.record_output import RecordFeature
from t2r.batch.request import RowRequest
from t2r.batch.rows import Chunk, FeatureColumn, Rows, apply_with_bisection
from t2r.errors import T2RError, format_suggestion
from t2r.graphs.assertions import GRAPH_ERRORS
from t2r.graphs.error_tags import get_error_message
from t2r.io.text_files import BLOCK_BYTES
from t2r.modes import SAMPLING_SEED
from t2r.preprocessors.deferred import materialize_deferred
from t2r.records.codec import StoredFeature, decode_features
from t2r.records.files import BadRecordError, read_records
from t2r.records.parser import RecordParser, parse_fields
from t2r.records.validator import SAMPLE_ROW_COUNT, RecordValidator, reject_misspelled_optionals
from t2r.schema.auxiliary_keys import Auxiliary, parse_auxiliary_key
from t2r.specs import ExtendedTensorSpec

# Each request's parser is traced once per process.
_parsers: weakref.WeakKeyDictionary[RowRequest, _FeatureParser] = weakref.WeakKeyDictionary()


def read_record_chunks(path: str, max_rows: int) -> Iterator[Chunk]:
    """Yields the records of a file in chunks of at most `max_rows` and about `BLOCK_BYTES`."""
    first_index = byte_count = 0
    records: list[bytes | str] = []
    for record in read_records(path, yield_errors=True):
        records.append(record.problem if isinstance(record, BadRecordError) else record)
        byte_count += len(records[-1])
        if len(records) == max_rows or byte_count >= BLOCK_BYTES:
            yield RecordChunk(records, path, first_index)
            first_index += len(records)
            byte_count = 0
            records = []
    if records:
        yield RecordChunk(records, path, first_index)


class RecordChunk(Chunk):
    """Serialized records, which are parsed as in training.

    Args:
        records: The bytes of each record, or an error message for a corrupt record.
        source: The path of their file, if any.
        first_index: The index of the first record in that file.
    """

    position_unit = "record"

    def __init__(
        self, records: Sequence[bytes | str], source: str = "", first_index: int = 0
    ) -> None:
        self.source = source
        self._records = records
        self._first_index = first_index

    @override
    def decode_rows(self, request: RowRequest) -> Rows:
        entries = list(enumerate(self._records, self._first_index))
        records_by_index = {index: entry for index, entry in entries if isinstance(entry, bytes)}
        errors = {index: entry for index, entry in entries if isinstance(entry, str)}
        rows = Rows(np.array(list(records_by_index), int), {}, {}, errors)
        records = list(records_by_index.values())
        if request not in _parsers:
            _parsers[request] = _FeatureParser(request)
        parser = _parsers[request]
        if self.source and self._first_index == 0:
            # A misspelled feature that may be empty would be read as empty in every record.
            fields = [field for field in parser.fields if field.name != SAMPLING_SEED]
            reject_misspelled_optionals(fields, records[:SAMPLE_ROW_COUNT], self.source)
        _decode_feature_columns(rows, records, parser, request)
        if request.passthrough:
            _decode_passthrough_columns(rows, records, request)
        return rows


class _FeatureParser:
    """Parses the features of `request` from batches of records."""

    def __init__(self, request: RowRequest) -> None:
        specs = {}
        for key, spec in request.manifest.features.items():
            names = request.columns.get(key, ())
            if len(names) > 1:
                raise T2RError(f"For records, '{key}' must have one column, got {list(names)}.")
            name = names[0] if names else spec.name
            stored_spec = dataclasses.replace(spec, name=name, dataset_key="")
            specs[key] = ExtendedTensorSpec.from_array_spec(stored_spec)
        self.fields = fields = RecordParser(specs).fields[""]
        self._parse_tensors = tf.function(
            lambda records: materialize_deferred(parse_fields(fields, records)), autograph=False
        ).get_concrete_function(tf.TensorSpec([None], tf.string))

    def parse_records(self, records: list[bytes]) -> dict[str, np.ndarray]:
        """Returns the padded features and their auxiliary arrays, by key."""
        tensors = self._parse_tensors(tf.constant(records))
        return {path.removeprefix("features/"): tensor.numpy() for path, tensor in tensors.items()}

    def explain_error(self, record: bytes, error: Exception) -> str:
        """Returns why `record` is invalid. Reraises `error` if the record did not cause it."""
        if not isinstance(error, GRAPH_ERRORS):
            raise error
        messages = (message for _, message in self._validator.find_problems([record]))
        return next(messages, None) or get_error_message(error)

    @functools.cached_property
    def _validator(self) -> RecordValidator:
        return RecordValidator(self.fields, "the model")


def _decode_feature_columns(
    rows: Rows, records: list[bytes], parser: _FeatureParser, request: RowRequest
) -> None:
    """Sets `rows.features`, and records an error for each record that cannot be parsed."""

    def parse_subset(indices: np.ndarray) -> dict[str, np.ndarray]:
        return parser.parse_records([records[index] for index in indices])

    row_arrays: dict[str, list[np.ndarray | None]] = {}
    for indices, result in apply_with_bisection(parse_subset, np.arange(len(records))):
        if isinstance(result, Exception):
            rows.record_errors({indices[0]: parser.explain_error(records[indices[0]], result)})
            continue
        for key in result.keys() & request.specs.keys():
            column = _remove_batch_padding(key, result, request)
            if len(indices) == len(records):
                rows.features[key] = column
                continue
            if isinstance(column, np.ndarray):  # The ellipsis keeps scalars as 0-d arrays.
                column = [column[index, ...] for index in range(len(column))]
            arrays = row_arrays.setdefault(key, [None] * len(records))
            arrays[indices[0] : indices[-1] + 1] = column
    rows.features |= row_arrays


def _remove_batch_padding(
    key: str, batch: dict[str, np.ndarray], request: RowRequest
) -> FeatureColumn:
    shape = request.specs[key].example_shape
    owner_key = key
    if key in request.manifest.companions:
        owner_key, _ = parse_auxiliary_key(key, request.manifest.features) or (key, None)
    lengths = batch.get(Auxiliary.LENGTH.build_key(owner_key))
    if None not in shape[:2] or lengths is None:
        return batch[key]
    arrays = [row[:length] for row, length in zip(batch[key], lengths, strict=True)]
    step_lengths = batch.get(Auxiliary.STEP_LENGTH.build_key(key))
    if shape[1:2] == (None,) and step_lengths is not None:
        widths = step_lengths.max(axis=1, initial=0)
        arrays = [row[:, :width] for row, width in zip(arrays, widths, strict=True)]
    return arrays


def _decode_passthrough_columns(rows: Rows, records: list[bytes], request: RowRequest) -> None:
    """Sets `rows.passthrough`, and records an error for each record that lacks a feature."""
    rows.passthrough = {name: [None] * len(records) for name in request.passthrough}
    for index, record in enumerate(records):
        features: Mapping[str, StoredFeature] = decode_features(record) or {}
        for output_name, name in request.passthrough.items():
            if name in features:
                feature = features[name]
                value = RecordFeature(feature.convert_to_arrays(), feature.is_sequence)
                rows.passthrough[output_name][index] = value
            else:
                hint = format_suggestion(name, features)
                rows.record_errors(
                    {index: f"the record has no feature '{name}' to pass through. {hint}"}
                )
