"""Evaluates a policy in a Gymnasium environment."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import TypedDict

import gin
import gymnasium
import numpy as np
from absl import logging

from t2r.envs.episode_runner import Rollout, create_env, start_rollouts, step_rollouts
from t2r.envs.seeding import FIRST_ROLLOUT_SEED, FIRST_SELECTION_SEED, validate_seeding
from t2r.envs.videos import save_video, validate_video_path
from t2r.errors import require_positive
from t2r.io.filesystem import PathLike
from t2r.policies import Policy, RegressionPolicy
from t2r.progress import create_progress_bar
from t2r.training import Run
from t2r.training.metrics_log import describe_row

_MAX_BATCH_SIZE = 32
_MAX_VIDEO_EPISODES = 10
_MAX_VIDEO_FRAMES = 1000
_BOOTSTRAP_SAMPLE_COUNT = 2000
_Z_SCORE_95 = 1.96

RolloutSummary = TypedDict(
    "RolloutSummary",
    {
        "episodes": int,
        "return": float,
        "return_interval": list[float],
        "mean_max_reward": float,
        "mean_max_reward_interval": list[float],
        "success": float | None,
        "success_interval": list[float] | None,
    },
)


def run_rollouts(
    policy: Policy,
    env: str,
    episodes: int = 50,
    first_seed: int = FIRST_ROLLOUT_SEED,
    max_steps: int | None = None,
    video: PathLike | None = None,
    env_kwargs: Mapping[str, object] | None = None,
    check_seeding: bool = True,
) -> RolloutSummary:
    """Runs episodes, and returns their metrics with 95% confidence intervals.

    Args:
        policy: The policy. It receives the observations of up to 32 episodes as one batch.
        env: A Gymnasium id. For `package/Name-v0`, `package` is imported.
        episodes: The number of episodes.
        first_seed: Episode i is reset with the seed `first_seed + i`. The default avoids the seeds
            of RolloutHook and of collectors.
        max_steps: The time limit of an episode. The default is the environment's.
        video: A .gif or .mp4 path for a video of the first episodes.
        env_kwargs: Arguments of the environment's constructor.
        check_seeding: Whether to reject an environment that ignores `reset(seed=)`.

    Returns:
        The count `episodes`, and the metrics `return`, `mean_max_reward` and `success`, each with
        its `<name>_interval`. `success` is the fraction of episodes in which any step's `info` had
        `is_success` or `success` set, or None if the environment reports neither.

    Raises:
        T2RError: An action or a reward is not finite, or the environment ignores its seed.
    """
    require_positive(episodes=episodes, max_steps=max_steps)
    if video:
        validate_video_path(video)
    seeds = range(first_seed, first_seed + episodes)
    rollouts: list[Rollout] = []
    with (
        contextlib.ExitStack() as stack,
        create_progress_bar("Rolling out", "episodes", total=episodes) as progress_bar,
    ):
        envs = [stack.enter_context(create_env(env, env_kwargs)) for _ in seeds[:_MAX_BATCH_SIZE]]
        if check_seeding:
            validate_seeding(envs[0], first_seed, allow_constant=episodes == 1)
        for start in range(0, episodes, len(envs)):
            rollouts += start_rollouts(envs, seeds[start : start + len(envs)])
            for finished_rollouts in step_rollouts(policy, rollouts[start:], max_steps):
                progress_bar.update(len(finished_rollouts))
    if video:
        with create_env(env, {**(env_kwargs or {}), "render_mode": "rgb_array"}) as video_env:
            frames = _render_episodes(policy, video_env, seeds[:_MAX_VIDEO_EPISODES], max_steps)
            save_video(frames, video, video_env.metadata.get("render_fps") or 30)
    return _summarize_rollouts(rollouts)


@gin.configurable
class RolloutHook:
    """A hook that evaluates the model as a policy at each checkpoint.

    With `train_eval_model.best = 'max rollout/success'`, its result selects the best checkpoint.

    Args:
        env: A Gymnasium id.
        episodes: The number of episodes in each evaluation.
        first_seed: Episode i is reset with the seed `first_seed + i`.
        max_steps: The time limit of an episode. The default is the environment's.
        env_kwargs: Arguments of the environment's constructor.
        action_key: The model output to execute, as in `RegressionPolicy`.
        name: The name of the evaluation set under which the metrics are logged.
        check_seeding: Whether to reject an environment that ignores `reset(seed=)`.
    """

    def __init__(
        self,
        env: str = gin.REQUIRED,
        episodes: int = 20,
        first_seed: int = FIRST_SELECTION_SEED,
        max_steps: int | None = None,
        env_kwargs: Mapping[str, object] | None = None,
        action_key: str | None = None,
        name: str = "rollout",
        check_seeding: bool = True,
    ) -> None:
        # An unknown id or an ignored seed is reported now instead of at the first checkpoint.
        with create_env(env, env_kwargs) as probe_env:
            if check_seeding:
                validate_seeding(probe_env, first_seed, allow_constant=episodes == 1)
        self._rollout_arguments = env, episodes, first_seed, max_steps, None, env_kwargs
        self._action_key = action_key
        self._name = name
        self._seed = first_seed

    def __call__(self, run: Run) -> None:
        if not run.is_checkpoint:
            return
        row_key = run.step, self._name
        row = next((row for row in run.log.rows if (row["step"], row.get("set")) == row_key), None)
        if row is None:
            with run.model.averaged():
                policy = RegressionPolicy(run.predictor(), self._action_key, seed=self._seed)
                summary = run_rollouts(policy, *self._rollout_arguments, check_seeding=False)
            metrics = {
                key: value for key, value in summary.items() if isinstance(value, int | float)
            }
            row = run.log.add_row(run.step, "rollout", metrics, self._name)
            logging.info(describe_row(row))
        run.evaluations[self._name] = row


def _render_episodes(
    policy: Policy, env: gymnasium.Env, seeds: Sequence[int], max_steps: int | None
) -> list[np.ndarray]:
    frames: list[np.ndarray] = []
    for seed in seeds:
        steps = step_rollouts(policy, start_rollouts([env], [seed]), max_steps)
        frames.append(np.asarray(env.render()))
        frames += [np.asarray(env.render()) for _ in itertools.islice(steps, _MAX_VIDEO_FRAMES)]
        if len(frames) >= _MAX_VIDEO_FRAMES:
            break
    return frames


def _summarize_rollouts(rollouts: list[Rollout]) -> RolloutSummary:
    rng = np.random.default_rng(0)
    returns = np.array([sum(rollout.rewards) for rollout in rollouts])
    max_rewards = np.array([max(rollout.rewards) for rollout in rollouts])
    success_rate = sum(bool(rollout.success) for rollout in rollouts) / len(rollouts)
    has_success = any(rollout.success is not None for rollout in rollouts)
    success_interval = _compute_wilson_interval(success_rate, len(rollouts))
    return {
        "episodes": len(rollouts),
        "return": float(returns.mean()),
        "return_interval": _compute_bootstrap_interval(returns, rng),
        "mean_max_reward": float(max_rewards.mean()),
        "mean_max_reward_interval": _compute_bootstrap_interval(max_rewards, rng),
        "success": success_rate if has_success else None,
        "success_interval": success_interval if has_success else None,
    }


def _compute_bootstrap_interval(values: np.ndarray, rng: np.random.Generator) -> list[float]:
    means = [rng.choice(values, len(values)).mean() for _ in range(_BOOTSTRAP_SAMPLE_COUNT)]
    return np.quantile(means, [0.025, 0.975]).tolist()


def _compute_wilson_interval(success_rate: float, episode_count: int) -> list[float]:
    """Returns the Wilson score interval, whose width is nonzero even at a rate of 0 or 1."""
    weight = _Z_SCORE_95**2 / episode_count
    center = (success_rate + weight / 2) / (1 + weight)
    radius = (weight * success_rate * (1 - success_rate) + weight**2 / 4) ** 0.5 / (1 + weight)
    return [center - radius, center + radius]
