import logging
from unittest import mock

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf

from t2r import T2RError
from t2r.data import DefaultRecordInputGenerator
from t2r.jax_runtime.runner import StepRunner
from t2r.models import BuiltModel
from t2r.models.core import checkpoints
from t2r.training import EarlyStopping, ProfilerTrace, eval_model, find_devices
from t2r.training.executors import StepError, create_executor
from tests.fixtures.models import (
    LinearModel,
    RmseMetricModel,
    assert_same_state,
    create_linear_data,
    create_linear_generator,
    create_mlp,
    create_sgd_fn,
    read_checkpoint_arrays,
    read_metrics,
    serialize_example,
    write_records,
)
from tests.fixtures.sequences import create_sequence_model, create_sequences
from tests.training.executors.fixtures import TransformModel, train_model


def record_runner_calls(monkeypatch, method_name, describe_call):
    """Returns a list that receives `describe_call(runner, result)` after each call."""
    calls = []
    method = getattr(StepRunner, method_name)

    def record_call(runner, *arguments):
        result = method(runner, *arguments)
        calls.append(describe_call(runner, result))
        return result

    monkeypatch.setattr(StepRunner, method_name, record_call)
    return calls


def train_with_assigning_hook(model_dir, replica_count):
    """Returns the model, and the biases that a hook reads. It assigns the bias at step 2."""
    optimizer = keras.optimizers.SGD(0.1, momentum=0.5)
    model = LinearModel(create_optimizer_fn=lambda: optimizer)
    biases = []

    def assign_variables(run):
        biases.append(model.net.bias.numpy()[0])
        if run.step == 2:
            model.net.bias.assign([-50.0])
            optimizer.learning_rate.assign(0.01)
            next(slot for slot in optimizer.momentums if slot.shape == (1,)).assign([0.0])

    options = {"num_replicas": replica_count, "hooks": [assign_variables], "log_every_steps": 2}
    train_model(model, model_dir, **options)
    return model, biases


@pytest.fixture(scope="module")
def hook_runs(tmp_path_factory):
    """The directory, the model and the biases of a run, by replica count."""
    directories = {count: tmp_path_factory.mktemp("hook") for count in (1, 2)}
    return {
        count: (directory, *train_with_assigning_hook(directory, count))
        for count, directory in directories.items()
    }


def test_training_continues_from_assignments_of_hook(hook_runs):
    _, _, expected_biases = hook_runs[1]
    _, _, biases = hook_runs[2]
    assert -50 < biases[1] < -45
    assert biases == pytest.approx(expected_biases, rel=1e-5)


@pytest.mark.parametrize("replica_count", [1, 2])
def test_variables_equal_checkpoint_after_training(hook_runs, replica_count):
    model_dir, model, _ = hook_runs[replica_count]
    assert model.net.bias.numpy() == read_checkpoint_arrays(model_dir)["model/net/bias"]


@pytest.fixture(scope="module")
def runner_calls(tmp_path_factory):
    """For 22 steps: (length, kernel) of each scan, and the scan count at each weight download."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        scans = record_runner_calls(
            monkeypatch,
            "run_stack",
            lambda runner, rows: (len(rows), runner.state["model/net/kernel"]),
        )
        reads = record_runner_calls(
            monkeypatch,
            "read_state",
            lambda _, state: len(scans) if "model/net/bias" in state else None,
        )
        train_model(
            LinearModel(),
            tmp_path_factory.mktemp("scans"),
            step_count=22,
            eval_generator=create_linear_generator(16, seed=1),
            iterations_per_loop=5,
            hooks=[EarlyStopping()],
        )
    return scans, set(reads) - {None}


def test_steps_run_in_scans_of_iterations_per_loop(runner_calls):
    scans, _ = runner_calls
    assert [length for length, _ in scans] == [5, 5, 5, 5, 1, 1]


def test_scans_donate_state(runner_calls):
    scans, _ = runner_calls
    assert all(kernel.is_deleted() for _, kernel in scans[:-1])


def test_weights_are_downloaded_only_for_checkpoint(runner_calls):
    scans, scan_counts_at_download = runner_calls
    assert scan_counts_at_download == {len(scans)}


@pytest.fixture(params=["tensorflow", "jax"])
def executor_with_bias(request):
    """An executor for a model with a zero kernel, after the bias 2 is written to it."""
    executor = create_executor(find_devices(executor=request.param), BuiltModel(LinearModel()))
    executor.write_state({"model/net/bias": np.float32([2])})
    return executor


def test_read_state_returns_written_and_initial_values(executor_with_bias):
    state = executor_with_bias.read_state(["model/net/bias", "model/net/kernel"])
    assert state["model/net/bias"].tolist() == [2]
    assert not state["model/net/kernel"].any()


def test_run_eval_step_uses_written_state(executor_with_bias):
    dataset = create_linear_generator(5).create_dataset(LinearModel().preprocessor, "eval")
    with executor_with_bias.enter_evaluation():
        means = executor_with_bias.run_eval_step(next(iter(dataset)), dataset.element_spec)
    _, y = create_linear_data(5)
    assert means == pytest.approx({"loss": np.mean((y - 2) ** 2)}, rel=1e-5)


class OutOfMemoryError(jax.errors.JaxRuntimeError):
    error_code_string = "RESOURCE_EXHAUSTED"


def test_out_of_memory_error_suggests_smaller_batch(monkeypatch):
    executor = create_executor(find_devices(executor="jax"), BuiltModel(LinearModel()))
    monkeypatch.setattr(StepRunner, "read_state", mock.Mock(side_effect=OutOfMemoryError("full")))
    with pytest.raises(StepError, match="Lower batch_size"):
        executor.read_state(["model/net/bias"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("resume_step", [3, 10])
def test_resume_is_exact_with_dropout_and_stateful_draws(tmp_path, resume_step):
    for name, step_count in [("continuous", 20), ("resumed", resume_step), ("resumed", 20)]:
        network = create_mlp(keras.layers.BatchNormalization(), keras.layers.Dropout(0.3))
        model = TransformModel(lambda x: x + tf.random.normal(x.shape), net=network)
        options = {"eval_generator": create_linear_generator(16, seed=1), "log_every_steps": 5}
        train_model(model, tmp_path / name, step_count, **options)
    assert_same_state(tmp_path / "continuous", tmp_path / "resumed")
    assert [row["step"] for row in read_metrics(tmp_path / "resumed", "eval")] == [resume_step, 20]


def count_state_bytes_per_device(runner, _):
    return sum(array.addressable_shards[0].data.nbytes for array in runner.state.values())


@pytest.fixture(scope="module")
def fsdp_runs(tmp_path_factory):
    """The `model_dir`, evaluation `loss` and `state_bytes` per device of a run, by `fsdp`."""
    runs = {}
    with pytest.MonkeyPatch.context() as monkeypatch:
        byte_counts = record_runner_calls(monkeypatch, "run_stack", count_state_bytes_per_device)
        for fsdp in (False, True):
            layers = [keras.layers.Dense(units, "tanh") for units in (250, 256, 256, 1)]
            model = LinearModel(
                keras.Sequential(layers),
                create_optimizer_fn=create_sgd_fn(0.01, momentum=0.9),
                weight_average_decay=0.9,
            )
            model_dir = tmp_path_factory.mktemp("fsdp")
            generator = create_linear_generator(19, seed=1)
            result = train_model(
                model, model_dir, eval_generator=generator, num_replicas=8, fsdp=fsdp
            )
            loss = result["eval"]["eval"]["loss"]
            runs[fsdp] = {"model_dir": model_dir, "loss": loss, "state_bytes": byte_counts[-1]}
    return runs


@pytest.mark.exhaustive
def test_fsdp_does_not_change_results(fsdp_runs):
    assert_same_state(fsdp_runs[False]["model_dir"], fsdp_runs[True]["model_dir"], 1e-5)
    assert fsdp_runs[True]["loss"] == pytest.approx(fsdp_runs[False]["loss"], rel=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("fsdp", "shard_count"), [(False, 1), (True, 8)])
def test_fsdp_shards_only_large_state_arrays(fsdp_runs, fsdp, shard_count):
    large_weight_count = 250 * 256 + 256 * 256
    small_weight_count = 3 * 250 + 250 + 3 * 256 + 1
    # Each float32 weight has a value, a momentum and an average.
    expected = 3 * 4 * (large_weight_count / shard_count + small_weight_count)
    assert fsdp_runs[fsdp]["state_bytes"] == pytest.approx(expected, abs=64)


class MaximumMetric(keras.Metric):
    """A metric whose per-device values cannot be summed."""

    def __init__(self):
        super().__init__()
        self.value = self.add_variable((), "zeros")

    def update_state(self, values):
        self.value.assign(tf.maximum(self.value, tf.reduce_max(values)))

    def result(self):
        return self.value


class MaximumMetricModel(RmseMetricModel):
    def __init__(self):
        super().__init__(create_optimizer_fn=create_sgd_fn(0.0))
        self.maximum = MaximumMetric()

    def model_eval_fn(self, features, labels, *arguments):
        self.maximum.update_state(labels.y)
        return super().model_eval_fn(features, labels, *arguments) | {"maximum": self.maximum}


@pytest.mark.exhaustive
def test_evaluation_is_exact_for_uneven_batch_and_non_additive_metric(tmp_path):
    generator = create_linear_generator(43, seed=1)
    _, y = create_linear_data(43, seed=1)
    expected = {"loss": np.mean(y**2), "rmse": np.mean(y**2) ** 0.5, "maximum": y.max()}
    expected |= {"each": y.mean(), "mean": y.mean(), "examples": 43}
    options = {"eval_generator": generator, "num_replicas": 8, "save_checkpoints_steps": 1}
    train_model(MaximumMetricModel(), tmp_path, 2, **options)
    result = eval_model(MaximumMetricModel(), generator, tmp_path, num_replicas=4)
    for row in (*read_metrics(tmp_path, "eval"), result["eval"]["eval"]):
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.exhaustive
def test_continuous_evaluation_uses_weights_of_each_checkpoint(tmp_path):
    generator = create_linear_generator(16, seed=1)
    options = {"eval_generator": generator, "num_replicas": 1, "save_checkpoints_steps": 1}
    train_model(LinearModel(weight_average_decay=0.9), tmp_path, 3, **options)
    options = {"follow": True, "max_train_steps": 3, "num_replicas": 2}
    eval_model(LinearModel(weight_average_decay=0.9), generator, tmp_path, **options)
    losses = [row["loss"] for row in read_metrics(tmp_path, "eval")]
    assert len(set(losses[:3])) == 3
    assert losses[3:] == pytest.approx(losses[:3], rel=1e-5)


@pytest.mark.exhaustive
def test_divergence_is_reported_at_same_step_as_with_tensorflow(tmp_path):
    messages = []
    for replica_count in (1, 2):
        model = LinearModel(create_optimizer_fn=create_sgd_fn(1e6))
        with pytest.raises(T2RError, match=r"not finite at step \d+") as error:
            train_model(model, tmp_path, 100, num_replicas=replica_count)
        messages.append(str(error.value).split(".")[0])
    assert messages[0] == messages[1]
    assert checkpoints.list_checkpoint_steps(tmp_path / "checkpoints") == []


@pytest.mark.exhaustive
def test_completed_steps_are_saved_if_hook_raises(tmp_path):
    def raise_error(run):
        raise KeyError("hook")

    raise_error.uses_variables = False
    with pytest.raises(KeyError):
        train_model(LinearModel(), tmp_path / "failed", 10, hooks=[raise_error], log_every_steps=4)
    train_model(LinearModel(), tmp_path / "expected", 4, log_every_steps=4)
    assert_same_state(tmp_path / "expected", tmp_path / "failed")


@pytest.mark.exhaustive
def test_dynamic_batch_shapes_train_with_warning(tmp_path, caplog):
    sequences = zip(*create_sequences(8, 5), strict=True)
    records = [serialize_example({"x": x.tolist(), "y": y.tolist()}) for x, y in sequences]
    path = write_records(tmp_path / "data", records)
    with caplog.at_level(logging.WARNING):
        for replica_count in (1, 2):
            generator = DefaultRecordInputGenerator(path, 2)
            model_dir = tmp_path / str(replica_count)
            train_model(
                create_sequence_model(), model_dir, 4, generator, num_replicas=replica_count
            )
    assert caplog.text.count("each new shape is compiled") == 1
    assert_same_state(tmp_path / "1", tmp_path / "2", 1e-5)


@pytest.mark.exhaustive
def test_profiler_trace_contains_jax_program(tmp_path):
    train_model(LinearModel(), tmp_path, hooks=[ProfilerTrace(2, 4)])
    (trace_path,) = (tmp_path / "events/train").glob("plugins/profile/*/*.xplane.pb")
    assert b"run_program" in trace_path.read_bytes()


@pytest.mark.usefixtures("runner_calls")
def test_training_restores_compilation_cache_setting():
    assert jax.config.values["jax_compilation_cache_dir"] is None
