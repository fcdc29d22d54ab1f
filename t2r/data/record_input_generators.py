"""Input generators that read TFRecord files."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypedDict, Unpack, override

import gin
from absl import logging

from t2r.data.abstract_input_generator import AbstractInputGenerator
from t2r.data.batch_request import Batches, BatchRequest
from t2r.data.example_scan import MAX_REPORTED_PROBLEMS, DataReport
from t2r.data.memory_budget import DEFAULT_MEMORY_BUDGET_BYTES, MemoryBudget
from t2r.data.ordering import validate_mixture
from t2r.data.partitioning import partition_files
from t2r.data.record_reader import DatasetPatterns, RecordReader
from t2r.data.splits.record_source import RecordSource
from t2r.errors import T2RError, format_suggestion, raise_problems
from t2r.io.file_patterns import split_patterns
from t2r.modes import ModeKeys
from t2r.preprocessors import AbstractPreprocessor

_MAX_LOGGED_BAD_RECORDS = 5


class RecordOptions(TypedDict, total=False):
    """The keyword arguments of all record input generators. See DefaultRecordInputGenerator."""

    eval_fraction: float
    memory_budget_bytes: int
    shuffle_buffer_bytes: int
    max_bad_records: int
    allow_training_data: bool


class _FilePartition(NamedTuple):
    dataset_index: int
    paths: list[str]


class RecordInputGenerator(AbstractInputGenerator):
    """The base class of the generators that read TFRecord files. See DefaultRecordInputGenerator.

    Attributes:
        skipped_records: An error message for each bad record that the last dataset skips.
        holdout_fractions: By mode, the fraction that a run uses instead of `eval_fraction`.
    """

    def __init__(
        self,
        datasets: Sequence[DatasetPatterns],
        weights: Sequence[float],
        batch_size: int,
        eval_fraction: float = 0.0,
        memory_budget_bytes: int = DEFAULT_MEMORY_BUDGET_BYTES,
        shuffle_buffer_bytes: int = 2**28,
        max_bad_records: int = 0,
        allow_training_data: bool = False,
        **unknown_options: object,
    ) -> None:
        super().__init__(batch_size)
        if unknown_options:
            name = next(iter(unknown_options))
            hint = format_suggestion(name, ["batch_size", *RecordOptions.__annotations__])
            raise T2RError(f"{type(self).__name__} has no argument '{name}'. {hint}")
        validate_mixture(len(datasets), weights, eval_fraction)
        self.eval_fraction = eval_fraction
        self.allow_training_data = allow_training_data
        self.max_bad_records = max_bad_records
        self.holdout_fractions: dict[ModeKeys, float] = {}
        self.skipped_records: list[str] = []
        self._datasets = datasets
        self._weights = weights
        self._memory_budget_bytes = memory_budget_bytes
        self._shuffle_buffer_bytes = shuffle_buffer_bytes
        self._partition: _FilePartition | None = None
        self._last_readers: dict[tuple[ModeKeys, bool], RecordReader] = {}  # By (mode, one_pass).

    def open_reader(self, request: BatchRequest) -> RecordReader:
        """Resolves the file patterns, and returns a reader of the records for `request`."""
        reader = self._create_reader(request)
        if self._partition:
            record_set = reader.record_sets[self._partition.dataset_index]
            paths = set(self._partition.paths)
            record_set.shards = [shard for shard in record_set.shards if shard[0] in paths]
            reader.record_sets = [record_set]
        return reader

    def _create_reader(self, request: BatchRequest) -> RecordReader:
        fraction = self._get_holdout_fraction(request.mode)
        return RecordReader(self._datasets, request, self._shuffle_buffer_bytes, fraction)

    def _get_holdout_fraction(self, mode: ModeKeys) -> float:
        mode = ModeKeys.TRAIN if mode == ModeKeys.TRAIN else ModeKeys.EVAL
        return self.holdout_fractions.get(mode, self.eval_fraction)

    def _open_validated_reader(self, request: BatchRequest) -> RecordReader:
        reader = self.open_reader(request)
        self._last_readers[request.mode, request.one_pass] = reader
        if self.max_bad_records:
            self._skip_bad_records(reader)
        reader.validate_feature_names()
        return reader

    def _skip_bad_records(self, reader: RecordReader) -> None:
        errors = itertools.islice(reader.find_bad_records(), self.max_bad_records + 1)
        messages = list(map(str, errors))
        if len(messages) > self.max_bad_records:
            raise_problems(
                f"More than max_bad_records={self.max_bad_records} records are bad, including",
                messages[:_MAX_LOGGED_BAD_RECORDS],
            )
        self.skipped_records = messages
        listing = "".join(f"\n  {message}" for message in messages[:_MAX_LOGGED_BAD_RECORDS])
        logging.log(
            logging.WARNING if messages else logging.INFO,
            f"Skipping {len(messages)} bad records of at most {self.max_bad_records}.{listing}",
        )

    @override
    def _create_batches(self, request: BatchRequest) -> Batches:
        reader = self._open_validated_reader(request)
        if request.portable_shard:
            if self._get_holdout_fraction(request.mode) or self.max_bad_records:
                raise T2RError(
                    "A tf.data service supports neither a holdout nor max_bad_records. "
                    "Evaluate on separate files, or train without data_service."
                )
            return reader.stream_portable_batches(self._weights)
        if request.one_pass:
            return reader.stream_batches(self._weights)
        with self.explaining_errors(request.mode):
            batches = reader.load_batches(self._weights, MemoryBudget(self._memory_budget_bytes))
        return batches or reader.stream_batches(self._weights)

    @override
    def get_sampling_settings(self) -> dict[str, object]:
        return super().get_sampling_settings() | {"weights": list(map(float, self._weights))}

    @override
    def get_mixture_components(self, mode: ModeKeys) -> tuple[list[int], Sequence[float]] | None:
        record_sets = self._last_readers[mode, True].record_sets
        if len(record_sets) == 1:
            return None
        return [record_set.count_examples() for record_set in record_sets], self._weights

    @override
    def find_non_finite(self, mode: ModeKeys, one_pass: bool = False) -> str | None:
        errors = self._last_readers[mode, one_pass].find_bad_records(require_finite=True)
        return next(map(str, errors), None)

    @override
    def _raise_data_error(self, mode: ModeKeys, one_pass: bool) -> None:
        if error := next(self._last_readers[mode, one_pass].find_bad_records(), None):
            raise error from None

    @override
    def validate_data(
        self,
        preprocessor: AbstractPreprocessor,
        mode: ModeKeys,
        max_records: int | None = None,
        require_finite: bool = False,
    ) -> DataReport:
        reader = self.open_reader(BatchRequest.from_preprocessor(preprocessor, mode))
        errors = reader.find_bad_records(max_records, require_finite)
        problems = list(map(str, itertools.islice(errors, MAX_REPORTED_PROBLEMS)))
        bad_record_count = len(problems) + sum(1 for _ in errors)
        if bad_record_count <= self.max_bad_records:
            problems = []
            try:
                reader.validate_feature_names()
            except T2RError as error:
                problems.append(str(error))
        return DataReport(reader.validated_record_count, bad_record_count, problems)

    @override
    def create_split_source(
        self, preprocessor: AbstractPreprocessor, mode: ModeKeys
    ) -> RecordSource:
        return RecordSource(self, preprocessor, mode)

    @override
    def list_partitions(
        self, preprocessor: AbstractPreprocessor, min_bytes: int, min_steps: int
    ) -> list[_FilePartition]:
        if self.max_bad_records:  # The limit applies to all files together.
            return []
        reader = self.open_reader(BatchRequest.from_preprocessor(preprocessor, ModeKeys.TRAIN))
        return [
            _FilePartition(index, paths)
            for index, record_set in enumerate(reader.record_sets)
            for paths in partition_files([shard[0] for shard in record_set.shards], min_bytes)
        ]

    @override
    def restrict_to_partition(self, partition: Any) -> Self:
        generator = copy.copy(self)
        generator._partition = partition
        return generator


@gin.configurable
class DefaultRecordInputGenerator(RecordInputGenerator):
    """Reads tf.Examples or SequenceExamples from TFRecord files.

    Args:
        file_patterns: Files, globs, directories or `name@N` shards, as a list or a comma-separated
            string. For paired datasets, a dict of those by dataset key.
        batch_size: The number of examples per batch.
        **options: Any of the following.

            - `eval_fraction` (0): The fraction of the records, selected by content, that is held
              out of training. If it is positive, the other modes read only those records.
            - `memory_budget_bytes` (1 GiB): Data of fixed shapes with at most this decoded size is
              loaded into memory once. Other data is streamed.
            - `shuffle_buffer_bytes` (256 MiB): The size of the shuffle buffer for streamed data.
            - `max_bad_records` (0): The maximum number of bad records to skip. Finding them takes
              one pass at startup.
            - `allow_training_data` (False): Whether the trainer may evaluate on records that it
              trains on.
    """

    def __init__(
        self, file_patterns: DatasetPatterns, batch_size: int = 32, **options: Unpack[RecordOptions]
    ) -> None:
        super().__init__([file_patterns], [1], batch_size, **options)


@gin.configurable
class WeightedRecordInputGenerator(RecordInputGenerator):
    """Mixes datasets in fixed proportions for training. Evaluation reads each record once.

    Args:
        file_patterns: One entry per dataset, as a list or a comma-separated string. Each entry is
            like the `file_patterns` of DefaultRecordInputGenerator.
        batch_size: The number of examples per batch.
        weights: One positive relative frequency per dataset. By default they are equal.
        **options: The options of DefaultRecordInputGenerator.
    """

    def __init__(
        self,
        file_patterns: str | Sequence[DatasetPatterns],
        batch_size: int = 32,
        weights: Sequence[float] | None = None,
        **options: Unpack[RecordOptions],
    ) -> None:
        if isinstance(file_patterns, str):
            file_patterns = split_patterns(file_patterns)
        weights = [1] * len(file_patterns) if weights is None else weights
        super().__init__(file_patterns, weights, batch_size, **options)
