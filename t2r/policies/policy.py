"""The policy interface, and the policies that use a model's output as the action."""

import abc
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from t2r.errors import T2RError, format_suggestion, require_positive
from t2r.modes import SAMPLING_SEED
from t2r.policies.action_limits import DEFAULT_ACTION_MARGIN, ActionLimits
from t2r.policies.observations import ObservationReader, ObservedStep
from t2r.predictors.abstract_predictor import AbstractPredictor, Outputs
from t2r.predictors.exported_predictors import resolve_predictor
from t2r.schema.manifest import ACTION_RANGE, Manifest
from t2r.schema.spec import ArraySpec

_Q_VALUE = "q_value"


class Policy(abc.ABC):
    """Selects actions for one episode, or for a batch of episodes that step in lockstep."""

    def reset(self, batch_size: int | None = None) -> None:  # noqa: B027
        """Starts a new episode.

        Args:
            batch_size: The number of parallel episodes. None leaves it to the observations.
        """

    @abc.abstractmethod
    def select_action(self, observation: Any) -> np.ndarray:
        """Returns the action for one step.

        Args:
            observation: A dict of arrays, or a bare array if the model has a single feature.
        """


class RegressionPolicy(Policy):
    """Uses one output of a model as the action, with the windows that the export declares.

    It receives one step's observation per call, and stores the history that the windows need. If
    the output is an action chunk, it returns one action per call until it runs the model again.

    Args:
        predictor: A predictor, or a path for `t2r.predictors.load`.
        action_key: The output to use. The default is the model's setting, else its only output,
            else 'action'.
        execute_steps: The number of steps between model calls. The default is the model's setting,
            or else the entire chunk.
        seed: Seeds the random draws of a model that samples its actions.
        action_margin: If the export has the range of the training actions, actions are clipped to
            that range, widened on each side by this fraction of its width. None disables clipping.
        max_action_change: The largest difference between consecutive actions of an episode, in
            action units, as a scalar or per dimension. The default is no limit.

    Attributes:
        output_keys: The outputs that the policy needs, or None if the model declares no outputs.
        outputs: Those outputs from the latest model call.
    """

    def __init__(
        self,
        predictor: AbstractPredictor | str | os.PathLike[str],
        action_key: str | None = None,
        execute_steps: int | None = None,
        seed: int | None = None,
        action_margin: float | None = DEFAULT_ACTION_MARGIN,
        max_action_change: ArrayLike | None = None,
    ) -> None:
        self.predictor = resolve_predictor(predictor)
        self._requested_action_key = action_key
        self._execute_steps = execute_steps
        self._action_margin = action_margin
        self._max_action_change = max_action_change
        self._rng = np.random.default_rng(seed)
        self.outputs: Outputs = {}
        self._apply_manifest(self.predictor.manifest)
        RegressionPolicy.reset(self)  # A subclass's `reset` may need its own attributes.

    def reset(self, batch_size: int | None = None) -> None:
        """Starts an episode, or `batch_size` episodes, without history or pending actions."""
        self._batch_shape: tuple[int, ...] | None = None if batch_size is None else (batch_size,)
        self._step: ObservedStep | None = None
        self._pending_actions: list[np.ndarray] = []
        self._previous_action: np.ndarray | None = None

    def select_action(self, observation: object) -> np.ndarray:
        """Returns the action for one step. A call that raises leaves the episode state unchanged.

        Args:
            observation: A dict by the specs' keys or names, or a bare array for a single feature.
                Keys resolve as in training, so 'observation.state' provides the feature 'state',
                and the `rename` of the training data applies.

        Raises:
            T2RError: The observation does not match the specs or the episode's batch size, it or
                the action has a NaN or an infinity, or an assertion of the model fails.
        """
        if (manifest := self.predictor.manifest) is not self._manifest:
            if self._step and _describe_specs(manifest) != _describe_specs(self._manifest):
                raise T2RError("The predictor restored a model with other specs. Call reset().")
            self._apply_manifest(manifest)
        step = self._reader.read_step(observation, self._step, bool(self._batch_shape))
        if self._batch_shape not in (None, step.batch_shape):
            raise T2RError(
                f"The episode has the batch shape {self._batch_shape}, but the observation has "
                f"{step.batch_shape}. Call reset() before changing the batch size."
            )
        next_action, *pending_actions = self._pending_actions or self._predict_actions(step)
        action = self._limits.clip_action(next_action, self._previous_action)
        self._step = step
        self._pending_actions = pending_actions
        self._previous_action = action
        if pending_actions or self._reader.has_history or self._max_action_change is not None:
            self._batch_shape = step.batch_shape
        return action.copy()

    def _apply_manifest(self, manifest: Manifest) -> None:
        """Adopts the windows and the action range of `manifest`. An error changes no state."""
        if "task" in manifest.policy:
            raise T2RError("This model adapts to examples of a task. Use a MetaPolicy.")
        default_key = get_default_action_key(manifest)
        action_key = self._requested_action_key or default_key
        if manifest.outputs and action_key not in manifest.outputs:
            suggestion = format_suggestion(action_key, manifest.outputs)
            raise T2RError(f"The model has no output '{action_key}' for action_key. {suggestion}")
        spec = manifest.outputs.get(action_key, ArraySpec(None))
        chunk_indices = _compute_chunk_indices(
            spec.window, self._execute_steps, manifest.policy.get("execute_steps")
        )
        limits = ActionLimits(
            spec.shape[1:] if spec.window and spec.shape else spec.shape,
            manifest.policy.get(ACTION_RANGE) if action_key == default_key else None,
            self._action_margin,
            self._max_action_change,
        )
        self._reader = ObservationReader(manifest, action_key)
        self._action_key = action_key
        self._chunk_indices = chunk_indices
        self._limits = limits
        self._manifest = manifest
        self.output_keys = manifest.outputs.keys() & {action_key, _Q_VALUE} or None

    def _predict_actions(self, step: ObservedStep) -> list[np.ndarray]:
        features = self._reader.build_features(step)
        if SAMPLING_SEED in self._manifest.features:
            self.outputs = self._predict_with_seeds(features, step.batch_shape)
        else:
            self.outputs = self.predictor.predict(features, self.output_keys)
        actions = self.outputs[self._action_key]
        if self._chunk_indices is None:
            return [actions]
        return list(np.moveaxis(actions, len(step.batch_shape), 0)[self._chunk_indices])

    def _predict_with_seeds(
        self, features: dict[str, object], batch_shape: tuple[int, ...]
    ) -> Outputs:
        rng_state = self._rng.bit_generator.state
        seeds = self._rng.integers(2**31, size=batch_shape)
        try:
            return self.predictor.predict(features | {SAMPLING_SEED: seeds}, self.output_keys)
        except Exception:
            self._rng.bit_generator.state = rng_state
            raise


class CEMPolicy(RegressionPolicy):
    """Uses the best action from the cross-entropy method search in a CriticModel's export.

    Args:
        predictor: A predictor, or a path for `t2r.predictors.load`.
        seed: Seeds the search.
        max_action_change: The largest difference between consecutive actions of an episode, in
            action units, as a scalar or per dimension. The default is no limit.
    """

    def __init__(
        self,
        predictor: AbstractPredictor | str | os.PathLike[str],
        seed: int | None = None,
        max_action_change: ArrayLike | None = None,
    ) -> None:
        super().__init__(predictor, seed=seed, max_action_change=max_action_change)
        if _Q_VALUE not in self.predictor.manifest.outputs:
            raise T2RError("CEMPolicy requires a CriticModel's export. Use a RegressionPolicy.")

    @property
    def q_value(self) -> np.ndarray:
        """The critic's Q-value of the latest action."""
        return self.outputs[_Q_VALUE]


def get_default_action_key(manifest: Manifest) -> str:
    """Returns the model's declared action output, else its only output, else 'action'."""
    keys = list(manifest.outputs)
    return manifest.policy.get("action_key") or (keys[0] if len(keys) == 1 else "action")


def _describe_specs(manifest: Manifest) -> list[dict[str, str]]:
    """Returns the feature and output specs as text, in which NaN padding equals itself."""
    groups = manifest.features, manifest.outputs
    return [{key: repr(spec) for key, spec in specs.items()} for specs in groups]


def _compute_chunk_indices(
    window: Sequence[int] | None, execute_steps: int | None, default_execute_steps: int | None
) -> np.ndarray | None:
    """Returns the index into the action chunk for each step, or None if there is no chunk.

    An action is repeated until the offset of the next action in `window`.
    """
    require_positive(execute_steps=execute_steps)
    max_steps = 1
    if window:
        last_stride = window[-1] - window[-2] if len(window) > 1 else 1
        max_steps = max(window[-1] + last_stride, 1)
    if execute_steps and execute_steps > max_steps:
        raise T2RError(
            f"execute_steps is {execute_steps}, but the model's actions cover {max_steps} steps."
        )
    if not window:
        return None
    steps = range(execute_steps or default_execute_steps or max_steps)
    return np.maximum(np.searchsorted(window, steps, "right") - 1, 0)
