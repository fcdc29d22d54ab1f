"""Maps each spec to the entries of an observation or an episode that provide its value."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from t2r.errors import wrap_errors
from t2r.schema.key_resolver import KeyResolver, KeySelection, parse_slice
from t2r.schema.spec import ArraySpec

_SelectionsByName = dict[str, list[KeySelection]]


class Source(NamedTuple):
    """The entries that provide the value of one spec.

    Attributes:
        selections: The entries, or slices of them, to concatenate along the last axis.
        lag: The number of steps by which the value precedes the current step.
    """

    selections: list[KeySelection]
    lag: int

    def read_value(self, entries: Mapping[str, Any]) -> Any:
        """Returns the selected value. A single unsliced entry is returned unconverted."""
        key, last_axis = self.selections[0]
        if last_axis is None:
            return entries[key]
        keys = [selection.key for selection in self.selections]
        with wrap_errors(f"The value in {keys}"):
            if last_axis == slice(None):
                return np.stack([entries[key] for key in keys], -1)
            return np.atleast_1d(entries[key])[..., last_axis]


class SourceResolver:
    """Maps specs to the entries that a caller provides.

    A spec's column is what training read from the episodes: its name, or else its key. An entry
    under that column is the value of the current step. In an observation, a column that the model
    predicts is not known yet, so its entry is the value of the previous step. An entry under a key
    that differs from the column is the newest step of a window that ends in the past.

    A key such as 'last_action' or 'prev_state' with such a window counts as differing from its
    column even without a name, because exports of version 0.1.0 do not record `rename`.

    If no entry equals the column or the key, `KeyResolver` matches other spellings, as in training.

    Args:
        features: The specs of the features, without auxiliary tensors.
        labels: The specs of the labels.
        action_key: The label that the policy uses as its action.

    Attributes:
        feature_columns: The column of each feature, by key.
    """

    def __init__(
        self, features: Mapping[str, ArraySpec], labels: Mapping[str, ArraySpec], action_key: str
    ) -> None:
        self._last_offsets = {key: _get_offsets(spec)[-1] for key, spec in features.items()}
        self._label_columns = {key: spec.name or key for key, spec in labels.items()}
        self.feature_columns = {key: spec.name or key for key, spec in features.items()}
        action_spec = labels.get(action_key)
        for key, spec in features.items():
            if action_spec and _is_renamed_action(key, spec, action_key, action_spec):
                self.feature_columns[key] = self._label_columns[action_key]
        observed_columns = {
            column for key, column in self.feature_columns.items() if self._last_offsets[key] >= 0
        }
        self._predicted_columns = {
            self._label_columns[key] for key, spec in labels.items() if spans_current_step(spec)
        } - observed_columns

    def find_observation_sources(self, entry_keys: Collection[str]) -> dict[str, Source]:
        """Returns, by key, the source of each feature that one step's observation provides."""
        entries = _resolve_entries(entry_keys, self.feature_columns.items(), "the observation")
        sources = {}
        for key, column in self.feature_columns.items():
            is_predicted = column in self._predicted_columns
            prefers_key = key == column or is_predicted or self._last_offsets[key] > 0
            has_column = _has_column(column, entries, self.feature_columns)
            if has_column and not (prefers_key and key in entries):
                sources[key] = Source(entries[column], int(is_predicted))
            elif key in entries:
                sources[key] = Source(entries[key], self._get_key_lag(key) or int(is_predicted))
        return sources

    def find_episode_sources(self, entry_keys: Collection[str]) -> dict[str, Source]:
        """Returns the sources that an episode provides, by 'features/<key>' or 'labels/<key>'."""
        spec_columns = [*self.feature_columns.items(), *self._label_columns.items()]
        entries = _resolve_entries(entry_keys, spec_columns, "the episode")
        sources = {}
        for group, columns in (("features", self.feature_columns), ("labels", self._label_columns)):
            all_columns = dict(spec_columns) | columns
            for key, column in columns.items():
                path = f"{group}/{key}"
                lag = self._get_key_lag(key) if group == "features" else 0
                if path in entries:  # A feature and a label may have the same key.
                    sources[path] = Source(entries[path], lag)
                elif key != column and _has_column(column, entries, all_columns):
                    sources[path] = Source(entries[column], 0)
                elif key in entries:
                    sources[path] = Source(entries[key], lag)
        return sources

    def _get_key_lag(self, key: str) -> int:
        """Returns the lag of an entry under the key of a feature."""
        if self.feature_columns[key] == key and not _has_word(key, "prev|previous|last"):
            return 0
        return max(-self._last_offsets[key], 0)


def _resolve_entries(
    entry_keys: Collection[str], spec_columns: Collection[tuple[str, str]], description: str
) -> _SelectionsByName:
    """Returns the entries by their own keys, and by the names of specs that spell them otherwise.

    Args:
        entry_keys: The keys that the caller provides.
        spec_columns: The key and the column of each spec.
        description: Names the entries in error messages.
    """
    entries = {key: [KeySelection(key)] for key in entry_keys}
    declared_names = {name for names in spec_columns for name in names}
    # An entry that exactly names one spec must not replace the missing value of another spec.
    undeclared_keys = [key for key in entry_keys if key not in declared_names]
    for key, column in spec_columns:
        for name in (column, key):
            if key in entries or column in entries:
                break
            candidate_keys = entry_keys if parse_slice(name)[1] else undeclared_keys
            if selections := KeyResolver(candidate_keys, description).find_selections(name):
                entries[name] = selections
    return entries


def _has_column(column: str, entries: _SelectionsByName, columns: Mapping[str, str]) -> bool:
    """Returns whether `column` is an entry that no other spec needs as its key."""
    return column in entries and columns.get(column, column) in entries


def spans_current_step(spec: ArraySpec) -> bool:
    """Returns whether the offset 0 is between the first and the last step of a spec."""
    return _get_offsets(spec)[0] <= 0 <= _get_offsets(spec)[-1]


def _get_offsets(spec: ArraySpec) -> tuple[int, ...]:
    """Returns the step offsets of a spec. A spec without a window is the current step."""
    return spec.window or (0,)


def _is_renamed_action(key: str, spec: ArraySpec, action_key: str, action_spec: ArraySpec) -> bool:
    """Recognizes a key such as 'last_action' that a generator's `rename` mapped to the action."""
    return (
        spec.name is None
        and _get_offsets(spec)[-1] < 0
        and _has_word(key, f"{re.escape(action_key)}s?")
        and _count_step_values(spec) == _count_step_values(action_spec)
    )


def _has_word(key: str, pattern: str) -> bool:
    return re.search(rf"(?i)(^|[/_])({pattern})($|[/_])", key) is not None


def _count_step_values(spec: ArraySpec) -> int:
    return math.prod(size or 0 for size in spec.shape or ()) // len(_get_offsets(spec))
