"""Specifies what to read from each row, and resolves features to the columns of an input."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from t2r.errors import T2RError, find_closest_name, format_suggestion
from t2r.modes import SAMPLING_SEED
from t2r.schema.key_resolver import KeyResolver, KeySelection, parse_slice
from t2r.schema.manifest import Manifest

_MIN_MISSPELLING_SIMILARITY = 0.8  # With less, 'source' would count as a misspelling of 'force'.


class RowRequest:
    """The features and passthrough columns to read from each row.

    Args:
        manifest: The manifest of the model.
        passthrough: The input column for each output column that is copied.
        columns: Explicit input columns by feature key, which override the specs' names and keys.

    Attributes:
        specs: The specs of the features, and of their auxiliary tensors, which are optional.
    """

    def __init__(
        self,
        manifest: Manifest,
        passthrough: Mapping[str, str],
        columns: Mapping[str, Sequence[str]],
    ) -> None:
        self.manifest = manifest
        self.passthrough = passthrough
        self.columns = columns
        self.specs = manifest.features | {
            key: dataclasses.replace(spec, is_optional=True)
            for key, spec in manifest.companions.items()
        }
        if unknown_keys := columns.keys() - self.specs.keys():
            key = min(unknown_keys)
            suggestion = format_suggestion(key, manifest.features)
            raise T2RError(f"The model has no feature '{key}'. {suggestion}")
        if conflicting_names := passthrough.keys() & manifest.outputs.keys():
            name = min(conflicting_names)
            raise T2RError(
                f"The passthrough column '{name}' has the name of an output. Rename it, "
                f"as in true_{name}={passthrough[name]}."
            )

    def resolve_features(
        self, resolver: KeyResolver, is_single_row: bool = False
    ) -> dict[str, list[str]]:
        """Returns the columns of each feature that has any: one in total, or one per value.

        Args:
            resolver: Has the column names of the input.
            is_single_row: Whether the names are the keys of one row, which may omit the explicit
                columns of an optional feature.

        Raises:
            T2RError: A required feature has no column, or an optional feature seems misspelled.
        """
        columns = {key: self._resolve_feature(key, resolver, is_single_row) for key in self.specs}
        used_names = {*map(resolver.find_key, self.passthrough.values())}.union(*columns.values())
        unused_names = [name for name in resolver.keys if name not in used_names]
        for key in self.manifest.features:
            if not columns[key] and key != SAMPLING_SEED:
                self._validate_absent_feature(key, unused_names, resolver.description)
        return {key: names for key, names in columns.items() if names}

    def resolve_passthrough(self, resolver: KeyResolver) -> dict[str, str]:
        """Returns the input's spelling of each passthrough column, by output name."""
        return {
            name: resolver.require_key(column, "column")
            for name, column in self.passthrough.items()
        }

    def _resolve_feature(self, key: str, resolver: KeyResolver, is_single_row: bool) -> list[str]:
        spec = self.specs[key]
        if key in self.columns:
            names = self.columns[key]
            if is_single_row and spec.is_optional and not any(map(resolver.find_key, names)):
                return []
            return [resolver.require_key(name, "column") for name in names]
        if key in self.manifest.companions:  # A log's 'Path Length' must not truncate 'path'.
            return []
        name = spec.name or key
        if column := resolver.find_key(name) or resolver.find_key(key):
            return [column]
        if parse_slice(name)[1]:  # As in training, 'state[:2]' selects from indexed columns.
            selections = resolver.find_selections(name)
            value_count = math.prod(size or 0 for size in spec.example_shape)
            if len(selections) == value_count and all(map(_is_indexed_column, selections)):
                return [selection.key for selection in selections]
        if not spec.example_shape:
            return []
        return resolver.find_indexed_keys(name) or resolver.find_indexed_keys(key)

    def _validate_absent_feature(self, key: str, unused_names: list[str], source: str) -> None:
        name = self.specs[key].name or key
        if not self.specs[key].is_optional:
            raise T2RError(
                f"{source} has no column for the feature '{name}'. "
                f"{format_suggestion(name, unused_names)} To specify its columns, pass "
                f"--columns='{key}=A,B'."
            )
        for expected_name in self.columns.get(key, [name]):
            if match := find_closest_name(expected_name, unused_names, _MIN_MISSPELLING_SIMILARITY):
                raise T2RError(
                    f"{source} lacks the optional feature '{expected_name}', but has '{match}'. "
                    f"Use it with --columns='{key}={match}', or ignore it with --columns='{key}='."
                )


def _is_indexed_column(selection: KeySelection) -> bool:
    return selection.last_axis == slice(None)
