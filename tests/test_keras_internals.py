"""Tests each assumption that t2r makes about private Keras APIs."""

import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.src.utils.tracking import Tracker

import t2r
from t2r import keras_internals


class Record(dict):
    """A dict subclass that stores the function with which a layer tracks its items."""

    track_fn = None


def create_record(items, track_fn):
    record = Record(items)
    record.track_fn = track_fn
    return record


@pytest.fixture
def layer_with_record(monkeypatch):
    monkeypatch.setattr(Tracker, "track", Tracker.track)  # Reverts the registration afterward.
    keras_internals.register_tracked_mapping(Record, create_record)
    layer = keras.Layer()
    layer.record = Record(first=keras.Variable(1.0))
    return layer


def create_functional_model(compute_outputs):
    inputs = keras.Input((2,))
    return keras.Model(inputs, compute_outputs(inputs))


def test_no_other_module_imports_private_keras_modules():
    importers = [
        path.name
        for path in Path(t2r.__file__).parent.rglob("*.py")
        if re.search(r"\bkeras\.src\b", path.read_text())
    ]
    assert importers == ["keras_internals.py"]


def test_get_mask_returns_mask_of_masking_layer():
    outputs = layers.Masking()(tf.constant([[[1.0], [0.0]]]))
    assert keras_internals.get_mask(outputs).numpy().tolist() == [[True, False]]


def test_set_mask_passes_mask_to_next_layer():
    inputs = tf.constant([[[1.0], [5.0]]])
    keras_internals.set_mask(inputs, tf.constant([[True, False]]))
    assert layers.GlobalAveragePooling1D()(inputs).numpy().item() == 1


def test_set_mask_removes_mask_for_none():
    outputs = layers.Masking()(tf.zeros([1, 2, 1]))
    keras_internals.set_mask(outputs, None)
    assert keras_internals.get_mask(outputs) is None


@pytest.mark.parametrize(
    ("compute_outputs", "operation_class"),
    [
        (lambda x: x[:, -1], keras_internals.GetItemOperation),
        (lambda x: keras.ops.max(x, axis=1), keras_internals.MaxOperation),
        (lambda x: keras.ops.mean(x, axis=1), keras_internals.MeanOperation),
        (lambda x: keras.ops.min(x, axis=1), keras_internals.MinOperation),
        (lambda x: keras.ops.sum(x, axis=1), keras_internals.SumOperation),
    ],
)
def test_operation_classes_match_nodes_of_functional_model(compute_outputs, operation_class):
    assert type(create_functional_model(compute_outputs).operations[-1]) is operation_class


@pytest.mark.parametrize("name", ["max", "mean", "min", "sum"])
def test_reduction_operations_expose_axis(name):
    model = create_functional_model(lambda x: getattr(keras.ops, name)(x, axis=-1))
    assert tf.nest.flatten(model.operations[-1].axis) == [-1]


def test_is_functional_model_accepts_functional_model():
    assert keras_internals.is_functional_model(create_functional_model(layers.ReLU()))


@pytest.mark.parametrize("layer_class", [keras.Sequential, keras.Model, layers.ReLU])
def test_is_functional_model_rejects_other_layers(layer_class):
    assert not keras_internals.is_functional_model(layer_class())


def test_is_functional_model_rejects_overridden_call():
    class DoublingModel(keras.Model):
        def call(self, inputs):
            return 2 * super().call(inputs)

    inputs = keras.Input((2,))
    assert not keras_internals.is_functional_model(DoublingModel(inputs, layers.ReLU()(inputs)))


def test_standardize_inputs_returns_flat_list_with_input_dtype():
    model = create_functional_model(layers.ReLU())
    (inputs,) = keras_internals.standardize_inputs(model, np.int32([[1, 2]]))
    assert inputs.dtype == tf.float32


def test_run_functional_graph_passes_arbitrary_objects_through_call_fn():
    def describe_call(operation, *arguments):
        return f"{type(operation).__name__}{arguments}"

    model = create_functional_model(lambda x: [layers.ReLU()(x) + x])
    output = keras_internals.run_functional_graph(model, ["x"], describe_call)
    assert output == "Add" + str(("ReLU('x',)", "x"))


def test_swap_global_seed_generator_sets_generator_for_unseeded_ops():
    generator = keras.random.SeedGenerator(5)
    previous_generator = keras_internals.swap_global_seed_generator(generator)
    actual = keras.random.normal([3])
    keras_internals.swap_global_seed_generator(previous_generator)
    expected = keras.random.normal([3], seed=keras.random.SeedGenerator(5))
    np.testing.assert_array_equal(actual, expected)


def test_swap_global_seed_generator_returns_generator_created_on_first_use():
    previous_generator = keras_internals.swap_global_seed_generator(None)
    keras.random.normal([1])
    generator = keras_internals.swap_global_seed_generator(previous_generator)
    assert isinstance(generator, keras.random.SeedGenerator)


def test_is_seed_state_identifies_keras_and_tensorflow_variable():
    state = keras.random.SeedGenerator().state
    assert keras_internals.is_seed_state(state)
    assert keras_internals.is_seed_state(state.value)
    assert not keras_internals.is_seed_state(keras.Variable(1.0))


def test_get_constructor_arguments_has_only_explicit_base_class_arguments():
    arguments = keras_internals.get_constructor_arguments(layers.Dense(3, dtype="float32"))
    assert (arguments["units"], arguments["dtype"]) == (3, "float32")
    assert "trainable" not in arguments
    assert arguments["kernel_initializer"] == "glorot_uniform"


def test_get_constructor_arguments_includes_config_of_deserialized_layer():
    layer = layers.Dense.from_config(layers.Dense(3).get_config())
    arguments = keras_internals.get_constructor_arguments(layer)
    assert {"dtype", "trainable"} <= arguments.keys()
    assert isinstance(arguments["kernel_initializer"], dict)


def test_get_constructor_arguments_returns_none_for_object_argument():
    layer = layers.TimeDistributed(layers.Dense(1))
    assert keras_internals.get_constructor_arguments(layer) is None


def test_list_layers_returns_root_first_and_shared_sublayer_once():
    root, child, grandchild = keras.Layer(), keras.Layer(), keras.Layer()
    child.sublayer = grandchild
    root.sublayers = [child, grandchild]
    assert keras_internals.list_layers(root) == [root, child, grandchild]


def test_get_learning_rate_schedule_returns_schedule_object():
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    assert keras_internals.get_learning_rate_schedule(keras.optimizers.SGD(schedule)) is schedule


def test_get_learning_rate_schedule_returns_none_for_constant_rate():
    assert keras_internals.get_learning_rate_schedule(keras.optimizers.SGD(0.1)) is None


@pytest.mark.parametrize(
    "layer_class", [layers.ReLU, layers.BatchNormalization, layers.GlobalAveragePooling2D]
)
def test_has_generated_name_distinguishes_default_from_explicit_name(layer_class):
    assert all(keras_internals.has_generated_name(layer_class()) for _ in range(2))
    assert not keras_internals.has_generated_name(layer_class(name="head"))


@pytest.mark.parametrize("owner_class", [keras.Layer, keras.Metric])
def test_get_internal_attribute_names_includes_all_lists_of_tracked_variables(owner_class):
    owner = owner_class()
    owner.offset = keras.Variable(1.0)
    list_names = {name for name, value in vars(owner).items() if isinstance(value, list) and value}
    internal_names = keras_internals.get_internal_attribute_names()
    assert list_names
    assert all(name.startswith("_self_") for name in list_names - internal_names)  # TensorFlow's.
    assert "offset" not in internal_names


def test_register_tree_node_class_enables_traversal():
    @keras_internals.register_tree_node_class
    class Box:
        def __init__(self, value):
            self.value = value

        def tree_flatten(self):
            return [self.value], None

        @classmethod
        def tree_unflatten(cls, metadata, children):
            return cls(*children)

    assert keras.tree.map_structure(lambda value: value + 1, Box(1)).value == 2


def test_register_tracked_mapping_preserves_class(layer_with_record):
    assert type(layer_with_record.record) is Record


def test_register_tracked_mapping_tracks_initial_and_later_items(layer_with_record):
    layer_with_record.record.track_fn(keras.Variable(2.0))
    assert [float(variable) for variable in layer_with_record.variables] == [1, 2]
