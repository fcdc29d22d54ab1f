import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from t2r import T2RError
from t2r.data import ArrayInputGenerator, DefaultRecordInputGenerator
from t2r.models import RegressionModel
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.training import EarlyStopping, eval_model, train_eval_model
from tests.fixtures.models import (
    LinearModel,
    create_linear_generator,
    create_mlp,
    create_sgd_fn,
    read_metrics,
    serialize_example,
    write_records,
)
from tests.training.helpers import (
    create_sgd_model,
    create_tf_config,
    read_linear_weights,
    run_training,
)

CLUSTER_JOBS = {"chief": ["127.0.0.1:1"], "worker": ["127.0.0.2:2"], "evaluator": ["127.0.0.3:3"]}


def create_small_model():
    return LinearModel(create_mlp(layers.Dropout(0.1)))


@pytest.fixture(scope="module")
def default_run(tmp_path_factory):
    """The directory and the result of a 20-step run with default options, including plots."""
    model_dir = tmp_path_factory.mktemp("default")
    generators = create_linear_generator(), create_linear_generator()
    return model_dir, train_eval_model(create_small_model(), *generators, 20, model_dir=model_dir)


def test_train_eval_model_writes_operative_config(default_run):
    assert "train_eval_model.seed = 0" in (default_run[0] / "operative_config.gin").read_text()


def test_train_eval_model_logs_speed(default_run):
    assert all(row["steps_per_sec"] > 0 for row in read_metrics(default_run[0], "train"))


def test_train_eval_model_plots_metrics(default_run):
    assert Image.open(default_run[0] / "curves.png").width > 400


def test_train_eval_model_writes_tensorboard_events(default_run):
    model_dir, result = default_run
    (event,) = EventAccumulator(str(model_dir / "events/eval")).Reload().Scalars("loss")
    assert (event.step, event.value) == (20, pytest.approx(result["eval"]["eval"]["loss"]))


def test_train_eval_model_writes_checkpoint_that_tensorflow_reads(default_run):
    path = tf.train.latest_checkpoint(default_run[0] / "checkpoints")
    # Four weights with two moments each, the dropout seed, the step count, and the metadata.
    assert len(tf.train.list_variables(path)) == 4 * 3 + 3


def test_train_eval_model_returns_same_metrics_as_eval_model(default_run):
    model_dir, result = default_run
    actual = eval_model(create_small_model(), create_linear_generator(), model_dir)
    assert actual == {"step": 20, "eval": result["eval"]}


def test_train_eval_model_converges_in_bfloat16_with_float32_weights(tmp_path):
    generator = create_linear_generator()
    result = run_training(
        tmp_path, 100, create_sgd_model(0.1), generator, generator, precision="bfloat16"
    )
    assert 0 < result["eval"]["eval"]["loss"] < 0.01
    assert read_linear_weights(tmp_path).dtype == np.float32


def test_train_eval_model_converges_on_variable_length_sequences(tmp_path):
    records = [serialize_example({"x": [1.0] * length}, y=float(length)) for length in range(1, 9)]
    path = write_records(tmp_path / "data", records)
    generator = DefaultRecordInputGenerator(path, 3, allow_training_data=True)
    network = keras.Sequential([layers.Lambda(lambda x: tf.reduce_sum(x, 1)), layers.Dense(1)])
    specs = {"x": Spec([1], is_sequence=True)}, {"y": Spec([1])}
    model = RegressionModel(network, *specs, create_optimizer_fn=create_sgd_fn(0.02))
    result = run_training(tmp_path / "run", 300, model, generator, generator)
    assert result["eval"]["eval"]["loss"] < 0.01


def test_train_eval_model_only_evaluates_in_evaluator_task(tmp_path, monkeypatch):
    eval_data = create_linear_generator(seed=1)
    expected = run_training(tmp_path, 2, eval_data=eval_data)["eval"]
    monkeypatch.setenv("TF_CONFIG", create_tf_config(CLUSTER_JOBS, "evaluator"))
    result = run_training(tmp_path, 2, eval_data=eval_data, num_replicas=16)
    assert result == {"step": 2, "train": {}, "eval": expected}


@pytest.mark.exhaustive
def test_import_initializes_no_runtime(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", create_tf_config(CLUSTER_JOBS, "chief"))
    code = """
import pathlib, t2r.training, jax, tensorflow as tf
assert not jax.distributed.is_initialized()
assert not [fd for fd in pathlib.Path("/proc/self/fd").iterdir() if "socket" in str(fd.resolve())]
jax.config.update("jax_num_cpu_devices", 3)  # This raises once JAX is initialized.
assert len(tf.config.list_logical_devices("CPU")) == 1
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120, stdin=subprocess.DEVNULL)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": LinearModel}, "instance of AbstractT2RModel"),
        ({"generator": ArrayInputGenerator}, "Expected an input generator"),
        ({"hooks": [EarlyStopping]}, r"hooks must contain .*@EarlyStopping\(\)"),
        ({"precision": "half"}, "precision must be one of"),
        ({"iterations_per_loop": 0}, "iterations_per_loop must be a positive integer"),
        ({"device_type": "npu"}, "device_type must be one of"),
        ({"num_replicas": 3}, "16 is not divisible by 3 replicas"),
        ({"best": "accuracy"}, "like 'min loss'"),
    ],
)
def test_train_eval_model_rejects_invalid_arguments(tmp_path, options, message):
    with pytest.raises(T2RError, match=message):
        run_training(tmp_path, 1, **options)
