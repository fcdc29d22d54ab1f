"""Evaluates and validates an optimizer's learning rate schedule."""

import keras
import numpy as np

from t2r.errors import T2RError
from t2r.keras_internals import get_learning_rate_schedule

# In float32, a cosine schedule rounds to 0 during about the last ten-thousandth of its steps.
_MAX_ZERO_RATE_FRACTION = 1e-3
_PROBE_COUNT = 16


def get_learning_rate(optimizer: keras.Optimizer, step: int) -> float:
    """Returns the learning rate of the update from `step - 1` to `step`."""
    if (schedule := get_learning_rate_schedule(optimizer)) is not None:
        return float(schedule(np.int64(step - 1)))
    return float(np.asarray(optimizer.learning_rate))


def require_nonzero_schedule(optimizer: keras.Optimizer, max_train_steps: int) -> None:
    """Raises a T2RError if the learning rate decays to 0 before `max_train_steps`."""
    last_step = max_train_steps - int(max_train_steps * _MAX_ZERO_RATE_FRACTION)
    if get_learning_rate(optimizer, last_step) or get_learning_rate(optimizer, max_train_steps):
        return
    probe_steps = np.unique(np.geomspace(1, last_step, _PROBE_COUNT).astype(int)).tolist()
    if any(get_learning_rate(optimizer, step) for step in probe_steps):
        raise T2RError(
            f"The learning rate decays to 0 before max_train_steps={max_train_steps}, so the last "
            "steps would have no effect. Raise the schedule's decay_steps too. In the shipped "
            "configs, bind STEPS, which sets both."
        )
