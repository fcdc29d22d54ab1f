"""Finds the layers and variables of a model, and assigns them keys that are stable across runs.

A key is a path through attributes, such as `net/0/kernel`. Keras's own paths are not stable,
because they are numbered in the order in which the process created its layers.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping

import keras
import tensorflow as tf

from t2r import keras_internals
from t2r.models.abstract_model import AbstractT2RModel

type Variable = keras.Variable | tf.Variable
type _Setter = Callable[[object], None]

_VARIABLE_TYPES = keras.Variable | tf.Variable
_KERAS_OWNER_TYPES = keras.Layer | keras.Metric | keras.Optimizer | keras.random.SeedGenerator
_OWNER_TYPES = _KERAS_OWNER_TYPES | AbstractT2RModel | tf.Module
_CONTAINER_TYPES = Mapping | list | tuple


@dataclasses.dataclass(frozen=True)
class TrackedObject:
    """A variable, or an object that can own variables, such as a layer.

    Attributes:
        key: Its path from the root object.
        value: The object.
        set_value: Replaces the object in its parent. Raises TypeError if the parent is immutable.
    """

    key: str
    value: object
    set_value: _Setter


def find_tracked_objects(root: object, prefix: str = "") -> list[TrackedObject]:
    """Returns each variable and variable owner under `root` once, with parents before children.

    Args:
        root: A model, a Keras object, a tf.Module, or a container of them.
        prefix: The key of `root`.
    """
    tracked_objects = []
    visited_objects = {}  # By id. Storing the objects prevents the reuse of an id.

    def visit_object(key: str, value: object, set_value: _Setter) -> None:
        if id(value) in visited_objects:
            return
        visited_objects[id(value)] = value
        if isinstance(value, _OWNER_TYPES | _VARIABLE_TYPES):
            tracked_objects.append(TrackedObject(key, value, set_value))
        for name, child, set_child in _iterate_children(value):
            if isinstance(value, AbstractT2RModel) and name == value.wrapped_attribute:
                visit_object(key, child, set_child)
            elif isinstance(child, _OWNER_TYPES | _VARIABLE_TYPES | _CONTAINER_TYPES):
                visit_object(f"{key}/{name}".lstrip("/"), child, set_child)

    visit_object(prefix, root, _reject_assignment)
    return tracked_objects


def find_instances[T](root: object, cls: type[T], prefix: str = "") -> dict[str, T]:
    """Returns the tracked objects under `root` that are instances of `cls`, by key."""
    return {
        tracked.key: tracked.value
        for tracked in find_tracked_objects(root, prefix)
        if isinstance(tracked.value, cls)
    }


def find_variables(root: object, prefix: str = "") -> dict[str, Variable]:
    """Returns all variables under `root`, by key."""
    return find_instances(root, _VARIABLE_TYPES, prefix)


def find_state_variables(root: object) -> dict[str, Variable]:
    """Returns the variables under `root` by key, except for the accumulators of Keras metrics."""
    metrics = find_instances(root, keras.Metric).values()
    metric_ids = {id(variable) for metric in metrics for variable in metric.variables}
    return {
        key: variable
        for key, variable in find_variables(root).items()
        if id(variable) not in metric_ids
    }


def get_tf_variable(variable: Variable) -> tf.Variable:
    """Returns the TensorFlow variable that stores a Keras variable, or else `variable` itself."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def copy_variables(variables: Mapping[str, Variable]) -> dict[str, tf.Variable]:
    """Returns a non-trainable copy of each variable, under the same key."""
    return {
        key: tf.Variable(variable.numpy(), trainable=False) for key, variable in variables.items()
    }


def _iterate_children(parent: object) -> Iterator[tuple[object, object, _Setter]]:
    """Yields the key segment, the value and the setter of each item, sublayer or attribute."""
    if isinstance(parent, _CONTAINER_TYPES):
        for name, child in parent.items() if isinstance(parent, Mapping) else enumerate(parent):
            yield name, child, functools.partial(operator.setitem, parent, name)
        return
    if isinstance(parent, keras.Sequential | keras.Function):
        layers = [
            layer for layer in parent.layers if not isinstance(layer, keras.layers.InputLayer)
        ]
        for index, layer in enumerate(layers):
            segment = str(index) if keras_internals.has_generated_name(layer) else layer.name
            yield segment, layer, _reject_assignment
    elif isinstance(parent, _OWNER_TYPES):
        attributes = vars(parent)
        is_keras_object = not isinstance(parent, AbstractT2RModel | tf.Module)
        internal_names = keras_internals.get_internal_attribute_names() if is_keras_object else ()
        for name, child in attributes.items():
            if not name.startswith("_self_") and name not in internal_names:
                segment = name if name.lstrip("_") in attributes else name.lstrip("_")
                yield segment, child, functools.partial(setattr, parent, name)
    if isinstance(parent, keras.Layer | keras.Metric):
        # A variable from `add_weight` need not be stored in an attribute.
        for index, variable in enumerate(parent.variables):
            yield f"variable_{index}", variable, _reject_assignment


def _reject_assignment(value: object) -> None:
    raise TypeError("The parent object does not support assignment.")
