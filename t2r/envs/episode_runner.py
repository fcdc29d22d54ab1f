"""Runs a policy on a batch of environments in lockstep."""

import copy
import dataclasses
import importlib
import importlib.util
import math
from collections.abc import Iterator, Mapping, Sequence

import gymnasium
import numpy as np

from t2r.envs.actions import Action, convert_action
from t2r.errors import T2RError
from t2r.policies import Policy

type Observation = np.ndarray | Mapping[str, Observation]

_DEFAULT_MAX_STEPS = 10_000  # For an environment without a time limit.


@dataclasses.dataclass
class Rollout:
    """The state of one episode in one environment.

    Attributes:
        observations: All observations if `keeps_observations` is set, otherwise only the latest.
        success: Whether any step reported success, or None if no step had a success flag.
        is_terminal: Whether the episode ended in a terminal state, as opposed to a time limit.
        is_done: Whether the episode has ended for either reason.
    """

    env: gymnasium.Env
    observations: list[Observation]
    keeps_observations: bool = False
    actions: list[Action] = dataclasses.field(default_factory=list)
    rewards: list[float] = dataclasses.field(default_factory=list)
    success: bool | None = None
    is_terminal: bool = False
    is_done: bool = False

    def execute_action(self, action: Action, max_steps: int | None) -> None:
        """Steps the environment with a result of `convert_action`, and records the transition."""
        # An environment may modify the action in place, and may reuse its observation arrays.
        self.actions.append(copy.deepcopy(action))
        if self.keeps_observations:
            self.observations.insert(-1, copy.deepcopy(self.observations[-1]))
        self.observations[-1], reward, terminated, truncated, info = self.env.step(action)
        if not math.isfinite(reward := float(reward)):
            raise T2RError(f"The environment returned the reward {reward}, which is not finite.")
        self.rewards.append(reward)
        for key in ("is_success", "success"):
            if info.get(key) is not None:
                self.success = _parse_success(info[key], f"info['{key}']") or bool(self.success)
        env_max_steps = self.env.spec and self.env.spec.max_episode_steps
        step_limit = max_steps or env_max_steps or _DEFAULT_MAX_STEPS
        self.is_terminal = bool(terminated)
        self.is_done = terminated or truncated or len(self.rewards) >= step_limit


def _parse_success(value: object, name: str) -> bool:
    """Returns the flag 'task' of a dict that has it, as in robomimic, otherwise all flags' AND."""
    if isinstance(value, Mapping) and value:
        keys = ["task"] if "task" in value else list(value)
        return all(_parse_success(value[key], f"{name}['{key}']") for key in keys)
    flags = np.asarray(value)
    if not flags.size or flags.dtype.kind not in "biuf" or not np.isin(flags, (0, 1)).all():
        raise T2RError(
            f"{name} must be a bool, 0 or 1, or a dict or array of those, got {value!r}."
        )
    return bool(flags.all())


def create_env(env_id: str, env_kwargs: Mapping[str, object] | None = None) -> gymnasium.Env:
    """Creates a Gymnasium environment. For an unregistered `package/Name-v0`, imports `package`."""
    package = env_id.rpartition("/")[0]
    is_registered = env_id in gymnasium.registry
    if not is_registered and package.isidentifier() and importlib.util.find_spec(package):
        importlib.import_module(package)
    try:
        return gymnasium.make(env_id, **(env_kwargs or {}))  # type: ignore[arg-type]
    except gymnasium.error.Error as error:
        raise T2RError(f"Cannot create the environment '{env_id}': {error}") from error


def start_rollouts(
    envs: Sequence[gymnasium.Env], seeds: Sequence[int], keeps_observations: bool = False
) -> list[Rollout]:
    """Resets one environment for each seed. Surplus environments are not used."""
    return [
        Rollout(env, [env.reset(seed=seed)[0]], keeps_observations)
        for env, seed in zip(envs, seeds, strict=False)
    ]


def step_rollouts(
    policy: Policy, rollouts: list[Rollout], max_steps: int | None
) -> Iterator[list[Rollout]]:
    """Steps all rollouts until they are done, and yields those that finished in each step.

    Finished rollouts stay in the batch, so that the policy's state keeps its row order. Their rows
    repeat the last observation that the policy acted on, since a terminal one may be invalid input.
    """
    policy.reset(len(rollouts))
    observations: dict[int, Observation] = {}
    while active_indices := [i for i, rollout in enumerate(rollouts) if not rollout.is_done]:
        for index in active_indices:
            observations[index] = copy.deepcopy(rollouts[index].observations[-1])
        actions = policy.select_action(stack_values(list(observations.values())))
        if np.ndim(actions) == 0 or len(actions) != len(rollouts):
            raise T2RError(
                f"The policy must return one action for each of {len(rollouts)} episodes, but it "
                f"returned the shape {np.shape(actions)}."
            )
        # All actions are validated before any environment is stepped.
        valid_actions = {
            index: convert_action(actions[index], rollouts[index].env.action_space)
            for index in active_indices
        }
        for index, action in valid_actions.items():
            rollouts[index].execute_action(action, max_steps)
        yield [rollouts[index] for index in active_indices if rollouts[index].is_done]


def stack_values(values: Sequence) -> Observation:
    """Stacks arrays, or nested dicts of arrays, along a new first axis."""
    if isinstance(values[0], Mapping):
        return {key: stack_values([value[key] for value in values]) for key in values[0]}
    return np.stack(values)
