"""Creates a model's variables by running the model."""

from collections.abc import Callable

import tensorflow as tf

from t2r.errors import T2RError
from t2r.keras_internals import is_seed_state
from t2r.models.core.tracking import find_variables, get_tf_variable


def create_variables(model: object, run_model: Callable[[], object]) -> list[tf.Variable]:
    """Calls `run_model` so that the layers of `model` build, and reverts all variable updates.

    Returns:
        The seed states that the call created outside `model`, such as that of Keras's global seed
        generator.

    Raises:
        T2RError: The call created or trained another variable that `model` does not track.
    """
    variables = map(get_tf_variable, find_variables(model).values())
    initial_values = [(variable, tf.identity(variable)) for variable in variables]

    def record_variable(create_variable: Callable[..., tf.Variable], **kwargs: object) -> object:
        variable = create_variable(**kwargs)
        initial_values.append((variable, tf.identity(variable)))
        return variable

    with tf.variable_creator_scope(record_variable), tf.GradientTape() as tape:
        run_model()

    tracked_ids = {id(get_tf_variable(variable)) for variable in find_variables(model).values()}
    seed_states = [variable for variable, _ in initial_values if is_seed_state(variable)]
    used_variables = [variable for variable, _ in initial_values if not is_seed_state(variable)]
    untracked_names = dict.fromkeys(
        variable.name.removesuffix(":0")
        for variable in (*used_variables, *tape.watched_variables())
        if id(variable) not in tracked_ids
    )
    if names := list(untracked_names):
        raise T2RError(
            f"The model uses untracked variables: {', '.join(names[:4])}. Create each layer and "
            "metric once, in __init__, and store it in an attribute, list or dict."
        )
    for variable, value in initial_values:
        variable.assign(value)
    return [state for state in seed_states if id(state) not in tracked_ids]
