"""Lowers t2r's training steps, on a machine with TensorFlow.

    python -m benchmarks.devices.lowering DIRECTORY

writes the GPU steps. On a GPU host without TensorFlow, set T2R_LOWERED_STEPS=DIRECTORY.
"""

import pickle
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from benchmarks.devices import keras_networks, tasks
from benchmarks.devices.train_t2r import get_step_path
from t2r import ModeKeys
from t2r.models import BuiltModel, RegressionModel
from t2r.specs import ExtendedTensorSpec
from t2r.training.executors.step_lowering import StepLowerer
from t2r.training.train_step import TrainStep

_MAX_STORED_ELEMENTS = 2**16  # A larger array is stored as its standard deviation.


def write_step(directory: str, task: tasks.Task) -> None:
    """Writes the step that the JAX executor runs for `task`, and its initial state."""
    model = RegressionModel(
        keras_networks.create_network(task),
        {"x": ExtendedTensorSpec(task.input_shape, task.input_dtype)},
        {"y": ExtendedTensorSpec([task.label_size])},
        create_optimizer_fn=lambda: keras.optimizers.Adam(tasks.LEARNING_RATE),
    )
    built_model = BuiltModel(model, task.precision)
    train_step = TrainStep(built_model)
    lowerer = StepLowerer(built_model, train_step.get_state())
    batch = built_model.create_synthetic_batch(ModeKeys.TRAIN, task.batch_size)
    step = lowerer.lower_train_step(
        train_step, tf.nest.map_structure(tf.TensorSpec.from_tensor, batch)
    )
    arrays = {key: np.asarray(lowerer.variables[key].numpy()) for key in step.state_keys}
    state = {
        key: float(array.std()) if array.size > _MAX_STORED_ELEMENTS else array
        for key, array in arrays.items()
    }
    get_step_path(directory, task).write_bytes(pickle.dumps((step, state)))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for gpu_task in (task for task in tasks.TASKS.values() if task.platform == "gpu"):
        write_step(sys.argv[1], gpu_task)
