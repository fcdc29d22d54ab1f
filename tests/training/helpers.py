"""Training setups and reference computations that the tests of t2r.training share."""

import json
import signal
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from keras import layers

from t2r import predictors
from t2r.data import ArrayInputGenerator
from t2r.models.core import checkpoints
from t2r.training import find_devices, train_eval_model
from t2r.training.evaluation import Evaluator
from t2r.training.executors import create_executor
from tests.fixtures.models import (
    LinearModel,
    create_linear_data,
    create_linear_generator,
    create_mlp,
    create_sgd_fn,
    read_checkpoint_arrays,
)

REPOSITORY_ROOT = Path(__file__).parents[2]


def run_training(model_dir, step_count, model=None, generator=None, eval_data=None, **options):
    """Trains `LinearModel` on linear data by default, without plots, even in shared fixtures."""
    model = model or LinearModel()
    generator = generator or create_linear_generator()
    with mock.patch("t2r.training.trainer.plot_metrics"):
        return train_eval_model(
            model, generator, eval_data, step_count, model_dir=model_dir, **options
        )


def create_dropout_model():
    return LinearModel(create_mlp(layers.Dropout(0.3)), weight_average_decay=0.9)


def run_dropout_training(model_dir, step_count=12, model=None, **options):
    """Saves and evaluates every 4 steps. It skips XLA, whose resumption the kill test covers."""
    options = {"save_checkpoints_steps": 4, "log_every_steps": 2, "jit_compile": False} | options
    model = model or create_dropout_model()
    return run_training(
        model_dir, step_count, model, eval_data=create_linear_generator(), **options
    )


def create_constant_generator(label=2, x_scale=1):
    x = create_linear_data(16)[0] * x_scale
    return ArrayInputGenerator({"x": x - x.mean(0)}, {"y": np.full((16, 1), label)}, 16)


def create_sgd_model(learning_rate=0.25, **options):
    """On a constant label y, its prediction at x = 0 is y * (1 - (1 - 2 * rate) ** step)."""
    return LinearModel(create_optimizer_fn=create_sgd_fn(learning_rate), **options)


def run_constant_training(
    model_dir, step_count, model=None, generator=None, eval_label=None, **options
):
    """Trains `create_sgd_model()` on the constant label 2 by default, and logs every step."""
    model = model or create_sgd_model()
    generator = generator or create_constant_generator()
    eval_data = None if eval_label is None else create_constant_generator(eval_label)
    options = {"jit_compile": False, "log_every_steps": 1} | options
    return run_training(model_dir, step_count, model, generator, eval_data, **options)


def create_signal_hook(step, signal_number):
    """Returns a hook that sends a signal to this process at `step`."""
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("Only the main thread receives signals.")
    return lambda run: run.step == step and signal.raise_signal(signal_number)


def create_tf_config(jobs, role, index=0):
    return json.dumps({"cluster": jobs, "task": {"type": role, "index": index}})


def evaluate_model(built_model, generator):
    return Evaluator(create_executor(find_devices(), built_model), generator)()


def list_saved_steps(model_dir):
    return checkpoints.list_checkpoint_steps(model_dir / "checkpoints")


def predict_at_origin(export_path):
    return predictors.load(export_path).predict({"x": np.zeros(3, np.float32)})["y"].item()


def read_linear_weights(model_dir, group="model"):
    """Returns the kernel and the bias of `LinearModel` in one vector."""
    arrays = read_checkpoint_arrays(model_dir)
    return np.append(arrays[f"{group}/net/kernel"], arrays[f"{group}/net/bias"])


def simulate_gradient_descent(learning_rates, clip_norm=np.inf, l2_penalty=0.0):
    """Runs full-batch descent on the linear data. Returns the weights and the loss of each step."""
    x, y = create_linear_data()
    x = np.c_[x, np.ones(len(x))]
    weights = np.zeros((4, 1))
    weight_history, losses = [], []
    for learning_rate in learning_rates:
        kernel = weights * [[1], [1], [1], [0]]
        losses.append(np.mean((x @ weights - y) ** 2) + l2_penalty * np.sum(kernel**2))
        gradient = 2 * x.T @ (x @ weights - y) / len(x) + 2 * l2_penalty * kernel
        gradient *= min(1, clip_norm / np.linalg.norm(gradient))
        weights = weights - learning_rate * gradient
        weight_history.append(weights[:, 0])
    return weight_history, losses
