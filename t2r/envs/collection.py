"""Collects episodes with the latest export, and writes them to a replay directory."""

import contextlib
import math
import os
import time
from collections.abc import Mapping
from typing import TypedDict, override

import gymnasium
import numpy as np
from absl import logging

from t2r.data import EpisodeLog
from t2r.envs.episode_runner import Rollout, create_env, stack_values, start_rollouts, step_rollouts
from t2r.envs.seeding import COLLECTION_SEEDS, validate_seeding
from t2r.episodes.sequence_specs import create_sequence_spec
from t2r.errors import T2RError, require_positive
from t2r.io.filesystem import PathLike
from t2r.policies import GaussianExploration, PerEpisodeExploration, Policy, RegressionPolicy
from t2r.predictors.inputs import flatten_features
from t2r.progress import create_progress_bar
from t2r.schema.manifest import find_exports
from t2r.specs import ExtendedTensorSpec

_POLL_INTERVAL_SECONDS = 0.2

CollectionSummary = TypedDict("CollectionSummary", {"episodes": int, "steps": int, "return": float})


def collect_episodes(
    env: str,
    folder: PathLike,
    export_dir: PathLike | None = None,
    episodes: int | None = None,
    episodes_per_export: int | None = None,
    noise: float = 0.1,
    random_share: float = 0.05,
    num_envs: int = 1,
    max_steps: int | None = None,
    env_kwargs: Mapping[str, object] | None = None,
    seed: int | None = None,
    check_seeding: bool = True,
) -> CollectionSummary:
    """Runs an exploration policy, and writes each episode as soon as it ends.

    Args:
        env: A Gymnasium id.
        folder: The output directory. Any number of collectors can share it.
        export_dir: A run directory, or a directory of exports. Actions are random until it
            contains an export.
        episodes: The number of episodes. None collects forever.
        episodes_per_export: After this many episodes the collector waits for a newer export, which
            leaves the CPU to the trainer. None never waits.
        noise: The standard deviation of the action noise, as a fraction of half the action range.
        random_share: The fraction of episodes that use random actions.
        num_envs: The number of environments that run in lockstep.
        max_steps: The time limit of an episode. The default is the environment's.
        env_kwargs: Arguments of the environment's constructor.
        seed: The seed of the episodes and the exploration. None draws a new seed.
        check_seeding: Whether to reject an environment that ignores `reset(seed=)`.

    Returns:
        The counts `episodes` and `steps`, and the mean `return`.
    """
    require_positive(
        episodes=episodes,
        episodes_per_export=episodes_per_export,
        num_envs=num_envs,
        max_steps=max_steps,
    )
    if episodes_per_export and not export_dir:
        raise T2RError(f"episodes_per_export={episodes_per_export} requires an export_dir.")
    rng = np.random.default_rng(seed)
    episode_log = None
    step_count = 0
    returns: list[float] = []
    with (
        contextlib.ExitStack() as stack,
        create_progress_bar("Collecting", "episodes", total=episodes) as progress_bar,
    ):
        envs = [stack.enter_context(create_env(env, env_kwargs)) for _ in range(num_envs)]
        if check_seeding:  # Exploration varies the episodes even if the initial state is constant.
            validate_seeding(envs[0], COLLECTION_SEEDS.start, allow_constant=True)
        watcher = _ExportWatcher(envs[0].action_space, export_dir, noise, random_share, rng)
        quota = episodes_per_export or math.inf
        while remaining_count := (episodes or math.inf) - len(returns):
            if watcher.load_new_export():
                quota = episodes_per_export or math.inf
            if not quota:
                time.sleep(_POLL_INTERVAL_SECONDS)
                continue
            batch_size = int(min(num_envs, quota, remaining_count))
            quota -= batch_size
            seeds = rng.integers(COLLECTION_SEEDS.start, COLLECTION_SEEDS.stop, batch_size).tolist()
            rollouts = start_rollouts(envs, seeds, keeps_observations=True)
            steps = step_rollouts(watcher.policy, rollouts, max_steps)
            for finished_rollouts in filter(None, steps):
                examples = [_convert_to_episode(rollout) for rollout in finished_rollouts]
                episode_log = episode_log or EpisodeLog(folder, _infer_specs(examples[0]))
                episode_log.write(examples)
                returns += [sum(rollout.rewards) for rollout in finished_rollouts]
                step_count += sum(len(rollout.rewards) for rollout in finished_rollouts)
                progress_bar.update(len(finished_rollouts))
    return {"episodes": len(returns), "steps": step_count, "return": float(np.mean(returns))}


class RandomPolicy(Policy):
    """Samples each action uniformly.

    Args:
        action_space: The Gymnasium space to sample.
        seed: Seeds `action_space`.
    """

    def __init__(self, action_space: gymnasium.Space, seed: int | None = None) -> None:
        self._batch_size: int | None = None
        self._space = action_space
        self._space.seed(seed)

    @override
    def reset(self, batch_size: int | None = None) -> None:
        self._batch_size = batch_size

    @override
    def select_action(self, observation: object) -> np.ndarray:
        actions = np.stack([self._space.sample() for _ in range(self._batch_size or 1)])
        return actions if self._batch_size else actions[0]


class _ExportWatcher:
    """Provides an exploration policy for the latest export, or a random one if there is none."""

    def __init__(
        self,
        action_space: gymnasium.Space,
        export_dir: PathLike | None,
        noise: float,
        random_fraction: float,
        rng: np.random.Generator,
    ) -> None:
        self._space = action_space
        self._export_dir = export_dir or os.devnull
        self._noise = noise
        self._random_fraction = random_fraction
        self._seeds = iter(rng.integers(2**31, size=4).tolist())
        self._export_policy: RegressionPolicy | None = None
        self.policy: Policy = RandomPolicy(action_space, next(self._seeds))
        if export_dir and not self.load_new_export():
            logging.info(f"Using random actions until {export_dir} contains an export.")

    def load_new_export(self) -> bool:
        """Loads the latest export, and returns whether it is new."""
        if self._export_policy:
            return self._export_policy.predictor.restore()
        try:
            find_exports(self._export_dir)
        except T2RError:
            return False
        self._export_policy = RegressionPolicy(self._export_dir, seed=next(self._seeds))
        policy: Policy = self._export_policy
        if isinstance(self._space, gymnasium.spaces.Box):
            half_range = np.nan_to_num((self._space.high - self._space.low) / 2, posinf=1)
            policy = GaussianExploration(policy, self._noise * half_range, next(self._seeds))
        self.policy = PerEpisodeExploration(
            policy, self.policy, self._random_fraction, next(self._seeds)
        )
        return True


def _convert_to_episode(rollout: Rollout) -> dict[str, np.ndarray]:
    """Returns n + 1 steps for n actions. As in RLDS, the last action and reward are invalid."""
    is_terminal = np.zeros(len(rollout.observations), bool)
    is_terminal[-1] = rollout.is_terminal
    return flatten_features(
        {
            "observation": stack_values(rollout.observations),
            "action": stack_values([*rollout.actions, rollout.actions[-1]]),
            "reward": np.array([*rollout.rewards, 0], np.float32),
            "is_terminal": is_terminal,
        }
    )


def _infer_specs(episode: dict[str, np.ndarray]) -> dict[str, ExtendedTensorSpec]:
    return {
        key: create_sequence_spec(ExtendedTensorSpec.from_tensor(values[0, ...]))
        for key, values in episode.items()
    }
