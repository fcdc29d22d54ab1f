"""Applies the `rename` of the training data to observations that have the dataset's keys."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from t2r.errors import T2RError, wrap_errors
from t2r.policies.sources import Source, spans_current_step
from t2r.schema.key_resolver import KeyResolver, KeySelection, parse_slice
from t2r.schema.manifest import Manifest
from t2r.schema.spec import ArraySpec


class RenamedSource(NamedTuple):
    """The entries under the dataset's keys that provide the value of one feature.

    Attributes:
        selections: The entries, or slices of them, to concatenate along the last axis.
        lag: The number of steps by which the value precedes the current step.
        last_axis_shape: The size of the last axis of one step, or `()` for a scalar.
        override_key: An entry under the spec's name, which has precedence if it has that size.
    """

    selections: list[KeySelection]
    lag: int
    last_axis_shape: tuple[int | None, ...]
    override_key: str | None

    def is_overridden(self, entries: Mapping[str, Any]) -> bool:
        """Returns whether `entries[override_key]` takes precedence over `selections`."""
        if self.override_key is None:
            return False
        if self.last_axis_shape == (None,):
            return True
        with wrap_errors(f"The value of '{self.override_key}'"):
            shape = np.shape(entries[self.override_key])
        if self.last_axis_shape:
            return shape[-1:] == self.last_axis_shape
        return all(selection.key != self.override_key for selection in self.selections) or not shape

    def read_value(self, entries: Mapping[str, Any], is_batched: bool) -> Any:
        """Returns the selected value. With `is_batched`, the shape (1,) is a batch of scalars."""
        keys = [selection.key for selection in self.selections]
        if self.selections == [KeySelection(keys[0])]:
            return entries[keys[0]]
        with wrap_errors(f"The value in {keys}"):
            arrays = [
                np.asarray(Source([selection], self.lag).read_value(entries))
                for selection in self.selections
            ]
            shape = max((array.shape for array in arrays), key=len)
            has_value_axis = shape[is_batched:][-1:] == (1,)
            are_scalars = self.last_axis_shape == (len(arrays),) and not has_value_axis
            rank = len(shape) + are_scalars
            vectors = [array[..., None] if array.ndim < rank else array for array in arrays]
            value = np.concatenate(vectors, -1)
            return value if self.last_axis_shape else value.squeeze(-1)


class RenameResolver:
    """Maps the features that training has renamed to the entries of an observation.

    Args:
        features: The specs of the features, without auxiliary tensors.
        manifest: Provides the labels and the description of the training data.
    """

    def __init__(self, features: Mapping[str, ArraySpec], manifest: Manifest) -> None:
        self._renames = manifest.dataset_description.get("renames", [])
        self._shadowed_names = manifest.dataset_description.get("shadowed_names", [])
        self._names = {key: spec.name or key for key, spec in features.items()}
        self._features = features
        # A stored key that only labels read at the current step is not known at that step yet.
        self._predicted_keys = self._find_current_keys(manifest.labels)
        self._predicted_keys -= self._find_current_keys(features)

    def find_bare_array_key(self, array: Any) -> str | None:
        """Returns the stored key of all features, unless `array` is a feature's own value."""
        stored_keys = set().union(*map(self._get_stored_keys, self._names.values()))
        if len(stored_keys) != 1:
            return None
        if len(set(self._names.values())) == 1:
            shape = _get_last_axis_shape(next(iter(self._features.values())))
            with wrap_errors("The observation"):
                if shape in ((), (None,), np.shape(array)[-1:]):
                    return None
        return stored_keys.pop()

    def find_sources(
        self, entry_keys: Collection[str], named_sources: Mapping[str, Source]
    ) -> dict[str, RenamedSource]:
        """Returns, by key, the source of each renamed feature whose stored keys are all present.

        Args:
            entry_keys: The keys of the observation.
            named_sources: The sources that the observation provides under the specs' names.

        Raises:
            T2RError: The entries of a feature that has no named source are ambiguous.
        """
        sources = {}
        for key, name in self._names.items():
            try:
                selections = self._find_selections(name, entry_keys)
            except T2RError:
                if key in named_sources:
                    continue
                raise
            if selections:
                sources[key] = RenamedSource(
                    selections,
                    lag=int(self._get_stored_keys(name) <= self._predicted_keys),
                    last_axis_shape=_get_last_axis_shape(self._features[key]),
                    override_key=self._find_override_key(key, selections, named_sources),
                )
        return sources

    def _find_selections(self, name: str, entry_keys: Collection[str]) -> list[KeySelection]:
        """Returns the entries to concatenate for `name`, or none if any of them is missing."""
        matches: dict[str, list[KeySelection]] = {}
        for parts in (rename[name] for rename in self._renames if name in rename):
            groups = list(map(KeyResolver(entry_keys, "the observation").find_selections, parts))
            selections = [selection for group in groups for selection in group]
            if all(groups) and selections not in matches.values():
                matches[" + ".join(parts)] = selections
        if len(matches) > 1:
            raise T2RError(
                f"In the observation, '{name}' is ambiguous: the training datasets store it as "
                f"{list(matches)}. Pass it as '{name}', or remove the duplicates."
            )
        return next(iter(matches.values()), [])

    def _find_override_key(
        self, key: str, selections: list[KeySelection], named_sources: Mapping[str, Source]
    ) -> str | None:
        """Returns the entry under the spec's name, unless it is another key of the dataset."""
        if key not in named_sources:
            return None
        override_key = named_sources[key].selections[0].key
        stored_keys = {selection.key for selection in selections}
        # If `rename` swaps two names, an observation with both is read by the specs' names.
        has_all_names = named_sources.keys() == self._names.keys()
        is_swapped = has_all_names and stored_keys <= {*self._names, *self._names.values()}
        is_shadowed = self._names[key] in self._shadowed_names and override_key not in stored_keys
        return None if is_shadowed and not is_swapped else override_key

    def _find_current_keys(self, specs: Mapping[str, ArraySpec]) -> set[str]:
        """Returns the stored keys of the specs whose windows span the current step."""
        return {
            stored_key
            for key, spec in specs.items()
            if spans_current_step(spec)
            for stored_key in self._get_stored_keys(spec.name or key)
        }

    def _get_stored_keys(self, name: str) -> set[str]:
        """Returns the dataset's keys, without slices, from which training read the spec `name`."""
        parts = [part for rename in self._renames for part in rename.get(name, [name])]
        return {parse_slice(part)[0] for part in parts}


def _get_last_axis_shape(spec: ArraySpec) -> tuple[int | None, ...]:
    """Returns the last axis of the value that an observation provides, or `()` for a scalar."""
    has_history = spec.window and spec.window[-1] <= 0
    return spec.step_shape[1 if has_history else 0 :][-1:]
