"""The policy for a model that adapts to a task from examples."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from t2r.errors import T2RError
from t2r.modes import SAMPLING_SEED, UNADAPTED
from t2r.policies.policy import Policy, RegressionPolicy, get_default_action_key
from t2r.policies.sources import SourceResolver
from t2r.predictors.abstract_predictor import AbstractPredictor, LoadedModel, Outputs, RunFn
from t2r.predictors.exported_predictors import resolve_predictor
from t2r.predictors.inputs import InputValidator, flatten_features
from t2r.schema.auxiliary_keys import Auxiliary
from t2r.schema.low_discrepancy import hash_to_unit_interval
from t2r.schema.manifest import Manifest
from t2r.schema.spec import ArraySpec
from t2r.schema.validation import has_first_axis

_UNADAPTED_PREFIX = f"{UNADAPTED}/"
_NO_STEP_AXIS_MESSAGE = "Each value of an episode needs one row per step, even for a single step."


class MetaPolicy(Policy):
    """Selects actions with a MAMLModel that adapts to the examples passed to `adapt`.

    It accepts the same observations as a RegressionPolicy of the base model. All observations in a
    batch belong to the same task.

    Args:
        predictor: A predictor, or a path for `t2r.predictors.load`.
        **options: The other arguments of RegressionPolicy.
    """

    def __init__(
        self, predictor: AbstractPredictor | str | os.PathLike[str], **options: Any
    ) -> None:
        self.predictor = resolve_predictor(predictor)
        if "task" not in self.predictor.manifest.policy:
            raise T2RError("MetaPolicy requires a MAMLModel's export. Use a RegressionPolicy.")
        self._task = self.predictor.manifest.policy["task"]
        self._condition_manifest = Manifest.from_dict({"step": 0, **self._task["condition"]})
        self._condition_validator = InputValidator(self._condition_manifest)
        self._example_predictor = _ExamplePredictor(self.predictor, self._run_inference)
        self._example_manifest = self._example_predictor.manifest
        self._base_policy = RegressionPolicy(self._example_predictor, **options)
        self._source_resolver = SourceResolver(
            _select_specs(self._condition_manifest.features, "features/"),
            self._example_manifest.labels,
            options.get("action_key") or get_default_action_key(self._example_manifest),
        )
        self.reset_task()

    def reset_task(self) -> None:
        """Starts a new task without examples. Until `adapt`, the unadapted weights are used."""
        self._episodes: list[list[np.ndarray]] = []
        # The signature requires condition inputs, but no unadapted output depends on them.
        self._condition_inputs = {}
        for name in self._condition_manifest.input_names.values():
            spec = self.predictor.manifest.features[name]
            shape = [size or 2 for size in spec.step_shape]
            value = b"" if spec.dtype == "string" else 1
            self._condition_inputs[name] = np.full(shape, value, spec.numpy_dtype)
        self.reset()

    def adapt(self, episodes: Iterable[Mapping[str, object]]) -> None:
        """Adds examples of the current task.

        A model with a fixed example count gets an evenly spaced sample of all added examples.

        Args:
            episodes: Each has the base model's features and labels, by key or by name, with one
                row per step.

        Raises:
            T2RError: There are too few examples, or an episode does not match the specs.
        """
        if isinstance(episodes, Mapping):
            raise T2RError("episodes must be a list, got a dict. Wrap a single episode in a list.")
        new_episodes = [self._convert_episode(episode) for episode in episodes]
        if not new_episodes:
            raise T2RError("adapt received no episodes.")
        columns = [
            _concatenate_with_padding(arrays)
            for arrays in zip(*self._episodes, *new_episodes, strict=True)
        ]
        names = list(self._condition_manifest.input_names.values())
        example_count = len(columns[0])
        required_count = self.predictor.manifest.features[names[0]].step_shape[0]
        if self._task["has_batch_norm"] and example_count == 1 and required_count != 1:
            raise T2RError("The model's batch norm requires at least two examples of the task.")
        if required_count:
            indices = _sample_indices(example_count, required_count)
            columns = [column[indices] for column in columns]
        self._condition_inputs = dict(zip(names, columns, strict=True))
        self._episodes += new_episodes

    def reset(self, batch_size: int | None = None) -> None:
        """Starts an episode, or `batch_size` episodes, of the current task."""
        self._base_policy.reset(batch_size)

    def select_action(self, observation: object) -> np.ndarray:
        """Returns the action for one step. See `RegressionPolicy.select_action`."""
        if self.predictor.manifest is not self._example_predictor.task_manifest:
            if self.predictor.manifest.policy.get("task") != self._task:
                raise T2RError(
                    "The predictor restored a model with other specs. Create a new MetaPolicy."
                )
            self._example_predictor.restore()
        return self._base_policy.select_action(observation)

    def _run_inference(self, arrays: list[np.ndarray]) -> Outputs:
        inputs = dict(zip(self._example_manifest.input_names.values(), arrays, strict=True))
        if SAMPLING_SEED in inputs:
            inputs[SAMPLING_SEED] = inputs[SAMPLING_SEED][0]
        # Before `adapt`, the adapted outputs come from placeholders, and may be non-finite.
        prefix = "" if self._episodes else _UNADAPTED_PREFIX
        keys = self._base_policy.output_keys or self._example_manifest.outputs
        output_keys = [prefix + key for key in keys]
        outputs = self.predictor.predict(self._condition_inputs | inputs, output_keys)
        return {key: outputs[prefix + key] for key in keys}

    def _convert_episode(self, episode: Mapping[str, object]) -> list[np.ndarray]:
        """Returns one condition example per step, in the order of the input names."""
        entries = flatten_features(episode)
        specs = self._condition_manifest.features
        examples = {}
        step_count = 0
        for path, source in self._source_resolver.find_episode_sources(entries).items():
            examples[path] = rows = source.read_value(entries)
            if not has_first_axis(rows):
                raise T2RError(_NO_STEP_AXIS_MESSAGE)
            step_count = len(rows)
            if step_count and (window := specs[path].window):
                steps = np.maximum(np.add.outer(np.arange(step_count), window), 0)
                examples[path] = np.asarray(rows).take(steps + source.lag, 0, mode="clip")
        for path, spec in specs.items():
            if spec.window:
                steps = np.add.outer(np.arange(step_count), spec.window)
                examples[Auxiliary.IN_EPISODE.build_key(path)] = (steps >= 0) & (steps < step_count)
        arrays, has_step_axis = self._condition_validator(examples)
        if not has_step_axis:
            raise T2RError(_NO_STEP_AXIS_MESSAGE)
        return arrays


class _ExamplePredictor(AbstractPredictor):
    """Adapts the predictor of a MAMLModel to the interface of its base model.

    Attributes:
        task_manifest: The MAMLModel's manifest from which `manifest` was derived.
    """

    def __init__(self, task_predictor: AbstractPredictor, run_fn: RunFn) -> None:
        super().__init__()
        self._task_predictor = task_predictor
        self._run_fn = run_fn
        self._model = self._load_changed_model()

    def _load_changed_model(self) -> LoadedModel:
        self.task_manifest = self._task_predictor.manifest
        policy = dict(self.task_manifest.policy)
        task = policy.pop("task")
        condition_manifest = Manifest.from_dict({"step": 0, **task["condition"]})
        labels = _select_specs(condition_manifest.features, "labels/")
        outputs = {
            key: dataclasses.replace(
                spec,
                shape=spec.step_shape[1:],
                window=labels[key].window if key in labels else None,
            )
            for key, spec in self.task_manifest.outputs.items()
            if not key.startswith(_UNADAPTED_PREFIX)
        }
        manifest = Manifest.from_dict({"step": 0, "policy": policy, **task["inference"]})
        return LoadedModel(
            dataclasses.replace(manifest, labels=labels, outputs=outputs), self._run_fn
        )


def _select_specs(specs: Mapping[str, ArraySpec], prefix: str) -> dict[str, ArraySpec]:
    return {key.removeprefix(prefix): spec for key, spec in specs.items() if key.startswith(prefix)}


def _sample_indices(example_count: int, sample_count: int) -> np.ndarray:
    """Returns evenly spaced indices, which repeat if `example_count` is below `sample_count`."""
    positions = np.arange(sample_count)
    if example_count > sample_count:
        # Without jitter, a constant stride could select the same step of every episode.
        positions = positions + hash_to_unit_interval(positions, 0.5)
    return (positions * example_count / sample_count).astype(int)


def _concatenate_with_padding(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenates along the first axis, and pads the other axes to their maximum size."""
    max_sizes = np.max([array.shape for array in arrays], 0)[1:]
    dtype = arrays[0].dtype
    result = np.full([sum(map(len, arrays)), *max_sizes], b"" if dtype.hasobject else 0, dtype)
    start = 0
    for array in arrays:
        result[start : start + len(array), *map(slice, array.shape[1:])] = array
        start += len(array)
    return result
