"""Validates one step's observation, and converts it to the features of a model."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from t2r.errors import T2RError
from t2r.modes import SAMPLING_SEED
from t2r.policies.history import History
from t2r.policies.renames import RenamedSource, RenameResolver
from t2r.policies.sources import Source, SourceResolver
from t2r.predictors.inputs import InputValidator, flatten_features
from t2r.schema.auxiliary_keys import Auxiliary
from t2r.schema.manifest import Manifest


class ObservedStep(NamedTuple):
    """A validated observation, and the histories that include it.

    Attributes:
        step_index: The step of the episode, from 0.
        batch_shape: `(batch size,)`, or `()` without a batch axis.
        values: The observation's values for the model, by spec key.
        histories: The history of each feature that has a window, by key.
    """

    step_index: int
    batch_shape: tuple[int, ...]
    values: dict[str, object]
    histories: dict[str, History]


class ObservationReader:
    """Reads observations for one model. It stores no episode state.

    Args:
        manifest: The manifest of the model.
        action_key: The output that the policy uses as its action.

    Attributes:
        has_history: Whether any feature needs earlier steps.
    """

    def __init__(self, manifest: Manifest, action_key: str) -> None:
        self._features = {
            key: spec
            for key, spec in manifest.features.items()
            if key not in (*manifest.companions, SAMPLING_SEED)
        }
        self._source_resolver = SourceResolver(
            self._features, manifest.labels or manifest.outputs, action_key
        )
        self._rename_resolver = RenameResolver(self._features, manifest)
        self._find_sources_cached = functools.lru_cache(16)(self._find_sources)
        # A window that includes future steps has no history: the caller provides all its steps.
        self._empty_histories = {
            key: History(key, spec.window)
            for key, spec in self._features.items()
            if spec.window and spec.window[-1] <= 0
        }
        self.has_history = bool(self._empty_histories)
        self._mask_keys = {
            key: Auxiliary.IN_EPISODE.build_key(key) for key in self._empty_histories
        }
        self._generated_keys = {SAMPLING_SEED, *self._mask_keys.values()}
        self._input_names = {
            key: name
            for key, name in manifest.input_names.items()
            if key not in self._generated_keys
        }
        step_specs = self._features | {
            key: dataclasses.replace(spec, shape=spec.step_shape[1:])
            for key, spec in self._features.items()
            if key in self._empty_histories
        }
        self._step_validator = InputValidator(
            dataclasses.replace(
                manifest, features=step_specs, input_names=self._input_names, tokenizers={}
            )
        )

    def read_step(
        self, observation: object, previous_step: ObservedStep | None, expects_batch: bool
    ) -> ObservedStep:
        """Returns the step that follows `previous_step`, or the first step of an episode.

        `expects_batch` is whether the episode is known to have a batch axis.

        Raises:
            T2RError: The observation does not match the specs, or has a NaN or an infinity.
        """
        entries = self._flatten_observation(observation)
        sources, renamed_sources, unused_keys = self._find_sources_cached(tuple(entries))
        # Unused entries are validated too: they may be auxiliary arrays or misspelled features.
        values = {key: entries[key] for key in unused_keys}
        values |= {key: source.read_value(entries) for key, source in sources.items()}
        lags = {key: source.lag for key, source in sources.items()}
        for key, renamed_source in renamed_sources.items():
            if not renamed_source.is_overridden(entries):
                values[key] = renamed_source.read_value(entries, expects_batch)
                lags[key] = renamed_source.lag
        arrays, is_batched = self._step_validator(values)

        step_index = previous_step.step_index + 1 if previous_step else 0
        histories = dict(previous_step.histories if previous_step else self._empty_histories)
        for key, array in zip(self._input_names, arrays, strict=True):
            if key in histories and key in lags:
                value = array if is_batched else array[0, ...]
                histories[key] = histories[key].add_value(step_index - lags[key], value)
        values = {key: value for key, value in values.items() if key in self._input_names}
        batch_shape = arrays[0].shape[:1] if is_batched else ()
        return ObservedStep(step_index, batch_shape, values, histories)

    def build_features(self, step: ObservedStep) -> dict[str, object]:
        """Returns the model's features at `step`, including the windows and their masks."""
        features = dict(step.values)
        for key, history in step.histories.items():
            leading_shape = step.batch_shape
            if key in features:
                time_axis = len(step.batch_shape) + self._features[key].is_sequence
                window = features[key] = history.build_window(step.step_index, time_axis)
                leading_shape = window.shape[:time_axis]
            mask = history.build_mask(step.step_index)
            features[self._mask_keys[key]] = np.broadcast_to(mask, (*leading_shape, len(mask)))
        return features

    def _find_sources(
        self, entry_keys: tuple[str, ...]
    ) -> tuple[dict[str, Source], dict[str, RenamedSource], list[str]]:
        """Returns the sources by the specs' names and by the dataset's keys, and the other keys."""
        sources = self._source_resolver.find_observation_sources(entry_keys)
        renamed_sources = self._rename_resolver.find_sources(entry_keys, sources)
        used_keys = self._generated_keys | {
            key for source in sources.values() for key, _ in source.selections
        }
        used_keys |= {key for source in renamed_sources.values() for key, _ in source.selections}
        return sources, renamed_sources, [key for key in entry_keys if key not in used_keys]

    def _flatten_observation(self, observation: object) -> dict[str, object]:
        if isinstance(observation, Mapping):
            return flatten_features(observation)
        columns = set(self._source_resolver.feature_columns.values())
        if stored_key := self._rename_resolver.find_bare_array_key(observation):
            return {stored_key: observation}
        if len(columns) > 1:
            raise T2RError(
                f"Expected a dict with the keys {list(self._features)}, "
                f"found {type(observation).__name__}."
            )
        return dict.fromkeys(columns, observation)
