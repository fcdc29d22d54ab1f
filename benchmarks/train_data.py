"""Writes the records that every subject trains on."""

import numpy as np
import tensorflow as tf

from benchmarks.tasks import TASKS, Task
from t2r.data import RecordWriter
from t2r.envs import PoseEnv
from t2r.specs import ExtendedTensorSpec


def create_specs(task: Task) -> tuple[dict, dict]:
    image_fields = {"dtype": tf.uint8, "data_format": "jpeg"} if task.has_images else {}
    features = {"x": ExtendedTensorSpec(task.x_shape, **image_fields)}
    return features, {"y": ExtendedTensorSpec([task.y_size])}


def write_data(directory: str, name: str) -> None:
    task = TASKS[name]
    rng = np.random.default_rng(0)
    env = PoseEnv()
    features, labels = create_specs(task)
    with RecordWriter(f"{directory}/data", features | labels) as writer:
        for index in range(task.example_count):
            if task.has_images:
                observation, info = env.reset(seed=index)
                stride = 64 // task.x_shape[0]
                x, y = observation["state/image"][::stride, ::stride], info["target_pose"]
            else:
                x = rng.normal(size=task.x_shape)
                y = np.sin(x[: task.y_size]) + rng.normal(0, 0.1, task.y_size)
            writer.write({"x": x, "y": y})
