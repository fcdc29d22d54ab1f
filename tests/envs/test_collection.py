import json
import subprocess
import sys
import time
from unittest import mock

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from t2r import T2RError
from t2r.data import ReplayInputGenerator, open_episodes
from t2r.data.replay.episode_log import list_logged_files
from t2r.envs import Collectors, collect_episodes, run_rollouts
from t2r.policies import CEMPolicy
from t2r.predictors import LiteRTPredictor
from t2r.reference import ReachCritic
from t2r.training import train_eval_model


class CounterEnv(gymnasium.Env):
    """Accumulates actions in a reused array, and terminates when the sum exceeds 1."""

    observation_space = gymnasium.spaces.Box(-9, 9, (1,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        self.total = np.zeros(1)
        return self.total, {}

    def step(self, action):
        self.total += action
        return self.total, 2 * action[0], bool(self.total[0] > 1), False, {}


gymnasium.register("Counter-v0", CounterEnv, max_episode_steps=4, disable_env_checker=True)


def test_reach_env_follows_gymnasium_api():
    check_env(gymnasium.make("t2r/Reach-v0", render_mode="rgb_array").unwrapped)


def test_collect_episodes_records_aligned_transitions(tmp_path):
    result = collect_episodes("Counter-v0", tmp_path, episodes=30, num_envs=7, seed=0)
    episodes = list(open_episodes(tmp_path).episodes())
    assert (len(episodes), sum(episode.length - 1 for episode in episodes)) == (30, result["steps"])
    for episode in episodes:
        states, actions = episode.read("observation")[:, 0], episode.read("action")[:-1, 0]
        np.testing.assert_allclose(states, np.cumsum([0, *actions]), atol=1e-6)
        np.testing.assert_allclose(episode.read("reward")[:-1], 2 * actions)
        np.testing.assert_equal(episode.read("is_terminal"), states > 1)
    assert {bool(episode.read("is_terminal")[-1]) for episode in episodes} == {True, False}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.exports
def test_collector_loads_new_exports_and_leaves_valid_files_when_killed(tmp_path):
    replay_directory = tmp_path / "replay"
    run = tmp_path / "run"
    flags = [
        f"--output={replay_directory}",
        f"--export_dir={run}",
        "--episodes_per_export=20",
        "--env=t2r/Reach-v0",
    ]
    with subprocess.Popen([sys.executable, "-m", "t2r", "collect", *flags]) as collector:
        try:
            for step_count, file_count in ((1, 40), (2, 45)):
                generator = ReplayInputGenerator(replay_directory, min_steps=300)
                train_eval_model(ReachCritic(16), generator, None, step_count, model_dir=run)
                wait_until(
                    lambda count=file_count: len(list_logged_files(replay_directory)) >= count
                )
        finally:
            collector.kill()
    episodes = list(open_episodes(replay_directory).episodes())
    assert 45 <= len(episodes) == len(list_logged_files(replay_directory)) <= 60
    assert all(len(episode.read("observation/state")) == episode.length for episode in episodes)


@pytest.mark.exhaustive
def test_qtopt_config_learns_from_collected_episodes(tmp_path):
    flags = [
        "--gin_configs=configs/qtopt.gin",
        f"--model_dir={tmp_path}",
        "--gin_bindings=STEPS=8000",
    ]
    output = subprocess.check_output([sys.executable, "-m", "t2r", "train", *flags, "--json"])
    assert json.loads(output)["step"] == 8000
    policy = CEMPolicy(tmp_path, seed=0)
    assert isinstance(policy.predictor, LiteRTPredictor)
    assert run_rollouts(policy, "t2r/Reach-v0", 100, 100_000)["success"] > 0.6
    assert ((policy.q_value > 0) & (policy.q_value < 1)).all()


def test_collectors_hook_reports_worker_error(tmp_path):
    hook = Collectors("Missing-v0", tmp_path)
    run = mock.Mock(is_last=False, model_dir=tmp_path)
    with pytest.raises(T2RError, match="collector failed.*'Missing-v0'"):
        wait_until(lambda: hook(run))
