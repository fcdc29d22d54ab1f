"""Decodes rows that are mappings: the lines of a JSON Lines file, or the elements of a pipeline."""

import functools
from collections.abc import Mapping, Sequence
from typing import override

import numpy as np

from t2r.batch.request import RowRequest
from t2r.batch.rows import Chunk, Rows
from t2r.batch.values import create_feature_column
from t2r.errors import T2RError
from t2r.io.json_lines import parse_json_lines
from t2r.io.text_files import TextBlock
from t2r.predictors.inputs import flatten_features
from t2r.schema.key_resolver import KeyResolver


class JsonChunk(Chunk):
    """A block of the JSON Lines file `source`."""

    def __init__(self, source: str, block: TextBlock) -> None:
        self.source = source
        self._block = block

    @override
    def decode_rows(self, request: RowRequest) -> Rows:
        objects, errors = parse_json_lines(self._block)
        rows = _decode_objects(objects, request)
        rows.errors |= errors
        return rows


class ObjectChunk(Chunk):
    """Flat or nested dicts of lists or arrays. A row's position is its index in `objects`."""

    position_unit = "row"

    def __init__(self, objects: Sequence[object]) -> None:
        self._objects = objects

    @override
    def decode_rows(self, request: RowRequest) -> Rows:
        return _decode_objects(dict(enumerate(self._objects)), request)


def _decode_objects(objects_by_position: Mapping[int, object], request: RowRequest) -> Rows:
    @functools.cache
    def resolve_features(keys: tuple[str, ...]) -> dict[str, list[str]]:
        return request.resolve_features(KeyResolver(keys, "the row"), is_single_row=True)

    @functools.cache
    def resolve_passthrough(keys: tuple[str, ...]) -> dict[str, str]:
        return request.resolve_passthrough(KeyResolver(keys, "the row"))

    positions = []
    errors = {}
    feature_values: dict[str, list[object]] = {key: [] for key in request.specs}
    passthrough: dict[str, list[object]] = {name: [] for name in request.passthrough}
    for position, row in objects_by_position.items():
        try:
            if not isinstance(row, Mapping):
                raise T2RError(f"expected an object with keys, found {type(row).__name__}.")
            leaves = flatten_features(row, keep_none=True)
            feature_columns = resolve_features(tuple(leaves))
            fields = {**leaves, **row}  # A passthrough column may be a nested object.
            passthrough_columns = (
                resolve_passthrough(tuple(map(str, fields))) if passthrough else {}
            )
        except T2RError as error:
            errors[position] = str(error)
            continue
        positions.append(position)
        for key, values in feature_values.items():
            elements = [leaves[name] for name in feature_columns.get(key, ())]
            while elements and elements[-1] is None:  # Like trailing empty cells in CSV.
                elements.pop()
            values.append(elements[0] if len(elements) == 1 else elements or None)
        for name, column in passthrough_columns.items():
            passthrough[name].append(fields[column])
    rows = Rows(np.array(positions, int), {}, passthrough, errors)
    for key, values in feature_values.items():
        if any(value is not None for value in values):
            rows.features[key], value_errors = create_feature_column(
                values, key, request.specs[key]
            )
            rows.record_errors(value_errors)
    return rows
