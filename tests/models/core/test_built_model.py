import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.layers import BatchNormalization, Dense, Dropout

from t2r import ModeKeys, T2RError
from t2r.errors import MissingKeyError
from t2r.models import BuiltModel, MAMLModel
from t2r.specs import ExtendedTensorSpec
from tests.fixtures.models import LinearModel, create_mlp

BATCH = {"x": tf.ones((4, 3))}, {"y": tf.zeros((4, 1))}


class NestedVariablesModel(LinearModel):
    """Stores variables in each supported kind of container."""

    def __init__(self):
        super().__init__(keras.Sequential([Dense(3), Dropout(0.5), Dense(1, name="head")]))
        self.blocks = [{"norm": BatchNormalization()}]
        self.gain = tf.Variable(2.0)
        self.module = tf.Module()
        self.module.inner = Dense(3, use_bias=False)
        self.lazy = None

    def inference_network_fn(self, features, labels, mode):
        self.lazy = self.lazy or Dense(3, use_bias=False)
        x = self.blocks[0]["norm"](self.module.inner(self.lazy(features.x)))
        return {"y": self.net(x) * self.gain}


class OptionalFeatureModel(LinearModel):
    """Declares the optional feature 'extra', and reads the feature `key`."""

    def __init__(self, key):
        super().__init__()
        self.key = key

    def get_feature_specification(self, mode):
        return {"x": ExtendedTensorSpec([3]), "extra": ExtendedTensorSpec([3], is_optional=True)}

    def inference_network_fn(self, features, labels, mode):
        return {"y": self.net(features[self.key])}


def build_bfloat16_model():
    network = keras.Sequential([keras.Input((3,)), Dense(4), Dense(1, dtype="float32")])
    return BuiltModel(LinearModel(network), "bfloat16")


@pytest.fixture(scope="module")
def bfloat16_model():
    return build_bfloat16_model()


@pytest.fixture(scope="module")
def variables_by_build():
    """The variables of three builds, with the seeds 1, 1 and 2."""
    return [BuiltModel(NestedVariablesModel(), seed=seed).variables for seed in (1, 1, 2)]


def test_variable_keys_do_not_depend_on_layers_created_earlier(variables_by_build):
    norm_names = ("beta", "gamma", "moving_mean", "moving_variance")
    expected = [f"blocks/0/norm/{name}" for name in norm_names]
    expected += ["gain", "lazy/kernel", "module/inner/kernel", "net/0/bias", "net/0/kernel"]
    expected += ["net/1/seed_generator/state", "net/head/bias", "net/head/kernel"]
    assert [list(variables) for variables in variables_by_build] == [expected] * 3


def test_build_does_not_update_moving_statistics(variables_by_build):
    variables = variables_by_build[0]
    assert variables["blocks/0/norm/moving_mean"].numpy().tolist() == [0, 0, 0]
    assert variables["blocks/0/norm/moving_variance"].numpy().tolist() == [1, 1, 1]


@pytest.mark.parametrize("key", ["net/0/kernel", "lazy/kernel", "net/1/seed_generator/state"])
def test_seed_determines_initial_values(variables_by_build, key):
    value, same_seed_value, other_seed_value = (variables[key] for variables in variables_by_build)
    assert np.array_equal(value, same_seed_value)
    assert not np.array_equal(value, other_seed_value)


def test_build_rejects_layer_created_in_each_call():
    with pytest.raises(T2RError, match="untracked variables: .*kernel"):
        BuiltModel(LinearModel(lambda x: Dense(1)(x)))


def test_build_rejects_layer_captured_by_closure():
    layer = Dense(1)
    layer.build((None, 3))
    with pytest.raises(T2RError, match="untracked variables: .*kernel"):
        BuiltModel(LinearModel(lambda x: layer(x)))


def test_build_rejects_loss_without_batch_axis():
    class WrongAxisModel(LinearModel):
        def model_train_fn(self, features, labels, inference_outputs, mode):
            return tf.reduce_mean(features.x, 0)

    with pytest.raises(T2RError, match=r"one value for each of the 2 examples.*\(3,\)"):
        BuiltModel(WrongAxisModel())


def test_build_explains_optional_feature_removed_in_bfloat16():
    with pytest.raises(T2RError, match="features/extra, which is optional"):
        BuiltModel(OptionalFeatureModel("extra"), "bfloat16")


def test_build_reraises_error_for_undeclared_feature_in_bfloat16():
    with pytest.raises(MissingKeyError, match="'undeclared'"):
        BuiltModel(OptionalFeatureModel("undeclared"), "bfloat16")


@pytest.mark.parametrize(("mode", "distinct_count"), [(ModeKeys.TRAIN, 3), (ModeKeys.EVAL, 1)])
def test_mode_sets_training_argument_of_layers(mode, distinct_count):
    built_model = BuiltModel(LinearModel(create_mlp(Dropout(0.5))))
    losses = {float(built_model.compute_scores(BATCH, mode).means["loss"]) for _ in range(3)}
    assert len(losses) == distinct_count


def test_loss_includes_weight_penalty_once_and_activity_penalty_per_call():
    class SharedLayerModel(LinearModel):
        def inference_network_fn(self, features, labels, mode):
            return {"y": self.net(features.x) - self.alias(features.x)}

    layer = Dense(1, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(0.5))
    layer.activity_regularizer = keras.regularizers.L1(10.0)
    model = SharedLayerModel(layer)
    model.alias = keras.Sequential([layer])
    means = BuiltModel(model).compute_scores(BATCH, ModeKeys.TRAIN).means
    assert float(means["loss"]) == float(means["regularization"]) == 0.5 * 3 + 2 * 10 * 3


def test_averaged_swaps_weights_only_inside_context():
    built_model = BuiltModel(LinearModel(weight_average_decay=0.5))
    built_model.averages["net/bias"].assign([4.0])
    with built_model.averaged():
        assert built_model.variables["net/bias"].numpy() == 4
    assert built_model.variables["net/bias"].numpy() == 0


def test_has_task_loop_is_true_only_for_model_of_tasks():
    assert BuiltModel(MAMLModel(LinearModel())).has_task_loop
    assert not BuiltModel(LinearModel()).has_task_loop


def test_bfloat16_applies_to_layers_without_explicit_dtype(bfloat16_model):
    layers = bfloat16_model.model.net.layers
    assert [layer.compute_dtype for layer in layers] == ["bfloat16", "float32"]


def test_bfloat16_keeps_variables_in_float32(bfloat16_model):
    assert {variable.dtype for variable in bfloat16_model.variables.values()} == {"float32"}


def test_bfloat16_features_give_float32_loss(bfloat16_model):
    features, labels = bfloat16_model.create_synthetic_batch(ModeKeys.TRAIN, 2)
    assert features.x.dtype == tf.bfloat16
    assert (
        bfloat16_model.compute_scores((features, labels), ModeKeys.TRAIN).means["loss"].dtype
        == tf.float32
    )


def test_bfloat16_does_not_change_global_policy(bfloat16_model):
    bfloat16_model.compute_synthetic_outputs(ModeKeys.TRAIN)
    assert keras.config.dtype_policy().name == "float32"


def test_rebuild_in_float32_reverts_bfloat16():
    model = build_bfloat16_model().model
    BuiltModel(model)
    assert model.net.layers[0].compute_dtype == "float32"
