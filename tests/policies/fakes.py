"""Policies and models with outputs that tests can compute directly."""

import numpy as np
import tensorflow as tf

from t2r.policies import Policy, RegressionPolicy
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.predictors import create_predictor

ACTION_RANGE = {"low": [-1.0, 0.0, 0.3], "high": [1.0, 100.0, 0.3]}


class ConstantPolicy(Policy):
    """Returns `value` for each episode, and records the batch sizes of the observations."""

    def __init__(self, value=0.0):
        self.value = value
        self.batch_sizes = set()

    def select_action(self, observation):
        batch_size = len(observation["clock/remaining"])
        self.batch_sizes.add(batch_size)
        return np.full((batch_size, 1), self.value, np.float32)


def create_echo_predictor(action_range=ACTION_RANGE, dtype=tf.float32):
    """Returns a predictor that copies the feature 'x' to the outputs 'action' and 'other'."""
    outputs = dict.fromkeys(["action", "other"], Spec([3], dtype))
    return create_predictor(
        lambda batch: dict.fromkeys(outputs, batch["x"]),
        {"x": Spec([3], dtype)},
        outputs,
        policy={"action_key": "action", "action_range": action_range},
    )


def create_echo_policy(action_range=ACTION_RANGE, dtype=tf.float32, **options):
    return RegressionPolicy(create_echo_predictor(action_range, dtype), **options)
