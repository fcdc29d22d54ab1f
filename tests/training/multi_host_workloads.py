"""The models and data of the multi-host tests. Each factory returns (model, train, eval)."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from t2r import T2RError
from t2r.data import (
    ArrayInputGenerator,
    DefaultRecordInputGenerator,
    EpisodeInputGenerator,
    ReplayInputGenerator,
)
from t2r.models import AbstractT2RModel, RegressionModel
from t2r.preprocessors import NumpyPreprocessor, TextPreprocessor
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.models import (
    LinearModel,
    RmseMetricModel,
    create_linear_data,
    create_mlp,
    create_sgd_fn,
)
from tests.fixtures.sequences import (
    create_bucketed_generator,
    create_sequence_model,
    create_sequences,
)

OPTIMIZER_FN = create_sgd_fn(0.05, momentum=0.9, global_clipnorm=1.0)


class IdentityLossModel(AbstractT2RModel):
    """The loss of an example is its x, times its importance weight."""

    def __init__(self):
        super().__init__(create_optimizer_fn=create_sgd_fn(0.0))
        self.dense = layers.Dense(1, kernel_initializer="ones")

    def get_feature_specification(self, mode):
        return {"x": Spec(1)}

    def get_label_specification(self, mode):
        return {"importance_weight": Spec(())}

    def inference_network_fn(self, features, labels, mode):
        return {"y": self.dense(features.x)[:, 0]}

    def model_train_fn(self, features, labels, inference_outputs, mode):
        return inference_outputs["y"] * labels.importance_weight


def create_record_workload(directory):
    network = create_mlp(layers.BatchNormalization(), layers.Dropout(0.2), layers.Dense(512))
    model = RmseMetricModel(net=network, create_optimizer_fn=OPTIMIZER_FN, weight_average_decay=0.5)
    options = {"memory_budget_bytes": 0, "allow_training_data": True}
    generator = DefaultRecordInputGenerator(directory / "data*", 8, **options)
    return model, generator, generator


def create_linear_workload(directory):
    return LinearModel(create_optimizer_fn=create_sgd_fn()), *create_record_workload(directory)[1:]


def create_bucket_workload(directory):
    model = create_sequence_model(create_mlp(), create_optimizer_fn=OPTIMIZER_FN)
    generator = create_bucketed_generator(*create_sequences(12, 12), chunk_overlap=2)
    return model, generator, generator


def create_text_workload(directory):
    """Both preprocessors run Python on each host."""

    class TextModel(RegressionModel):
        def a_func(self, features, mode):
            return self.network(tf.cast(features.task, tf.float32) / 100) + features.x

    def double_x(example, mode, rng):
        return example | {"x": 2 * example["x"]}

    steps = [
        functools.partial(NumpyPreprocessor, function=double_x),
        functools.partial(TextPreprocessor, keys=["task"]),
    ]
    specs = {"task": Spec(6, tf.int32, varlen_default_value=0), "x": Spec([1])}, {"y": Spec([1])}
    model = TextModel(
        create_mlp(), *specs, create_optimizer_fn=OPTIMIZER_FN, preprocessor_cls=steps
    )
    x, y = create_linear_data(16)
    features = {"task": np.array(["push", "lift", "open", "wipe"] * 4), "x": x[:, :1]}
    generator = ArrayInputGenerator(features, {"y": y}, 8)
    return model, generator, generator


def create_episode_workload(directory):
    model = RegressionModel(layers.Dense(2), {"state": Spec([3])}, {"action": Spec([2])})
    return model, EpisodeInputGenerator(directory / "data", 8), None


def create_replay_workload(directory):
    return (
        IdentityLossModel(),
        ReplayInputGenerator(directory / "data", 64, priority_exponent=0.5),
        None,
    )


WORKLOAD_FACTORIES = {
    "records": create_record_workload,
    "linear": create_linear_workload,
    "buckets": create_bucket_workload,
    "text": create_text_workload,
    "episodes": create_episode_workload,
    "replay": create_replay_workload,
}


def create_train_arguments(directory, workload):
    """Returns the arguments of `train_eval_model` for a workload whose data is in `directory`."""
    model, generator, eval_data = WORKLOAD_FACTORIES[workload](Path(directory))
    return {
        "t2r_model": model,
        "input_generator_train": generator,
        "input_generator_eval": eval_data,
        "max_train_steps": 12,
        "save_checkpoints_steps": 4,
        "log_every_steps": 2,
        "export": False,
        "model_dir": f"{directory}/run",
    }


def increment_bias(run):
    """A hook that changes a variable on the chief at step 6."""
    if "TF_CONFIG" in os.environ:
        with pytest.raises(T2RError, match="a hook cannot evaluate"):
            run.evaluators["eval"]()
    if run.step == 6:
        variables = run.model.trainable_variables
        bias = next(variable for key, variable in variables.items() if key.endswith("bias"))
        bias.assign(bias + 1)
