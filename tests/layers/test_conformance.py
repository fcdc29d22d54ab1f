"""The Keras contract, checked for every public layer."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable

import keras
import numpy as np
import pytest
import tensorflow as tf

from t2r import layers
from t2r.keras_internals import list_layers

RNG = np.random.default_rng(0)
VECTORS = RNG.normal(size=(3, 5)).astype(np.float32)
SEQUENCES = RNG.normal(size=(3, 4, 5)).astype(np.float32)
IMAGES = RNG.random((3, 12, 12, 3), np.float32)
TOKENS = np.int32([[3, 4, 1, 0], [4, 1, 0, 0], [5, 5, 3, 1]])


@dataclasses.dataclass(frozen=True)
class Case:
    """A layer whose arguments differ from the defaults, so that a config must contain them all."""

    layer_class: type[keras.Layer]
    arguments: dict[str, object]
    inputs: np.ndarray
    output_shape: tuple[int, ...]

    def create_layer(self, **kwargs) -> keras.Layer:
        keras.utils.set_random_seed(0)
        return self.layer_class(**self.arguments, **kwargs)

    def create_input(self) -> keras.KerasTensor:
        return keras.Input(self.inputs.shape[1:], dtype=self.inputs.dtype.name)

    @functools.cached_property
    def layer(self) -> keras.Layer:
        return self.create_layer()

    @functools.cached_property
    def outputs(self) -> np.ndarray:
        return self.layer(tf.constant(self.inputs)).numpy()

    def assert_same_outputs(self, model: Callable, weight_owner: keras.Layer) -> None:
        """Copies the reference weights to `weight_owner`, and compares the outputs of `model`."""
        expected = self.outputs
        weight_owner.set_weights(self.layer.get_weights())
        np.testing.assert_allclose(model(tf.constant(self.inputs)), expected, atol=1e-4)


def create_head_case(layer_class, **arguments):
    return Case(layer_class, {"action_shape": (2, 3), **arguments}, VECTORS, (2, 3))


CASES = [
    Case(
        layers.CausalAttentionEncoder,
        {"width": 6, "blocks": 1, "heads": 2, "kernel_size": 2, "dropout": 0.1},
        SEQUENCES,
        (4, 6),
    ),
    Case(layers.FilmResNet, {"width": 2, "norm": "group"}, IMAGES, (16,)),
    Case(layers.ImageNormReLU, {"epsilon": 0.1}, IMAGES, (12, 12, 3)),
    Case(layers.RecurrentEncoder, {"width": 6, "cell": "lstm", "dropout": 0.1}, SEQUENCES, (4, 6)),
    Case(layers.ResidualMLP, {"width": 6, "blocks": 1, "dropout": 0.1}, VECTORS, (6,)),
    Case(layers.SpatialSoftmax, {}, IMAGES, (6,)),
    Case(layers.SpatialSoftmaxTower, {"channels": 4, "strides": (2,)}, IMAGES, (8,)),
    Case(layers.TextEncoder, {"vocabulary_size": 6, "width": 4}, TOKENS, (4,)),
    create_head_case(layers.RegressionHead),
    create_head_case(layers.GaussianMixtureHead, components=2, noise=0.5),
    create_head_case(layers.DiscreteHead, bins=4),
    create_head_case(
        layers.FlowMatchingHead, network_cls=lambda: layers.ResidualMLP(4, 1), steps=2, noise=0.5
    ),
]


@pytest.fixture(params=CASES, ids=lambda case: case.layer_class.__name__)
def case(request):
    return request.param


def test_every_public_layer_has_a_case():
    classes = filter(inspect.isclass, (getattr(layers, name) for name in layers.__all__))
    expected = {
        cls for cls in classes if issubclass(cls, keras.Layer) and not inspect.isabstract(cls)
    }
    assert {case.layer_class for case in CASES} == expected


def test_output_depends_only_on_its_own_example(case):
    assert case.outputs.shape == (3, *case.output_shape)
    assert np.ptp(case.outputs, axis=0).max() > 1e-4
    np.testing.assert_allclose(case.layer(case.inputs[1:2]), case.outputs[1:2], atol=1e-4)


def test_sequential_model_matches_direct_call(case):
    model = keras.Sequential([case.create_input(), case.create_layer()])
    assert model.output_shape == (None, *case.output_shape)
    case.assert_same_outputs(model, model)


def test_config_contains_every_argument(case):
    config = json.loads(json.dumps(case.layer.get_config()))
    for name, value in case.arguments.items():
        assert callable(value) or config[name] == json.loads(json.dumps(value))
    clone = case.layer_class.from_config(config)
    clone(case.inputs)
    case.assert_same_outputs(clone, clone)


@pytest.mark.exhaustive
def test_functional_model_is_restored_from_file(case, tmp_path):
    inputs = case.create_input()
    model = keras.Model(inputs, case.create_layer()(inputs))
    case.assert_same_outputs(model, model)
    model.save(tmp_path / "model.keras")
    loaded_model = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded_model(tf.constant(case.inputs)), case.outputs, atol=1e-4)


@pytest.mark.exhaustive
def test_layer_traces_with_unknown_batch_size(case):
    layer = case.create_layer()
    signature = [tf.TensorSpec([None, *case.inputs.shape[1:]], case.inputs.dtype)]
    function = tf.function(layer, signature, autograph=False).get_concrete_function()
    assert function.structured_outputs.shape.as_list() == [None, *case.output_shape]
    case.assert_same_outputs(function, layer)


@pytest.mark.exhaustive
def test_every_trainable_variable_has_a_gradient(case):
    layer, inputs = case.create_layer(), tf.constant(case.inputs)
    with tf.GradientTape() as tape:
        if isinstance(layer, layers.ActionHead):
            loss = layer.loss(inputs, tf.zeros((3, *case.output_shape)), training=True)
        else:
            loss = tf.sin(layer(inputs, training=True))
    for gradient in tape.gradient(loss, layer.trainable_variables):
        assert np.isfinite(tf.convert_to_tensor(gradient)).all()


@pytest.fixture(scope="module", params=CASES, ids=lambda case: case.layer_class.__name__)
def frozen_layer_and_outputs(request):
    layer = request.param.create_layer(trainable=False, dtype="mixed_bfloat16")
    return layer, layer(request.param.inputs)


def test_sublayers_follow_trainable_argument(frozen_layer_and_outputs):
    layer, _ = frozen_layer_and_outputs
    assert not [variable.path for variable in layer.variables if variable.trainable]


def test_sublayers_follow_dtype_argument(frozen_layer_and_outputs):
    layer, outputs = frozen_layer_and_outputs
    assert {weight.dtype for weight in layer.weights} <= {"float32"}
    if isinstance(layer, layers.ActionHead):
        assert outputs.dtype == tf.float32
    else:
        assert outputs.dtype == tf.bfloat16
        sublayers = [sublayer for sublayer in list_layers(layer) if sublayer.weights]
        assert {sublayer.compute_dtype for sublayer in sublayers} <= {"bfloat16"}
