"""Rollouts, data collection, and the built-in Gymnasium environments."""

import importlib.util

import gymnasium

from t2r.envs.collection import RandomPolicy, collect_episodes
from t2r.envs.collectors import Collectors, play_at_random
from t2r.envs.pose_env import PoseEnv
from t2r.envs.pose_recording import record_pose_scenes
from t2r.envs.reach_env import ReachEnv
from t2r.envs.rollouts import RolloutHook, run_rollouts

gymnasium.register("t2r/Pose-v0", entry_point="t2r.envs.pose_env:PoseEnv")
gymnasium.register("t2r/Reach-v0", entry_point="t2r.envs.reach_env:ReachEnv", max_episode_steps=30)
if not importlib.util.find_spec("gym_pusht"):  # That package registers the same id.
    gymnasium.register(
        "gym_pusht/PushT-v0", entry_point="t2r.envs.pusht_env:PushTEnv", max_episode_steps=300
    )

__all__ = [
    "Collectors",
    "PoseEnv",
    "RandomPolicy",
    "ReachEnv",
    "RolloutHook",
    "collect_episodes",
    "play_at_random",
    "record_pose_scenes",
    "run_rollouts",
]
