"""One dataset of TFRecord files: its paired shards, its holdout and its skipped records."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from t2r.data.ordering import StreamSeed, repeat_epochs, shuffle_with_buffer
from t2r.data.partitioning import HostShard, can_partition, schedule_epochs
from t2r.errors import T2RError
from t2r.io import filesystem
from t2r.io.file_patterns import FilePatterns, find_files
from t2r.records.files import BadRecordError, read_records
from t2r.records.holdout import is_record_held_out
from t2r.records.iteration import chunk_rows, interleave_shards
from t2r.records.validator import RecordValidator

Shard = tuple[str, ...]  # One file path per dataset key.
Row = bytes | tuple[bytes, ...]  # A record or, for paired datasets, one record per dataset key.


class RecordSet:
    """Reads the rows of one dataset, in order or shuffled.

    Args:
        patterns: The file patterns of each dataset key.
        shuffle_buffer_bytes: The size of the shuffle buffer.
        holdout_fraction: The fraction of the rows in the holdout. With 0, all rows are read.
        reads_holdout: Whether to read the rows inside the holdout, instead of those outside it.

    Attributes:
        shards: The files to read.
        file_bytes: The size of all files that match `patterns`.
        get_row_size: Returns the size of a row in bytes.
    """

    def __init__(
        self,
        patterns: Mapping[str, FilePatterns],
        shuffle_buffer_bytes: int,
        holdout_fraction: float = 0,
        reads_holdout: bool = False,
    ) -> None:
        paths_by_key = {key: find_files(pattern) for key, pattern in patterns.items()}
        if len({len(paths) for paths in paths_by_key.values()}) > 1:
            counts = ", ".join(f"'{key}' has {len(paths)}" for key, paths in paths_by_key.items())
            raise T2RError(f"Paired datasets require the same number of files, but {counts}.")
        self.dataset_keys = list(paths_by_key)
        self.shards: list[Shard] = list(zip(*paths_by_key.values(), strict=True))
        self.file_bytes = sum(_get_nonzero_size(path) for shard in self.shards for path in shard)
        self.get_row_size: Callable[[Row], int] = len if len(patterns) == 1 else _sum_lengths
        self.shuffle_buffer_bytes = shuffle_buffer_bytes
        self._holdout_fraction = holdout_fraction
        self._reads_holdout = reads_holdout
        self._skipped_indices: dict[Shard, set[int]] = {}
        self._opened_shards: dict[Shard, None] = {}  # An ordered set, most recent last.

    def read_in_order(self) -> Iterator[Row]:
        """Returns each row once, in file order."""
        return self._require_rows(itertools.chain.from_iterable(map(self.read_shard, self.shards)))

    def read_shuffled_examples(self, rng: np.random.Generator) -> Iterator[Row]:
        """Returns each row once, in an order that `rng` determines."""
        rows = self._require_rows(interleave_shards(self.read_shard, self.shards, rng))
        return self._shuffle_rows(rows, rng)

    def read_host_stream(
        self, host_shard: HostShard, seed: StreamSeed, start: int
    ) -> Iterator[Row]:
        """Returns one host's infinite shuffled rows, from position `start` of its own stream."""
        host_index, host_count = host_shard
        if not can_partition(self.shards, host_shard):
            all_rows = repeat_epochs(self, seed, start * host_count)
            return itertools.islice(all_rows, host_index, None, host_count)
        self.count_examples(limit=1)  # Raises if the dataset is empty. A single partition may be.
        epochs, offset = schedule_epochs(
            self.shards,
            lambda shard: sum(1 for _ in self.read_shard(shard)),
            host_shard,
            seed,
            start,
        )
        rows = itertools.chain.from_iterable(
            self._shuffle_rows(interleave_shards(self.read_shard, shards, rng), rng)
            for shards, rng in epochs
        )
        return itertools.islice(rows, offset, None)

    def count_examples(self, limit: int | None = None) -> int:
        """Returns the number of rows, or `limit` if that is smaller."""
        return sum(1 for _ in itertools.islice(self.read_in_order(), limit))

    def read_shard(self, shard: Shard) -> Iterator[Row]:
        """Returns the rows of `shard` that are neither skipped nor excluded by the holdout."""
        self._opened_shards.pop(shard, None)
        self._opened_shards[shard] = None
        skipped_indices = self._skipped_indices.get(shard)
        # Corrupt records are among the skipped ones, so only bytes remain after the filter.
        readers = [read_records(path, bool(skipped_indices)) for path in shard]
        is_paired = len(shard) > 1
        rows: Iterator[Any] = _zip_records(shard, readers) if is_paired else readers[0]
        if skipped_indices:
            rows = (row for index, row in enumerate(rows) if index not in skipped_indices)
        if fraction := self._holdout_fraction:
            rows = (
                row
                for row in rows
                if is_record_held_out(b"".join(row) if is_paired else row, fraction)
                == self._reads_holdout
            )
        return rows

    def validate_rows(
        self, validators: Mapping[str, RecordValidator]
    ) -> Iterator[tuple[int, list[BadRecordError]]]:
        """Validates all shards, the most recently opened first. Later reads skip the bad rows.

        Args:
            validators: The validator of each dataset key.

        Yields:
            The row count of each chunk, and an error for each bad row in it.
        """
        for shard in dict.fromkeys([*reversed(list(self._opened_shards)), *self.shards]):
            rows = _zip_records(shard, [read_records(path, yield_errors=True) for path in shard])
            start = 0
            for chunk in chunk_rows(rows, _sum_intact_lengths):
                errors: dict[int, BadRecordError] = {}
                columns = zip(*chunk, strict=True)
                for key, path, records in zip(self.dataset_keys, shard, columns, strict=True):
                    errors |= _find_errors(validators[key], path, dict(enumerate(records, start)))
                start += len(chunk)
                self._skipped_indices.setdefault(shard, set()).update(errors)
                yield len(chunk), [errors[index] for index in sorted(errors)]

    def _shuffle_rows(self, rows: Iterator[Row], rng: np.random.Generator) -> Iterator[Row]:
        return shuffle_with_buffer(rows, self.get_row_size, self.shuffle_buffer_bytes, rng)

    def _require_rows(self, rows: Iterator[Row]) -> Iterator[Row]:
        first_row = next(rows, None)
        if first_row is None:
            raise T2RError(
                f"None of the records in {self.shards[0][0]} is left for this mode. "
                "Change eval_fraction or max_bad_records, or add data. To train and evaluate "
                "without a holdout, set allow_training_data=True on the evaluation generator."
            )
        return itertools.chain([first_row], rows)


def _find_errors(
    validator: RecordValidator, path: str, records: Mapping[int, bytes | BadRecordError]
) -> dict[int, BadRecordError]:
    """Returns the errors of the corrupt and the invalid `records`, by their index in the file."""
    errors = {index: row for index, row in records.items() if isinstance(row, BadRecordError)}
    intact_records = {index: row for index, row in records.items() if isinstance(row, bytes)}
    indices = list(intact_records)
    for position, problem in validator.find_problems(list(intact_records.values())):
        errors[indices[position]] = BadRecordError(path, indices[position], problem)
    return errors


def _sum_lengths(row: Any) -> int:
    return sum(map(len, row))


def _sum_intact_lengths(row: Iterable[bytes | BadRecordError]) -> int:
    return sum(len(record) for record in row if isinstance(record, bytes))


def _get_nonzero_size(path: str) -> int:
    if size := filesystem.get_file_size(path):
        return size
    raise T2RError(f"{path} is empty.")


def _zip_records[Record](
    shard: Shard, readers: list[Iterator[Record]]
) -> Iterator[tuple[Record, ...]]:
    """Zips the records of paired files, and raises a BadRecordError if their counts differ."""
    for index, row in enumerate(itertools.zip_longest(*readers)):
        if None in row:
            longer_path = next(path for column, path in enumerate(shard) if row[column] is not None)
            problem = f"the record is missing, but the paired file {longer_path} contains it."
            raise BadRecordError(shard[row.index(None)], index, problem)
        yield row
