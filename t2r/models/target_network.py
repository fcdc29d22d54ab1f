"""Maintains target network weights, and runs a model with them."""

from collections.abc import Callable, Mapping

import keras
import tensorflow as tf

from t2r.errors import T2RError
from t2r.models.core.call_scope import CallScope
from t2r.models.core.tracking import Variable, find_state_variables, get_tf_variable


def find_online_variables(model: object) -> dict[str, keras.Variable]:
    """Returns the variables that a target network copies: weights and batch norm statistics.

    Raises:
        T2RError: A trainable variable is a tf.Variable, whose value Keras cannot substitute.
    """
    online_variables = {}
    for key, variable in find_state_variables(model).items():
        if isinstance(variable, keras.Variable):
            if variable.value.dtype.is_floating:
                online_variables[key] = variable
        elif variable.trainable:
            raise T2RError(
                f"A target network does not support the tf.Variable '{key}'. Use add_weight."
            )
    return online_variables


def update_target_variables(
    targets: Mapping[str, tf.Variable], sources: Mapping[str, Variable], decay: float
) -> None:
    """Sets each target to `decay * target + (1 - decay) * source`."""
    for key, target in targets.items():
        target.assign_sub((1 - decay) * (target - get_tf_variable(sources[key])))


def call_with_target_variables[T](
    function: Callable[[], T],
    targets: Mapping[str, tf.Variable],
    online_variables: Mapping[str, keras.Variable],
) -> T:
    """Calls `function` with `training=False`, and the values of `targets` in `online_variables`."""
    state = [
        (online_variables[key], tf.convert_to_tensor(target)) for key, target in targets.items()
    ]
    with keras.StatelessScope(state, initialize_variables=False):
        return CallScope().run_function(function, training=False)
