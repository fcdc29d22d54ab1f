"""The only module that depends on private Keras APIs.

Keras has no public equivalent of anything here. tests/test_keras_internals.py tests each
assumption, so an incompatible Keras release fails there first.
"""

import functools
import re
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule
from keras.src import tree
from keras.src.backend.common import global_state, masking
from keras.src.models.functional import Functional, unpack_singleton
from keras.src.ops import numpy as numpy_operations
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR
from keras.src.utils.tracking import Tracker

# The classes of the nodes that `x[index]` and `keras.ops` reductions add to a functional model.
GetItemOperation = numpy_operations.GetItem
MaxOperation = numpy_operations.Max
MeanOperation = numpy_operations.Mean
MinOperation = numpy_operations.Min
SumOperation = numpy_operations.Sum

# Registers the layers and variables in a value with a layer, and returns the value to store.
type TrackFn = Callable[[object], object]


def get_mask(tensor: tf.Tensor) -> tf.Tensor | None:
    """Returns the mask that a Keras layer has attached to `tensor`, or None."""
    return masking.get_keras_mask(tensor)


def set_mask(tensor: tf.Tensor, mask: tf.Tensor | None) -> None:
    """Attaches `mask` to `tensor` for the next layer that receives it. None removes the mask."""
    masking.set_keras_mask(tensor, mask)


def is_functional_model(layer: object) -> bool:
    """Returns whether `layer` is a functional model whose class does not override `call`."""
    return isinstance(layer, Functional) and type(layer).call is Functional.call


def standardize_inputs(model: keras.Model, inputs: object) -> list[tf.Tensor]:
    """Flattens `inputs`, and converts them to the dtypes and ranks of a functional model."""
    return model._standardize_inputs(inputs)


def run_functional_graph(
    model: keras.Model, flat_inputs: Sequence[object], call_fn: Callable[..., object]
) -> object:
    """Runs a functional model, with `call_fn(operation, *args, **kwargs)` for each operation."""
    return unpack_singleton(model._run_through_graph(flat_inputs, call_fn=call_fn))


def swap_global_seed_generator(
    generator: keras.random.SeedGenerator | None,
) -> keras.random.SeedGenerator | None:
    """Sets the generator that `keras.random` uses for `seed=None` in the current thread.

    Args:
        generator: The new generator. With None, Keras creates one on first use.

    Returns:
        The previous generator, or None if there was none.
    """
    previous_generator = global_state.get_global_attribute(GLOBAL_SEED_GENERATOR)
    global_state.set_global_attribute(GLOBAL_SEED_GENERATOR, generator)
    return previous_generator


def is_seed_state(variable: keras.Variable | tf.Variable) -> bool:
    """Returns whether `variable` is the state of a `keras.random.SeedGenerator`."""
    return "seed_generator_state" in variable.name


def get_constructor_arguments(layer: keras.Layer) -> dict[str, object] | None:
    """Returns the constructor arguments of `layer`, or None if any is an object like a layer."""
    return None if layer._auto_config is None else layer._auto_config.config


def get_learning_rate_schedule(optimizer: keras.Optimizer) -> LearningRateSchedule | None:
    """Returns the schedule, if any. `optimizer.learning_rate` gives only its current value."""
    learning_rate = optimizer._learning_rate
    return learning_rate if isinstance(learning_rate, LearningRateSchedule) else None


def list_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns `layer`, followed by each of its nested sublayers once."""
    return layer._flatten_layers()


def has_generated_name(layer: keras.Layer) -> bool:
    """Returns whether the name of `layer` has the form that Keras generates, such as `dense_3`."""
    stem = re.sub(r"_\d+$", "", layer.name).replace("_", "")
    return stem == re.sub(r"\W|_", "", type(layer).__name__.lower())


@functools.cache
def get_internal_attribute_names() -> frozenset[str]:
    """Returns the attributes that Keras sets on its own, such as its lists of tracked objects."""
    return frozenset({*vars(keras.Model(name="empty")), "_variables"})


def register_tree_node_class[T: type](node_class: T) -> T:
    """Lets `keras.tree` traverse a class that defines `tree_flatten` and `tree_unflatten`."""
    tree.register_tree_node_class(node_class)
    return node_class


def register_tracked_mapping(
    mapping_class: type, create_mapping: Callable[[dict[str, object], TrackFn], object]
) -> None:
    """Overrides how a layer stores a dict subclass, which Keras converts to its own dict class.

    Args:
        mapping_class: The dict subclass.
        create_mapping: Takes the tracked items, and a function that tracks each item that is added
            later. Returns the object that the layer stores.
    """
    original_track = Tracker.track

    @functools.wraps(original_track)
    def track(tracker: Tracker, attr: object) -> object:
        tracked_value = original_track(tracker, attr)
        if not isinstance(attr, mapping_class) or tracked_value is attr:
            return tracked_value
        return create_mapping(tracked_value, tracker.track)

    Tracker.track = track
