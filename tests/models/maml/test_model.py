"""The arguments of MAMLModel, its graphs and its exports."""

import pytest
import tensorflow as tf
from keras import layers

from t2r import ModeKeys, T2RError, predictors
from t2r.graphs.inspection import get_op_types
from t2r.layers import CrossEntropyMethod
from t2r.models import BuiltModel, ClassificationModel, CriticModel, MAMLModel
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.testing import check_model
from t2r.training import train_eval_model
from t2r.training.train_step import TrainStep
from tests.fixtures.models import LinearModel, create_mlp
from tests.fixtures.tasks import create_task_generator, read_first_batch

TRAIN, EVAL, PREDICT = ModeKeys


def test_prediction_graph_has_no_relu_gradient_op():
    """LiteRT does not implement ReluGrad, so the inner loop patches tf.nn.relu."""
    built_model = BuiltModel(MAMLModel(LinearModel(create_mlp(layers.ReLU()))))
    features, _ = built_model.create_synthetic_batch(PREDICT, 1)
    function = tf.function(built_model.predict, autograph=False).get_concrete_function(features)
    assert "ReluGrad" not in get_op_types(function)


@pytest.mark.exhaustive
@pytest.mark.exports
def test_relu_and_normalization_layers_export_to_litert(tmp_path):
    network = create_mlp(layers.LayerNormalization(), layers.BatchNormalization(), layers.ReLU())
    train_eval_model(
        MAMLModel(LinearModel(network)), create_task_generator(), None, 1, model_dir=tmp_path
    )
    predictor = predictors.load(tmp_path)
    assert isinstance(predictor, predictors.LiteRTPredictor), predictor.manifest.litert


def test_classifier_with_sequence_and_optional_feature_passes_check_model():
    class SequenceClassifier(ClassificationModel):
        def a_func(self, features, mode):
            mean = tf.reduce_sum(features.x, 1) / tf.cast(features.x_length[:, None], tf.float32)
            return self.network(tf.where(features.hint_present[:, None], mean, 0))

    specs = {"x": Spec([2], is_sequence=True), "hint": Spec([1], is_optional=True)}
    base_model = SequenceClassifier(layers.Dense(3), specs, {"y": Spec([], tf.int64)})
    check_model(MAMLModel(base_model), 10)


@pytest.mark.exhaustive
def test_critic_with_target_networks_passes_check_model():
    class BatchNormCritic(CriticModel):
        def __init__(self):
            super().__init__(action_bounds=(-1, 1), cem=CrossEntropyMethod(4, 2, 1))
            self.net = create_mlp(layers.BatchNormalization())

        def get_state_specification(self):
            return {"state": Spec([2])}

        def get_action_specification(self):
            return Spec([1])

        def q_func(self, state, action, mode):
            return self.net(tf.concat([state["state"], action], 1))

    check_model(MAMLModel(BatchNormCritic()), 10)


def test_training_graph_vectorizes_over_tasks():
    built_model = BuiltModel(MAMLModel(LinearModel(create_mlp(layers.LayerNormalization()))))
    function = tf.function(TrainStep(built_model).compute_gradients, autograph=False)
    op_types = get_op_types(function.get_concrete_function(read_first_batch(built_model)))
    assert "BatchMatMulV2" in op_types
    assert not {"While", "StatelessWhile", "PartitionedCall"} & op_types  # XLA would recompile.


def test_get_task_layout_has_example_counts():
    layout = MAMLModel(LinearModel(), 3, 2).get_task_layout(TRAIN)
    assert (layout.condition.example_count, layout.inference.example_count) == (3, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base_model": LinearModel}, "with parentheses"),
        ({"base_model": MAMLModel(LinearModel())}, "model of single examples"),
        ({"preprocessor_cls": None}, "Pass it to base_model"),
        ({"num_inner_steps": 0}, "num_inner_steps must be"),
        ({"inner_learning_rate": -1}, "inner_learning_rate must be positive"),
        ({"adapted_layers": []}, "adapted_layers is empty"),
    ],
)
def test_constructor_rejects_invalid_argument(options, message):
    with pytest.raises(T2RError, match=message):
        MAMLModel(**{"base_model": LinearModel()} | options)


def test_build_rejects_unknown_adapted_layer():
    with pytest.raises(T2RError, match="contains 'net/2'.*Did you mean"):
        BuiltModel(MAMLModel(LinearModel(create_mlp()), adapted_layers="net/2"))
