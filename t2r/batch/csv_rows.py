"""Decodes the rows of CSV files."""

import math
from collections.abc import Iterator
from typing import override

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from t2r.batch.request import RowRequest
from t2r.batch.rows import Chunk, FeatureColumn, Rows
from t2r.batch.values import create_feature_column, unflatten_last_axis
from t2r.errors import T2RError
from t2r.io.csv.cells import parse_cells
from t2r.io.csv.lists import LIST_START_PATTERN, parse_lists
from t2r.io.csv.reader import CsvBlock, CsvFile
from t2r.io.json_lines import parse_json
from t2r.schema.spec import ArraySpec


def read_csv_chunks(path: str, max_rows: int, encoding: str) -> Iterator[Chunk]:
    """Returns the rows of a CSV file in chunks of at most `max_rows`."""
    file = CsvFile(path, encoding)
    return (_CsvChunk(file, block) for block in file.read_blocks(max_rows))


def resolve_csv_columns(
    file: CsvFile, request: RowRequest
) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Returns the columns of each feature, and the input column of each passthrough column.

    Raises:
        T2RError: A column is missing, or a feature's column count does not match its shape.
    """
    feature_columns = request.resolve_features(file.resolver)
    for key, columns in feature_columns.items():
        spec = request.specs[key]
        value_count = math.prod(size or 0 for size in spec.example_shape)
        if not _has_variable_size(spec) and len(columns) not in (1, value_count):
            raise T2RError(
                f"{file.path} has {len(columns)} columns for '{key}', from '{columns[0]}' to "
                f"'{columns[-1]}', but its shape {spec.example_shape} requires {value_count}."
            )
    return feature_columns, request.resolve_passthrough(file.resolver)


class _CsvChunk(Chunk):
    def __init__(self, file: CsvFile, block: CsvBlock) -> None:
        self.source = file.path
        self._file = file
        self._block = block

    @override
    def decode_rows(self, request: RowRequest) -> Rows:
        feature_columns, passthrough_columns = resolve_csv_columns(self._file, request)
        used_columns = {*passthrough_columns.values()}.union(*feature_columns.values())
        line_numbers, cells, errors = self._file.parse_block(self._block, used_columns)
        passthrough = {name: cells[column] for name, column in passthrough_columns.items()}
        rows = Rows(line_numbers, {}, passthrough, errors)
        for key, columns in feature_columns.items():
            feature_cells = pa.concat_arrays([cells[column] for column in columns])
            spec = request.specs[key]
            rows.features[key] = self._decode_feature(key, spec, feature_cells, columns, rows)
        return rows

    def _decode_feature(
        self, key: str, spec: ArraySpec, cells: pa.Array, columns: list[str], rows: Rows
    ) -> FeatureColumn:
        """Decodes one column per value, or one column of lists, and records errors in `rows`.

        `cells` is the concatenation of the cells of `columns`.
        """
        row_count = len(rows.positions)
        values, errors = parse_cells(cells, spec.numpy_dtype, self._file.layout.decimal_separator)
        values = values.reshape(len(columns), row_count).T
        list_indices = _find_list_cells(cells, spec) if len(columns) == 1 else []
        if not (spec.is_optional or _has_variable_size(spec) or list_indices):
            _record_cell_errors(errors, columns, rows)
            return unflatten_last_axis(np.ascontiguousarray(values), spec)

        is_nonempty = pc.binary_length(cells).to_numpy().reshape(len(columns), row_count).T > 0
        trimmed_lengths = (is_nonempty * np.arange(1, len(columns) + 1)).max(axis=1, initial=0)
        is_absent = (trimmed_lengths == 0) & spec.is_optional
        # Trailing empty cells shorten a variable-length feature.
        lengths = (
            trimmed_lengths if _has_variable_size(spec) else np.where(is_absent, 0, len(columns))
        )
        errors = {
            index: message
            for index, message in errors.items()
            if index // row_count < lengths[index % row_count]
        }
        row_values: list[object] = [
            None if is_absent[index] else values[index, : lengths[index]]
            for index in range(row_count)
        ]
        if list_indices:
            for index, value in _parse_list_cells(cells, list_indices, spec).items():
                errors.pop(index, None)
                if isinstance(value, T2RError):
                    errors[index] = str(value)
                else:
                    row_values[index] = value
        _record_cell_errors(errors, columns, rows)
        feature, errors = create_feature_column(row_values, key, spec)
        rows.record_errors(errors)
        return feature


def _has_variable_size(spec: ArraySpec) -> bool:
    return None in spec.example_shape or spec.varlen_default_value is not None


def _find_list_cells(cells: pa.Array, spec: ArraySpec) -> list[int]:
    if not spec.example_shape:
        return []
    pattern = r"^\[" if spec.numpy_dtype.hasobject else f"^{LIST_START_PATTERN}"
    return pc.indices_nonzero(pc.match_substring_regex(cells, pattern)).to_pylist()


def _parse_list_cells(cells: pa.Array, indices: list[int], spec: ArraySpec) -> dict[int, object]:
    """Returns the value or the T2RError of the cells at `indices`."""
    results: dict[int, object] = {}
    invalid_indices = []
    for index, text in zip(indices, cells.take(indices).to_pylist(), strict=True):
        try:
            results[index] = parse_json(text)
        except T2RError as error:
            results[index] = error
            invalid_indices.append(index)
    if invalid_indices and not spec.numpy_dtype.hasobject:
        lists = parse_lists(cells.take(invalid_indices), spec.numpy_dtype)
        for position, index in enumerate(invalid_indices):
            message = lists.errors.get(position)
            results[index] = T2RError(message) if message else lists.get_array(position)
    return results


def _record_cell_errors(errors: dict[int, str], columns: list[str], rows: Rows) -> None:
    """Records `errors`, whose keys are indices into the concatenated cells of `columns`."""
    for cell_index, message in sorted(errors.items()):
        column_index, row_index = divmod(cell_index, len(rows.positions))
        rows.record_errors({row_index: f"column '{columns[column_index]}': {message}"})
