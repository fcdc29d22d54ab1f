"""The pose task for meta-learning: each task has a calibration offset that images do not show."""

from pathlib import Path

import gin
import numpy as np
from absl import logging

from t2r.data import RecordWriter
from t2r.envs import PoseEnv, run_rollouts
from t2r.io.filesystem import PathLike
from t2r.modes import ModeKeys
from t2r.policies.meta_policy import MetaPolicy
from t2r.progress import create_progress_bar
from t2r.reference.pose_regression import PoseRegressionModel
from t2r.training import Run

_MAX_OFFSET = 0.5


@gin.configurable
def record_pose_tasks(folder: PathLike, tasks: int = 200, scenes: int = 10, seed: int = 0) -> str:
    """Writes one record file for each task, unless they exist, and returns their path.

    Args:
        folder: The parent directory of the dataset.
        tasks: The number of tasks.
        scenes: The number of records in each task.
        seed: The seed of the offsets and the scenes.
    """
    path = Path(folder).expanduser() / f"pose-{tasks}-tasks-of-{scenes}-scenes-seed-{seed}"
    if not path.exists():
        logging.info(f"Recording {tasks:,} tasks in {path}.")
        envs = [PoseEnv(offset=offset) for offset in _sample_offsets(tasks, seed)]
        model = PoseRegressionModel()
        mode = ModeKeys.TRAIN
        specs = model.get_feature_specification(mode) | model.get_label_specification(mode)
        with RecordWriter(path, specs, num_shards=tasks) as writer:  # Round-robin over shards.
            for index in create_progress_bar("Recording", "scenes", iterable=range(tasks * scenes)):
                observation, info = envs[index % tasks].reset(seed=seed * tasks * scenes + index)
                writer.write(observation | info)
    return str(path)


@gin.configurable
def adapt_with_export(run: Run, tasks: int = 20, episodes: int = 10, seed: int = 100_000) -> None:
    """A hook that evaluates the final export on new tasks, before and after one example.

    Args:
        run: The training run.
        tasks: The number of tasks.
        episodes: The number of episodes for each task, before and again after adaptation.
        seed: The seed of the offsets and the scenes.
    """
    if not run.is_last or not (export := run.export()):
        return
    policy = MetaPolicy(export)

    def evaluate_policy(offset: np.ndarray, first_seed: int) -> tuple[float, float | None]:
        env_kwargs = {"offset": offset}
        summary = run_rollouts(policy, "t2r/Pose-v0", episodes, first_seed, env_kwargs=env_kwargs)
        return -summary["return"], summary["success"]

    task_results = []
    for task_index, offset in enumerate(_sample_offsets(tasks, seed)):
        first_seed = seed + task_index * (episodes + 1)
        policy.reset_task()
        unadapted_result = evaluate_policy(offset, first_seed)
        observation, info = PoseEnv(offset=offset).reset(seed=first_seed + episodes)
        policy.adapt([{key: np.array([value]) for key, value in (observation | info).items()}])
        task_results.append([unadapted_result, evaluate_policy(offset, first_seed)])
    mean_results = np.array(task_results).mean(0).tolist()
    (distance, success), (adapted_distance, adapted_success) = mean_results
    run.results["adaptation"] = {
        "before": {"distance": distance, "success": success},
        "after": {"distance": adapted_distance, "success": adapted_success},
    }
    print(
        f"Export on {tasks} new tasks: mean distance {distance:.2g}, success {success:.0%}.\n"
        f"After one example: mean distance {adapted_distance:.2g}, success {adapted_success:.0%}."
    )


def _sample_offsets(task_count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).uniform(-_MAX_OFFSET, _MAX_OFFSET, (task_count, 2))
