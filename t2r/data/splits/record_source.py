"""Separates records by a hash of their content, so that changes to the files have no effect."""

import contextlib
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Self, override

from absl import logging

from t2r.data.batch_request import BatchRequest
from t2r.data.record_set import RecordSet
from t2r.data.splits.source import MAX_COMPARED_BYTES, DatasetDescription, Source
from t2r.episodes.paths import resolve_path
from t2r.modes import ModeKeys
from t2r.preprocessors import AbstractPreprocessor
from t2r.records.files import BadRecordError, read_records

if TYPE_CHECKING:
    from t2r.data.record_input_generators import RecordInputGenerator

_SAMPLE_SIZE = 32
_MAX_COMPARED_RECORDS = 100_000


class RecordSource(Source):
    """The files that a RecordInputGenerator reads in `mode`."""

    allows_partial_overlap = False

    def __init__(
        self, generator: RecordInputGenerator, preprocessor: AbstractPreprocessor, mode: ModeKeys
    ) -> None:
        self.eval_fraction = generator.eval_fraction
        self._mode = mode
        self._holdout_fractions = generator.holdout_fractions
        self._holdout_fractions[mode] = 0  # A holdout of tasks would omit some files.
        request = BatchRequest.from_preprocessor(preprocessor, mode)
        self._record_sets = generator.open_reader(request).record_sets
        del self._holdout_fractions[mode]

    @override
    def get_locations(self) -> set[str]:
        return {path for record_set in self._record_sets for path in _resolve_paths(record_set)}

    @override
    def exclude_holdout(
        self, fraction: float, stored_datasets: Sequence[DatasetDescription]
    ) -> list[DatasetDescription]:
        self._holdout_fractions[self._mode] = fraction
        if fraction:
            logging.info(f"Holding out {fraction:.0%} of the records, selected by their content.")
        return [
            DatasetDescription(
                locations=_resolve_paths(record_set),
                sample=list(map(zlib.crc32, _read_records(record_set, _SAMPLE_SIZE))),
                size=record_set.file_bytes,
            )
            for record_set in self._record_sets
        ]

    @override
    def select_holdout(
        self, fraction: float, datasets: Sequence[DatasetDescription], compare_samples: bool
    ) -> bool:
        locations = {path for dataset in datasets for path in dataset["locations"]}
        is_shared = not locations.isdisjoint(self.get_locations())
        if compare_samples and datasets and not is_shared:
            fingerprints = set(map(zlib.crc32, self._read_prefix()))
            samples = (set(dataset["sample"]) for dataset in datasets)
            is_shared = any(2 * len(sample & fingerprints) > len(sample) for sample in samples)
        if is_shared:
            self._holdout_fractions[self._mode] = fraction
        return is_shared

    @override
    def remove_duplicates(self, training_source: Self) -> bool:
        """Equal records also occur by chance, so only a majority of duplicates counts as a copy."""
        if self._holdout_fractions.get(self._mode):
            return True
        training_hashes = set(map(hash, training_source._read_prefix()))
        eval_hashes = set(map(hash, self._read_prefix()))
        return 2 * len(eval_hashes & training_hashes) <= len(eval_hashes)

    def _read_prefix(self) -> Iterator[bytes]:
        for record_set in self._record_sets:
            byte_count = 0
            for record in _read_records(record_set, _MAX_COMPARED_RECORDS):
                yield record
                byte_count += len(record)
                if byte_count > MAX_COMPARED_BYTES:
                    break


def _resolve_paths(record_set: RecordSet) -> list[str]:
    return [resolve_path(shard[0]) for shard in record_set.shards]


def _read_records(record_set: RecordSet, limit: int) -> Iterator[bytes]:
    """Returns the first records. It skips corrupt records, which the input pipeline reports."""

    def read_shard(paths: Sequence[str]) -> Iterator[bytes]:
        readers = [read_records(path, yield_errors=True) for path in paths]
        with contextlib.suppress(BadRecordError):
            for row in zip(*readers, strict=False):
                if all(isinstance(record, bytes) for record in row):
                    yield b"".join(row)

    records = itertools.chain.from_iterable(map(read_shard, record_set.shards))
    return itertools.islice(records, limit)
