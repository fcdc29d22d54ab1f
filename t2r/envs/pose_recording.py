"""Writes a dataset of the pose task."""

from pathlib import Path

import gin
import tensorflow as tf
from absl import logging

from t2r.data import RecordWriter
from t2r.envs.pose_env import IMAGE_SIZE, PoseEnv
from t2r.io.filesystem import PathLike
from t2r.progress import create_progress_bar
from t2r.specs import ExtendedTensorSpec

_SPECS = {
    "state/image": ExtendedTensorSpec((IMAGE_SIZE, IMAGE_SIZE, 3), tf.uint8, data_format="jpeg"),
    "pose": ExtendedTensorSpec((2,), tf.float32),
    "target_pose": ExtendedTensorSpec((2,), tf.float32),
    "reward": ExtendedTensorSpec((1,), tf.float32),
}


@gin.configurable
def record_pose_scenes(folder: PathLike, scenes: int = 2000, seed: int = 0) -> str:
    """Writes records of random actions in `PoseEnv`, unless they exist, and returns their path.

    Args:
        folder: The parent directory of the dataset.
        scenes: The number of records.
        seed: The seed of the scenes and the actions.
    """
    path = Path(folder).expanduser() / f"pose-{scenes}-scenes-seed-{seed}"
    if not path.exists():
        logging.info(f"Recording {scenes:,} scenes in {path}.")
        env = PoseEnv()
        env.action_space.seed(seed + 1)
        with RecordWriter(path, _SPECS) as writer:
            for scene_index in create_progress_bar("Recording", "scenes", iterable=range(scenes)):
                observation, info = env.reset(seed=None if scene_index else seed)
                pose = env.action_space.sample()
                reward = env.step(pose)[1]
                writer.write({**observation, **info, "pose": pose, "reward": [reward]})
    return str(path)
