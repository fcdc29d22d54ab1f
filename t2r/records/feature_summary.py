"""Accumulates the statistics of one stored feature, and infers a spec from them."""

import collections
import dataclasses
import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from t2r.records.byte_formats import read_image_header, read_tensor_spec
from t2r.specs import ExtendedTensorSpec

DTYPES_BY_KIND = {"float": tf.float32, "int64": tf.int64, "bytes": tf.string}
SAMPLE_IMAGE_COUNT = 6

_SAMPLE_VALUE_COUNT = 10_000
_MAX_FORMATS_PER_ENCODING = 64
_IMAGE_ENCODINGS = ("jpeg", "png")


class _BytesFormat(NamedTuple):
    encoding: str
    dtype: str
    shape: tuple[int, ...]


@dataclasses.dataclass
class _Range:
    low: float = math.inf
    high: float = -math.inf

    def include_values(self, values: np.ndarray) -> None:
        if values.size:
            self.low = min(self.low, values.min().item())
            self.high = max(self.high, values.max().item())

    def to_json(self) -> list[float] | None:
        return [self.low, self.high] if self.low <= self.high else None


class FeatureSummary:
    """The statistics of the values that records store under one name.

    Attributes:
        kinds: The number of records that have a 'bytes', 'float' or 'int64' value, by kind.
        sample: A uniform random sample of the finite numbers, or of the image files.
        total_step_count: For a sequence, the number of steps in all records.
    """

    def __init__(self, name: str, is_sequence: bool) -> None:
        self.name = name
        self.is_sequence = is_sequence
        self.kinds: collections.Counter[str] = collections.Counter()
        self.sample: np.ndarray = np.zeros(0)
        self.total_step_count = 0
        self._empty_step_count = 0
        self._non_finite_count = 0
        self._value_counts = _Range()
        self._step_counts = _Range()
        self._values = _Range()
        self._formats: set[_BytesFormat] = set()
        self._rng = np.random.default_rng(0)
        self._sample_priorities: np.ndarray = np.zeros(0)

    def add_records(self, feature_kind: str, feature: tf.RaggedTensor) -> None:
        """Adds the parsed feature of several records, whose values have the type `feature_kind`."""
        value_counts = np.diff(feature.nested_row_splits[-1].numpy())
        values = feature.flat_values.numpy()
        row_splits = feature.row_splits.numpy()
        value_splits = _compute_splits(value_counts)[row_splits] if self.is_sequence else row_splits
        if feature_kind == "bytes":  # An empty string counts as a missing value.
            is_nonempty = np.array([value != b"" for value in values], bool)
            value_splits = _compute_splits(is_nonempty)[value_splits]
            values = values[is_nonempty]
        if record_count := int(np.count_nonzero(np.diff(value_splits))):
            self.kinds[feature_kind] += record_count
        self._value_counts.include_values(value_counts[value_counts > 0])
        if self.is_sequence:
            self._step_counts.include_values(np.diff(row_splits))
            self._empty_step_count += int(np.count_nonzero(value_counts == 0))
            self.total_step_count += int(row_splits[-1])
        if feature_kind == "bytes":
            self._add_strings(values)
        else:
            self.add_numbers(values)

    def add_numbers(self, values: np.ndarray) -> None:
        """Adds a vector of numbers to the range, the non-finite count and the sample."""
        finite_values = values[np.isfinite(values)]
        self._non_finite_count += values.size - finite_values.size
        self._values.include_values(finite_values)
        self._update_sample(finite_values, _SAMPLE_VALUE_COUNT)

    @property
    def encoding(self) -> str:
        """'list' for numbers. For bytes, 'jpeg', 'png', 'tensor', 'text' or 'raw'."""
        encodings = {bytes_format.encoding for bytes_format in self._formats} or {"list"}
        if encodings == set(_IMAGE_ENCODINGS):
            return "jpeg"
        return encodings.pop() if len(encodings) == 1 else "raw"

    def infer_spec(self, record_count: int) -> ExtendedTensorSpec | None:
        """Returns a spec that reads the feature in all `record_count` records, if there is any."""
        if len(self.kinds) != 1:
            return None
        [kind] = self.kinds
        counts = self._value_counts
        value_count = int(counts.low) if counts.low == counts.high else None
        shape = [] if kind == "bytes" and value_count == 1 else [value_count]
        dtype = DTYPES_BY_KIND[kind]
        data_format = None
        element_shape = self._infer_element_shape()
        # A list of encoded elements is readable only if they are images.
        if element_shape is not None and (self.encoding in _IMAGE_ENCODINGS or not shape):
            shape += element_shape
            dtype = next(iter(self._formats)).dtype
            data_format = self.encoding
        is_optional = self.kinds.total() < record_count or self._empty_step_count > 0
        return ExtendedTensorSpec(shape, dtype, None, is_optional, self.is_sequence, data_format)

    def to_json(self, record_count: int, spec: ExtendedTensorSpec | None) -> dict[str, object]:
        """Returns this feature's entry in the output of `t2r inspect --json`."""
        return {
            "type": " or ".join(self.kinds) or None,
            "shape": spec and spec.shape.as_list(),
            "encoding": self.encoding,
            "missing": 1 - self.kinds.total() / record_count,
            "range": self._values.to_json(),
            "not_finite": self._non_finite_count,
            "values": self._value_counts.to_json(),
            "steps": self._step_counts.to_json(),
        }

    def _infer_element_shape(self) -> list[int | None] | None:
        """Returns the common shape of the decoded strings, or None if no spec can decode them."""
        dtypes = {bytes_format.dtype for bytes_format in self._formats}
        if self.encoding in ("list", "text") or len(dtypes) != 1:
            return None
        shapes = {bytes_format.shape for bytes_format in self._formats}
        axis_sizes = zip(*shapes, strict=False)
        shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in axis_sizes]
        if self.encoding in _IMAGE_ENCODINGS:
            return [*shape[:-1], max(image_shape[-1] for image_shape in shapes)]
        has_fixed_rank = len(set(map(len, shapes))) == 1
        return shape if has_fixed_rank and None not in shape[1:] else None

    def _add_strings(self, values: np.ndarray) -> None:
        formats = list(map(_detect_format, values))
        for new_format in set(formats) - self._formats:
            count = sum(other.encoding == new_format.encoding for other in self._formats)
            if count < _MAX_FORMATS_PER_ENCODING:
                self._formats.add(new_format)
        is_image = np.array([encoding in _IMAGE_ENCODINGS for encoding, _, _ in formats], bool)
        self._update_sample(values[is_image], SAMPLE_IMAGE_COUNT)

    def _update_sample(self, values: np.ndarray, sample_size: int) -> None:
        """Keeps the `sample_size` values with the lowest random priorities."""
        priorities = self._rng.random(len(values), np.float32)
        threshold = self._sample_priorities.max() if len(self.sample) >= sample_size else 1
        is_candidate = priorities <= threshold
        if is_candidate.any() and len(self.kinds) <= 1:
            priorities = np.append(self._sample_priorities, priorities[is_candidate])
            indices = np.argsort(priorities)[:sample_size]
            self.sample = np.append(self.sample.astype(values.dtype), values[is_candidate])[indices]
            self._sample_priorities = priorities[indices]


def _compute_splits(counts: np.ndarray) -> np.ndarray:
    return np.append(0, np.cumsum(counts))


def _detect_format(data: bytes) -> _BytesFormat:
    if header := read_image_header(data):
        return _BytesFormat(header.format, "uint16" if header.bits == 16 else "uint8", header.shape)
    if spec := read_tensor_spec(data):
        return _BytesFormat("tensor", spec.dtype.name, tuple(spec.shape))
    if "".join(data.decode(errors="surrogateescape").split()).isprintable():
        return _BytesFormat("text", "string", ())
    return _BytesFormat("raw", "uint8", (len(data),))
