"""Converts output columns to the content of a TFRecord file, without TensorFlow."""

import dataclasses
import itertools
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from t2r.io.json_lines import format_json
from t2r.io.record_frames import frame_record
from t2r.records.codec import encode_features


@dataclasses.dataclass(frozen=True)
class RecordFeature:
    """One feature of one record, as a flat array per step. A non-sequence has one step."""

    steps: list[np.ndarray]
    is_sequence: bool = False

    def convert_to_python(self) -> object:
        """Returns a list per step, or a scalar for one value. Floats get their shortest digits."""
        steps = [
            step.astype(str).astype(float) if step.dtype.kind == "f" else step
            for step in self.steps
        ]
        values = [step.item() if step.size == 1 else step.tolist() for step in steps]
        return values if self.is_sequence else values[0]


def encode_records(columns: Mapping[str, list[RecordFeature | None]]) -> bytes:
    """Returns one framed Example or SequenceExample per row. None omits a feature."""
    frames = []
    for row in zip(*columns.values(), strict=True):
        context = {}
        sequences = {}
        for name, feature in zip(columns, row, strict=True):
            if feature is None:
                continue
            # An empty step has no list, which a parser accepts for any dtype.
            if feature.is_sequence:
                sequences[name] = [step if step.size else None for step in feature.steps]
            else:
                context[name] = feature.steps[0] if feature.steps[0].size else None
        frames.append(frame_record(encode_features(context, sequences)))
    return b"".join(frames)


def convert_output_column(column: pa.Array, is_sequence: bool) -> list[RecordFeature | None]:
    """Converts a column of scalars or nested lists. A null becomes None."""
    if is_sequence:
        steps = _flatten_rows(column.values)
        rows = [steps[start:stop] for start, stop in itertools.pairwise(column.offsets.to_pylist())]
    else:
        rows = [[values] for values in _flatten_rows(column)]
    return [
        RecordFeature(row, is_sequence) if is_valid else None
        for row, is_valid in zip(rows, column.is_valid().to_pylist(), strict=True)
    ]


def convert_passthrough_value(value: object) -> RecordFeature | None:
    """Stores a value from a text file as text, because a record's floats would lose digits."""
    if value is None or isinstance(value, RecordFeature):
        return value
    text = value if isinstance(value, str | bytes) else format_json(value)
    data = text if isinstance(text, bytes) else text.encode(errors="backslashreplace")
    return RecordFeature([np.array([data], object)])


def _flatten_rows(column: pa.Array) -> list[np.ndarray]:
    """Returns the values of each row in a flat array, which is empty for a null."""
    validity = column.is_valid().to_pylist()
    offsets = np.arange(len(column) + 1)
    while pa.types.is_list(column.type):
        offsets = column.offsets.to_numpy()[offsets]
        column = column.values
    if column.null_count:  # Otherwise, the conversion to NumPy would produce floats.
        fill_value = b"" if column.type == pa.binary() else pa.scalar(0).cast(column.type)
        column = column.fill_null(fill_value)
    values = column.to_numpy(zero_copy_only=False)
    bounds = zip(itertools.pairwise(offsets.tolist()), validity, strict=True)
    return [values[start : stop if is_valid else start] for (start, stop), is_valid in bounds]
