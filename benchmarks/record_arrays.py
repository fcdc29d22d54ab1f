"""Decodes the training records into arrays, for peers without TensorFlow."""

import io

import numpy as np
from PIL import Image
from tfrecord.reader import tfrecord_loader

from benchmarks.tasks import Task, get_record_path


def load_arrays(directory: str, task: Task) -> tuple[np.ndarray, np.ndarray]:
    xs, ys = [], []
    for example in tfrecord_loader(get_record_path(directory), None):
        x = example["x"]
        xs.append(np.asarray(Image.open(io.BytesIO(x))) if task.has_images else x)
        ys.append(example["y"])
    return np.stack(xs), np.stack(ys)
