"""Validates and fingerprints the examples of any input generator, by reading its batches."""

import dataclasses
import zlib
from collections.abc import Iterable

import numpy as np

from t2r.data.batch_paths import flatten_batch
from t2r.errors import T2RError
from t2r.preprocessors.abstract_preprocessor import Batch

MAX_REPORTED_PROBLEMS = 10
# Bounds validation by default, since a generator's evaluation data may be infinite.
_DEFAULT_MAX_EXAMPLES = 100_000
_MAX_FINGERPRINT_COUNT = 1024
_MAX_FINGERPRINT_BYTES = 2**26


@dataclasses.dataclass
class DataReport:
    """The result of `AbstractInputGenerator.validate_data`.

    Attributes:
        record_count: The number of records or examples that were validated.
        bad_record_count: How many of them are invalid.
        problems: Error messages. It is empty if training would accept the data.
    """

    record_count: int = 0
    bad_record_count: int = 0
    problems: list[str] = dataclasses.field(default_factory=list)


def validate_examples(
    batches: Iterable[Batch], source_name: str, max_records: int | None, require_finite: bool
) -> DataReport:
    """Reads `batches` until they end, fail or reach `max_records`, and reports bad examples."""
    report = DataReport()
    try:
        for arrays in map(_convert_to_arrays, batches):
            problems = _find_non_finite_rows(arrays) if require_finite else {}
            for row_index, path in sorted(problems.items()):
                location = f"{source_name}, example {report.record_count + row_index}"
                report.problems.append(f"{location}: {path} is not finite.")
            del report.problems[MAX_REPORTED_PROBLEMS:]
            report.bad_record_count += len(problems)
            report.record_count += len(next(iter(arrays.values())))
            if report.record_count >= (max_records or _DEFAULT_MAX_EXAMPLES):
                break
    except T2RError as error:
        report.bad_record_count += 1
        report.problems.append(f"{source_name}, after {report.record_count} examples: {error}")
    return report


def fingerprint_examples(batches: Iterable[Batch]) -> set[int]:
    """Returns the CRC-32 of each example in a bounded prefix of `batches`."""
    fingerprints: list[int] = []
    byte_count = 0
    for arrays in map(_convert_to_arrays, batches):
        for example in zip(*(arrays[path] for path in sorted(arrays)), strict=True):
            content = b"".join(map(_serialize_value, example))
            fingerprints.append(zlib.crc32(content))
            byte_count += len(content)
            if len(fingerprints) >= _MAX_FINGERPRINT_COUNT or byte_count >= _MAX_FINGERPRINT_BYTES:
                return set(fingerprints)
    return set(fingerprints)


def _convert_to_arrays(batch: Batch) -> dict[str, np.ndarray]:
    return {path: tensor.numpy() for path, tensor in flatten_batch(batch).items()}


def _find_non_finite_rows(arrays: dict[str, np.ndarray]) -> dict[int, str]:
    """Returns the path of a non-finite array for each row index that has any."""
    return {
        int(row_index): path
        for path, array in arrays.items()
        if array.dtype.kind == "f"
        for row_index in np.nonzero(~np.isfinite(array))[0]
    }


def _serialize_value(value: np.ndarray | bytes) -> bytes:
    if isinstance(value, bytes):
        return value
    return b"".join(value.flat) if value.dtype.hasobject else value.tobytes()
