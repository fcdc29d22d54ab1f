"""Runs a model over rows, such that no row's result or failure depends on the other rows."""

import functools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from t2r.batch.models import ModelFactory
from t2r.batch.per_process import PerProcess
from t2r.batch.record_output import RecordFeature
from t2r.batch.request import RowRequest
from t2r.batch.rows import BadRow, Chunk, PassthroughColumn, Rows, apply_with_bisection
from t2r.batch.unpadding import remove_padding
from t2r.errors import T2RError, require_positive

_VALUES_PER_BATCH = 2**20
_MAX_BATCH_SIZE = 2**14
_ASSUMED_AXIS_SIZE = 64  # For an axis of variable size.

ColumnsByFeature = Mapping[str, str | Sequence[str]]


class MappedChunk(NamedTuple):
    """The result of one chunk.

    Attributes:
        row_count: The number of rows that have an output.
        outputs: The model's outputs for those rows, by key.
        passthrough: The passthrough columns of those rows, by output name.
        bad_rows: The other rows.
    """

    row_count: int
    outputs: dict[str, pa.Array]
    passthrough: dict[str, PassthroughColumn]
    bad_rows: list[BadRow]

    def merge_columns(self) -> dict[str, pa.Array | list[object]]:
        """Returns the passthrough and output columns, with record features as Python values."""
        columns = dict(self.passthrough)
        for name, column in columns.items():
            if isinstance(column, list):
                columns[name] = [
                    value.convert_to_python() if isinstance(value, RecordFeature) else value
                    for value in column
                ]
        return columns | self.outputs

    def iterate_rows(self) -> Iterator[dict[str, object]]:
        """Yields each output row as a dict of Python values."""
        columns = self.merge_columns()
        for values in zip(*map(convert_to_list, columns.values()), strict=True):
            yield dict(zip(columns, values, strict=True))


class RowMapper:
    """Maps chunks of rows to outputs. It is picklable, and loads the model once per process.

    Args:
        model_factory: Provides the model.
        passthrough: Input columns to copy to the output. 'new=old' renames a column.
        columns: Explicit input columns by feature key.
        batch_size: The maximum number of rows per model call. The default depends on the specs.
    """

    def __init__(
        self,
        model_factory: ModelFactory,
        passthrough: Sequence[str] = (),
        columns: ColumnsByFeature | None = None,
        batch_size: int | None = None,
    ) -> None:
        require_positive(batch_size=batch_size)
        self._model_factory = model_factory
        self._batch_size = batch_size
        entries = [entry.partition("=") for entry in ensure_list(passthrough)]
        input_columns = {name.strip(): (column or name).strip() for name, _, column in entries}
        if len(input_columns) < len(entries):
            raise T2RError(f"passthrough has duplicate output names: {list(passthrough)}.")
        feature_columns = {key: ensure_list(names) for key, names in (columns or {}).items()}
        self._request = PerProcess(
            functools.partial(_create_request, model_factory, input_columns, feature_columns)
        )

    @property
    def request(self) -> RowRequest:
        """What to read from each row. The first access loads the model."""
        return self._request.get_value()

    @property
    def batch_size(self) -> int:
        """The maximum number of rows per model call."""
        manifest = self.request.manifest
        values_per_row = sum(
            math.prod(size or _ASSUMED_AXIS_SIZE for size in spec.example_shape)
            for spec in [*manifest.features.values(), *manifest.outputs.values()]
            if spec.shape is not None
        )
        return self._batch_size or min(
            _VALUES_PER_BATCH // (values_per_row + 1) + 1, _MAX_BATCH_SIZE
        )

    def map_chunk(self, chunk: Chunk) -> MappedChunk:
        """Decodes `chunk` and runs the model. The output rows keep their order."""
        rows = chunk.decode_rows(self.request)
        index_batches = []
        output_batches = []
        for group in _group_by_shape(rows):
            for indices, result in apply_with_bisection(
                functools.partial(self._run_model, rows), group
            ):
                if isinstance(result, Exception):
                    rows.record_errors({indices[0]: _format_model_error(result)})
                else:
                    _validate_batch_axis(result, len(indices))
                    index_batches.append(indices)
                    output_batches.append(remove_padding(result))
        bad_rows = [BadRow(chunk.source, *error) for error in sorted(rows.errors.items())]
        if not output_batches:
            return MappedChunk(0, {}, {}, bad_rows)
        indices = np.concatenate(index_batches)
        outputs = output_batches[0]
        if len(output_batches) > 1:
            order = np.argsort(indices)
            indices = indices[order]
            outputs = {
                key: pa.concat_arrays([batch[key] for batch in output_batches]).take(order)
                for key in outputs
            }
        passthrough = {
            name: [column[i] for i in indices] if isinstance(column, list) else column.take(indices)
            for name, column in rows.passthrough.items()
        }
        return MappedChunk(len(indices), outputs, passthrough, bad_rows)

    def _run_model(self, rows: Rows, indices: np.ndarray) -> dict[str, np.ndarray]:
        batch = {}
        for key, column in rows.features.items():
            if isinstance(column, np.ndarray):
                batch[key] = column[indices]
            elif column[indices[0]] is not None:
                batch[key] = np.stack([np.asarray(column[index]) for index in indices])
        if len(indices) == 1:  # Without the batch axis, an error message shows the row's shape.
            batch = {key: values[0, ...] for key, values in batch.items()}
        model = self._model_factory.get_value()
        arrays, _ = model.input_validator(batch)
        if not batch:  # All features are optional, and these rows have none.
            arrays = [np.repeat(array, len(indices), 0) for array in arrays]
        return model.compute_outputs(arrays)


def ensure_list(names: str | Sequence[str]) -> list[str]:
    """Returns `names` as a list. A string is one name."""
    return [names] if isinstance(names, str) else list(names)


def convert_to_list(column: pa.Array | list[object]) -> list[object]:
    """Returns the Python values of a column."""
    return column if isinstance(column, list) else column.to_pylist()


def _create_request(
    model_factory: ModelFactory, passthrough: dict[str, str], columns: dict[str, list[str]]
) -> RowRequest:
    return RowRequest(model_factory.get_value().manifest, passthrough, columns)


def _group_by_shape(rows: Rows) -> Iterable[np.ndarray]:
    """Groups the indices of the valid rows to avoid padding, which a model might not ignore."""
    valid_indices = np.flatnonzero(~np.isin(rows.positions, list(rows.errors)))
    list_columns = [column for column in rows.features.values() if isinstance(column, list)]
    if not list_columns:
        return [valid_indices]
    groups: dict[tuple[object, ...], list[int]] = {}
    for index in valid_indices.tolist():
        shapes = tuple(getattr(column[index], "shape", None) for column in list_columns)
        groups.setdefault(shapes, []).append(index)
    return map(np.array, groups.values())


def _validate_batch_axis(outputs: dict[str, np.ndarray], row_count: int) -> None:
    for key, values in outputs.items():
        if values.shape[:1] != (row_count,):
            raise T2RError(
                f"The output '{key}' has the shape {values.shape} for {row_count} rows. "
                "Its first axis must have one element per row."
            )


def _format_model_error(error: Exception) -> str:
    """Returns one line, without the stack trace and node names that TensorFlow adds."""
    if isinstance(error, T2RError):
        return " ".join(line.strip() for line in str(error).splitlines())
    lines = (getattr(error, "message", None) or str(error)).splitlines()
    reasons = [line for line in lines if line.strip() and not re.match(r"\s*\[\[|  File ", line)]
    return f"the model failed: {reasons[-1].strip() if reasons else type(error).__name__}"
