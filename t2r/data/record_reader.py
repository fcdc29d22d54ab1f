"""Converts the records of a mixture of datasets to batches, from memory or as a stream."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf
from absl import logging

from t2r.data.batch_request import Batches, BatchRequest
from t2r.data.indexed_batches import create_indexed_batches
from t2r.data.memory_budget import MemoryBudget
from t2r.data.ordering import create_training_order, mix_streams
from t2r.data.partitioning import can_partition
from t2r.data.portable_datasets import create_portable_rows
from t2r.data.record_set import RecordSet, Row
from t2r.errors import T2RError
from t2r.graphs.callbacks import create_python_dataset
from t2r.io.file_patterns import FilePatterns
from t2r.modes import ModeKeys
from t2r.preprocessors.abstract_preprocessor import Batch
from t2r.preprocessors.deferred import materialize_deferred
from t2r.progress import create_progress_bar
from t2r.records.files import BadRecordError
from t2r.records.iteration import chunk_rows
from t2r.records.parser import RecordParser
from t2r.records.validator import SAMPLE_ROW_COUNT, RecordValidator, reject_misspelled_optionals

DatasetPatterns = FilePatterns | Mapping[str, FilePatterns]

_MAX_BUFFER_BYTES_PER_FILE_BYTE = 8  # A larger shuffle buffer would only repeat epochs.
_BUFFER_ELEMENT_BYTES = 200  # The overhead of tf.data per buffered record.
_RECORD_FRAME_BYTES = 16
_STRING_OVERHEAD_BYTES = 24
_SIZE_ESTIMATE_TOLERANCE = 2  # An estimate from the first records can be too high by this factor.


class RecordReader:
    """Reads and parses the records of several datasets for one request.

    Args:
        datasets: The file patterns of each dataset.
        request: The specs to parse, and the order of the batches.
        shuffle_buffer_bytes: The total size of the datasets' shuffle buffers.
        holdout_fraction: The fraction of the records that only the evaluation modes read.

    Attributes:
        record_sets: One RecordSet per dataset.
        validated_record_count: The number of rows that `find_bad_records` has validated.
    """

    def __init__(
        self,
        datasets: Sequence[DatasetPatterns],
        request: BatchRequest,
        shuffle_buffer_bytes: int,
        holdout_fraction: float = 0,
    ) -> None:
        self._request = request
        self._parser = RecordParser(request.feature_spec, request.label_spec)
        self._dataset_keys = list(self._parser.fields)
        self._specs = [field.spec for fields in self._parser.fields.values() for field in fields]
        if not self._specs:
            raise T2RError(f"{request.spec_owner} declares no features to read.")
        self.record_sets = [
            RecordSet(
                self._parser.map_to_dataset_keys(patterns),
                shuffle_buffer_bytes // len(datasets),
                holdout_fraction,
                reads_holdout=request.mode != ModeKeys.TRAIN,
            )
            for patterns in datasets
        ]
        self._get_row_size = self.record_sets[0].get_row_size
        self.validated_record_count = 0

    def validate_feature_names(self) -> None:
        """Reports optional and variable-length features that are missing in the first records."""
        if not any(spec.is_optional or spec.is_varlen for spec in self._specs):
            return
        for record_set in self.record_sets:
            columns = self._convert_to_array(self._read_sample(record_set)).T
            paths = record_set.shards[0]
            for key, path, records in zip(self._dataset_keys, paths, columns, strict=True):
                reject_misspelled_optionals(self._parser.fields[key], records, path)

    def find_bad_records(
        self, max_records: int | None = None, require_finite: bool = False
    ) -> Iterator[BadRecordError]:
        """Yields an error per bad row, from the most recently read files first.

        Later reads skip these rows. Validation stops at the first chunk that reaches `max_records`.
        """
        validators = {
            key: RecordValidator(fields, self._request.spec_owner, require_finite)
            for key, fields in self._parser.fields.items()
        }
        with create_progress_bar("Checking", "records") as progress_bar:
            for record_set in self.record_sets:
                for row_count, errors in record_set.validate_rows(validators):
                    progress_bar.update(row_count)
                    self.validated_record_count += row_count
                    yield from errors
                    if max_records and self.validated_record_count >= max_records:
                        return

    def load_batches(self, weights: Sequence[float], budget: MemoryBudget) -> Batches | None:
        """Decodes all examples into memory, or returns None if they do not fit in `budget`."""
        example_bytes = self._compute_example_bytes()
        if example_bytes is None or not self._is_likely_to_fit(example_bytes, budget):
            return None
        has_strings = any(spec.dtype == tf.string for spec in self._specs)
        example_counts = [0] * len(self.record_sets)

        def estimate_row_bytes(row: Row) -> int:  # Also bounds the decoded size of a chunk.
            return max(self._get_row_size(row), example_bytes // 4)

        def generate_chunks() -> Iterator[list[Row]]:
            for index, record_set in enumerate(self.record_sets):
                for chunk in chunk_rows(record_set.read_in_order(), estimate_row_bytes):
                    example_counts[index] += len(chunk)
                    string_bytes = sum(map(self._get_row_size, chunk)) if has_strings else 0
                    if not budget.try_reserve(len(chunk) * example_bytes + string_bytes):
                        return
                    yield chunk

        @tf.autograph.experimental.do_not_convert
        def decode_rows(rows: tf.Tensor) -> Batch:
            return materialize_deferred(self._parse_rows(rows))

        dataset = self._create_chunk_dataset(generate_chunks)
        decoded_chunks = []
        with create_progress_bar("Loading", "records") as progress_bar:
            for decoded_chunk in dataset.map(decode_rows, num_parallel_calls=tf.data.AUTOTUNE):
                decoded_chunks.append(decoded_chunk)
                progress_bar.update(sum(example_counts) - progress_bar.n)
        if budget.is_exceeded:
            return None
        logging.info(
            f"Cached {sum(example_counts):,} {self._request.mode} examples "
            f"({budget.reserved_bytes / 2**20:.1f} MiB) in memory."
        )
        examples = tf.nest.map_structure(_concatenate_on_cpu, *decoded_chunks)
        return create_indexed_batches(examples, example_counts, weights, self._request)

    def stream_batches(self, weights: Sequence[float]) -> Batches:
        """Returns batches that are read and parsed on demand."""
        request = self._request
        shard = request.shard
        is_partitioned = request.is_endless and any(
            can_partition(record_set.shards, shard) for record_set in self.record_sets
        )
        if is_partitioned:
            request = request.divide_among_hosts()

        def generate_chunks() -> Iterator[list[Row]]:
            if is_partitioned:
                factories = [
                    functools.partial(record_set.read_host_stream, shard)
                    for record_set in self.record_sets
                ]
                rows = mix_streams(factories, weights, request.seed, request.start, shard)
            elif request.is_endless:
                rows = create_training_order(self.record_sets, weights, request.seed, request.start)
            else:
                rows = itertools.chain.from_iterable(map(RecordSet.read_in_order, self.record_sets))
            return chunk_rows(rows, self._get_row_size, request.batch_size)

        if not request.one_pass:
            logging.info(f"Streaming the {request.mode} data from its files.")
        dataset = self._create_chunk_dataset(generate_chunks).prefetch(2)
        return Batches(dataset.rebatch(request.batch_size, request.is_endless), self._parse_rows)

    def stream_portable_batches(self, weights: Sequence[float]) -> Batches:
        """Returns training batches from TensorFlow's native reader, for a tf.data service."""
        streams = []
        for record_set in self.record_sets:
            max_row_bytes = max(map(self._get_row_size, self._read_sample(record_set)))
            buffer_bytes = min(
                record_set.shuffle_buffer_bytes,
                _MAX_BUFFER_BYTES_PER_FILE_BYTE * record_set.file_bytes,
            )
            row_count = max(buffer_bytes // (max_row_bytes + _BUFFER_ELEMENT_BYTES), 1)
            streams.append(create_portable_rows(record_set.shards, row_count, self._request))
        probabilities = [weight / sum(weights) for weight in weights]
        rows = tf.data.Dataset.sample_from_datasets(streams, probabilities, self._request.seed)
        return Batches(rows.batch(self._request.batch_size, drop_remainder=True), self._parse_rows)

    def _is_likely_to_fit(self, example_bytes: int, budget: MemoryBudget) -> bool:
        """Estimates from the file sizes and the first records whether loading can succeed."""
        file_bytes = sum(record_set.file_bytes for record_set in self.record_sets)
        if not budget.is_within_limit(0, file_bytes):
            return False
        record_count = 0.0
        for record_set in self.record_sets:
            row_sizes = list(map(self._get_row_size, self._read_sample(record_set)))
            record_count += record_set.file_bytes / float(np.mean(row_sizes) + _RECORD_FRAME_BYTES)
        return budget.is_within_limit(record_count * example_bytes / _SIZE_ESTIMATE_TOLERANCE)

    def _compute_example_bytes(self) -> int | None:
        """Returns the size of a decoded example, or None if its shapes vary."""
        if not all(spec.example_shape.is_fully_defined() for spec in self._specs):
            return None
        return sum(
            spec.shape.num_elements() * (spec.dtype.size or _STRING_OVERHEAD_BYTES)
            for spec in self._specs
        )

    def _read_sample(self, record_set: RecordSet) -> list[Row]:
        rows = itertools.islice(record_set.read_in_order(), SAMPLE_ROW_COUNT)
        return next(chunk_rows(rows, self._get_row_size))

    def _convert_to_array(self, rows: list[Row]) -> np.ndarray:
        return np.array(rows, object).reshape(len(rows), len(self._dataset_keys))

    def _create_chunk_dataset(
        self, generate_chunks: Callable[[], Iterator[list[Row]]]
    ) -> tf.data.Dataset:
        signature = tf.TensorSpec([None, len(self._dataset_keys)], tf.string)
        return create_python_dataset(
            lambda: map(self._convert_to_array, generate_chunks()), signature
        )

    def _parse_rows(self, rows: tf.Tensor) -> Batch:
        keys = self._dataset_keys
        columns = [tf.squeeze(rows, 1)] if len(keys) == 1 else tf.unstack(rows, axis=1)
        return self._parser(dict(zip(keys, columns, strict=True)))


def _concatenate_on_cpu(*tensors: tf.Tensor | None) -> tf.Tensor | None:
    with tf.device("CPU:0"):
        return None if tensors[0] is None else tf.concat(tensors, 0)
