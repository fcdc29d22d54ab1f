"""Runs a model on the variable values of one task, without assigning to its variables."""

import contextlib
import functools
from collections.abc import Iterator

import keras
import tensorflow as tf

from t2r.errors import T2RError
from t2r.keras_internals import is_seed_state
from t2r.layers.custom_gradients import disable_custom_gradients
from t2r.models.core import tracking
from t2r.models.core.results import sum_penalties
from t2r.patching import patch_attribute

type Values = dict[str, tf.Tensor]  # By variable key.

_MAX_DRAWS_PER_TASK = 2**12


class TaskVariables:
    """The variables of a model for which each task has its own values.

    Attributes:
        seed_keys: The keys of the seed states. Each task continues them at its own offset.
        momenta: The momentum of each moving statistic of a batch norm, by variable key.
    """

    def __init__(self, model: object) -> None:
        self._model_name = type(model).__name__
        self._variables = {
            key: variable
            for key, variable in tracking.find_state_variables(model).items()
            if isinstance(variable, keras.Variable) or variable.trainable
        }
        self._keys_by_id = {id(variable): key for key, variable in self._variables.items()}
        self._tf_weights = [
            tracked
            for tracked in tracking.find_tracked_objects(model)
            if isinstance(tracked.value, tf.Variable) and tracked.value.trainable
        ]
        self.seed_keys = [key for key in self._variables if is_seed_state(self._variables[key])]
        batch_norms = tracking.find_instances(model, keras.layers.BatchNormalization)
        self._batch_norms = {
            key: layer for key, layer in batch_norms.items() if layer.built and layer.trainable
        }
        self.momenta = {
            self._keys_by_id[id(statistic)]: layer.momentum
            for layer in self._batch_norms.values()
            for statistic in (layer.moving_mean, layer.moving_variance)
        }

    def read_values(self) -> Values:
        """Returns the current value of each variable."""
        return {key: tf.convert_to_tensor(variable) for key, variable in self._variables.items()}

    def offset_seeds(self, values: Values, task_index: tf.Tensor) -> Values:
        """Returns `values` with the seed states advanced to the range of draws of one task."""
        offset = tf.stack([0, task_index * _MAX_DRAWS_PER_TASK])
        seeds = {key: values[key] + tf.cast(offset, values[key].dtype) for key in self.seed_keys}
        return values | seeds

    def assign_updates(self, state_updates: Values) -> None:
        """Updates the seed states and moving statistics from values with one row per task."""
        for key, rows in state_updates.items():
            variable = self._variables[key]
            if key in self.seed_keys:
                variable.assign(rows[-1])
            else:
                momentum = self.momenta[key]
                variable.assign(variable * momentum + tf.reduce_mean(rows, 0) * (1 - momentum))

    @contextlib.contextmanager
    def substitute_values(
        self, values: Values, updates_statistics: bool
    ) -> Iterator[list[tf.Tensor]]:
        """Redirects the model's variable reads and writes to `values` inside the context.

        Args:
            values: The values of one task.
            updates_statistics: Whether batch norm computes its statistics, or reads `values`.

        Yields:
            A list that on exit contains the sum of the losses that layers have added, if any.

        Raises:
            T2RError: The model updates state that cannot be separated by task.
        """
        keys = [key for key in values if isinstance(self._variables[key], keras.Variable)]
        state = [(self._variables[key], values[key]) for key in keys]
        scope = keras.StatelessScope(state, collect_losses=True, initialize_variables=False)
        initial_state = dict(scope.state_mapping)
        penalties: list[tf.Tensor] = []
        with contextlib.ExitStack() as stack:
            stack.enter_context(disable_custom_gradients())
            for weight in self._tf_weights:
                try:
                    weight.set_value(values[weight.key])
                except TypeError:
                    raise T2RError(
                        f"MAMLModel cannot adapt '{weight.key}' in a tuple. Use a list."
                    ) from None
                stack.callback(weight.set_value, weight.value)
            for key, layer in self._batch_norms.items():
                update_scope = scope if updates_statistics else None
                call_fn = functools.partial(_call_batch_norm, key, layer, update_scope)
                stack.enter_context(patch_attribute(layer, "call", call_fn))
                stack.enter_context(patch_attribute(layer, "momentum", 0.0))
            stack.enter_context(scope)
            yield penalties
        if scope.losses:
            penalties.append(sum_penalties(scope.losses))
        for variable_id, value in scope.state_mapping.items():
            if value is not initial_state.get(variable_id):
                values[self._get_mutable_key(variable_id)] = value

    def _get_mutable_key(self, variable_id: int) -> str:
        key = self._keys_by_id.get(variable_id)
        if key is None:
            raise T2RError(
                f"{self._model_name} uses Keras's global seed generator or updates a metric in the "
                "inner loop, so all tasks would share that state. Use a SeedGenerator attribute, "
                "and update metrics in model_eval_fn."
            )
        if key not in self.seed_keys and key not in self.momenta:
            raise create_shared_state_error(self._model_name, f"'{key}'")
        return key


def create_shared_state_error(model_name: str, variable_description: str) -> T2RError:
    """Returns the error for a model that assigns to a variable in the inner loop."""
    return T2RError(
        f"{model_name} assigns to {variable_description} in the inner loop, so tasks would "
        "interfere. MAMLModel separates only the state of BatchNormalization and SeedGenerator."
    )


def _call_batch_norm(
    key: str,
    layer: keras.layers.BatchNormalization,
    update_scope: keras.StatelessScope | None,
    inputs: tf.Tensor,
    training: bool | None = None,
    **kwargs: object,
) -> tf.Tensor:
    """Computes batch statistics in `update_scope`, but not in a target network's nested scope."""
    mean = layer.moving_mean
    training = update_scope is not None and mean.value is update_scope.get_current_value(mean)
    if layer.synchronized or layer.renorm:
        raise T2RError(
            f"The batch norm '{key}' sets synchronized or renorm, which would mix the statistics "
            "of different tasks. Disable both options."
        )
    if training and inputs.shape.num_elements() == inputs.shape[layer.axis]:
        raise T2RError(
            f"The batch norm '{key}' would compute its statistics from a single value. Increase "
            "num_condition_samples, or use LayerNormalization."
        )
    return type(layer).call(layer, inputs, training=training, **kwargs)
