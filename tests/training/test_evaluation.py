import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from t2r import T2RError
from t2r.models import BuiltModel, ClassificationModel, RegressionModel
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.training import find_devices
from t2r.training.evaluation import Evaluator
from t2r.training.executors import create_executor
from tests.fixtures.models import (
    LinearModel,
    RmseMetricModel,
    create_linear_data,
    create_linear_generator,
    create_sgd_fn,
)
from tests.fixtures.sequences import (
    FEATURES,
    create_bucketed_generator,
    create_sequence_model,
    create_sequences,
)
from tests.training.helpers import evaluate_model, run_training


@pytest.mark.parametrize(
    ("batch_size", "replica_count"),
    [
        (1, 1),
        (10, 1),
        (100, 1),
        (16, 2),
        (2, 4),
        pytest.param(16, 8, marks=pytest.mark.exhaustive),
        pytest.param(5, 8, marks=pytest.mark.exhaustive),
    ],
)
def test_evaluator_counts_each_example_once(tmp_path, batch_size, replica_count):
    eval_sets = {
        "near": create_linear_generator(43, batch_size),
        "far": create_linear_generator(3, batch_size, seed=1),
    }
    model = RmseMetricModel(create_optimizer_fn=create_sgd_fn(0.0))
    options = {"num_replicas": replica_count, "save_checkpoints_steps": 1}
    rows = run_training(tmp_path, 2, model, eval_data=eval_sets, **options)["eval"]
    for name, (_, y) in {"near": create_linear_data(43), "far": create_linear_data(3, 1)}.items():
        mse = np.mean(y**2)
        expected = {"loss": mse, "rmse": mse**0.5, "each": y.mean(), "mean": y.mean()}
        assert {key: rows[name][key] for key in expected} == pytest.approx(expected, 1e-5)
        assert rows[name]["examples"] == len(y)


def test_eval_steps_limits_batch_count(tmp_path):
    result = run_training(tmp_path, 1, eval_data=create_linear_generator(64, 10), eval_steps=2)
    assert result["eval"]["eval"]["examples"] == 20


def test_multi_host_evaluator_runs_only_on_all_hosts():
    executor = create_executor(find_devices(), BuiltModel(LinearModel()))
    evaluator = Evaluator(executor, create_linear_generator(), host_count=2)
    with pytest.raises(T2RError, match="With 2 hosts, a hook cannot evaluate"):
        evaluator()
    assert evaluator(on_all_hosts=True)["examples"] == 64


@pytest.mark.parametrize("bucket_lengths", [[8], [3, 5, 16]])
def test_evaluator_averages_over_sequences_for_any_buckets(bucket_lengths):
    x, y = create_sequences(11)
    model = create_sequence_model(layers.Dense(1, use_bias=False, kernel_initializer="ones"))
    metrics = evaluate_model(BuiltModel(model), create_bucketed_generator(x, y, bucket_lengths, 64))
    errors = [frames.sum(1) - labels[:, 0] for frames, labels in zip(x, y, strict=True)]
    assert metrics["mse"] == pytest.approx(np.mean([np.mean(error**2) for error in errors]), 1e-6)
    assert metrics["examples"] == 11


def test_evaluator_ignores_padding_in_per_frame_classification():
    x, _ = create_sequences(11)
    classes = [np.arange(len(sequence)) % 2 for sequence in x]
    model = ClassificationModel(layers.Identity(), FEATURES, {"y": Spec([None], tf.int64)})
    metrics = evaluate_model(BuiltModel(model), create_bucketed_generator(x, classes))
    losses, accuracies = [], []
    for logits, labels in zip(x, classes, strict=True):
        losses.append(np.mean(np.log(np.exp(logits).sum(1)) - logits[range(len(logits)), labels]))
        accuracies.append(np.mean(logits.argmax(1) == labels))
    assert metrics["loss"] == pytest.approx(np.mean(losses), 1e-5)
    assert metrics["accuracy"] == pytest.approx(np.mean(accuracies))


@pytest.mark.parametrize(
    ("layer_class", "pool_frames"),
    [(layers.Identity, lambda x: x[-1]), (layers.GlobalAveragePooling1D, lambda x: x.mean(0))],
)
def test_evaluator_ignores_padding_in_per_sequence_regression(layer_class, pool_frames):
    x, _ = create_sequences(11)
    model = RegressionModel(keras.Sequential([layer_class()]), FEATURES, {"y": Spec([2])})
    generator = create_bucketed_generator(x, np.stack(list(map(pool_frames, x))))
    assert evaluate_model(BuiltModel(model), generator)["mse"] < 1e-12
