"""Training in several processes, on the loopback interface of a private network namespace."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from t2r import predictors
from t2r.data.replay.episode_log import EpisodeLog
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.training import train_eval_model
from tests.fixtures.models import (
    assert_same_state,
    create_linear_data,
    read_metrics,
    serialize_example,
    write_records,
)
from tests.training.helpers import REPOSITORY_ROOT
from tests.training.multi_host_driver import DATA_SERVICE_PORT
from tests.training.multi_host_workloads import (
    create_replay_workload,
    create_train_arguments,
    increment_bias,
)

pytestmark = pytest.mark.exhaustive

UNSHARE_COMMAND = ["unshare", "--map-root-user", "--net"]


def run_hosts(directory, host_count, workload="records", **options):
    """Returns the result of each host that finished, and the summary of their exits."""
    if not shutil.which("unshare") or subprocess.run([*UNSHARE_COMMAND, "true"]).returncode:
        pytest.skip("This machine cannot create a network namespace.")
    driver = [sys.executable, "-m", "tests.training.multi_host_driver", "launch_hosts"]
    arguments = [directory, str(host_count), json.dumps({"workload": workload} | options)]
    command = [*UNSHARE_COMMAND, *driver, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, cwd=REPOSITORY_ROOT)
    assert process.returncode == 0, process.stderr[-4000:]
    lines = [line for line in process.stdout.splitlines() if line.startswith("{")]
    *results, summary = map(json.loads, lines)
    if "failure" not in options:
        assert summary["exit_codes"] == [0] * host_count, process.stderr[-4000:]
    return sorted(results, key=lambda result: result["host"]), summary


def run_single_host(directory, workload="records", **options):
    arguments = create_train_arguments(directory, workload) | {"model_dir": directory / "single"}
    return train_eval_model(**arguments | options)


def write_linear_records(directory, file_count=1):
    x, y = create_linear_data(43)
    records = [
        serialize_example(x=features, y=label)
        for features, label in zip(x.tolist(), y.tolist(), strict=True)
    ]
    for index in range(file_count):
        write_records(directory / f"data-{index}", records[index::file_count], "GZIP")


@pytest.mark.parametrize(
    ("host_count", "options"),
    [(2, {"num_replicas": 4, "fsdp": True, "export": True}), (4, {})],
    ids=["two_hosts_with_fsdp", "four_hosts"],
)
def test_hosts_match_single_host_and_only_chief_writes(tmp_path, host_count, options):
    write_linear_records(tmp_path)
    results, _ = run_hosts(
        tmp_path, host_count, increments_bias=True, gradient_accumulation_steps=2, **options
    )
    expected = run_single_host(tmp_path, hooks=[increment_bias], gradient_accumulation_steps=2)
    assert_same_state(tmp_path / "run", tmp_path / "single", 2e-4)
    assert len(results) == host_count
    for host_index, result in enumerate(results):
        assert result["listeners"] == [f"127.0.0.{10 + host_index}"]
        for name in ("loss", "rmse", "examples"):
            assert result["eval"]["eval"][name] == pytest.approx(
                expected["eval"]["eval"][name], 1e-3
            )
    assert [row["step"] for row in read_metrics(tmp_path / "run", "eval")] == [4, 8, 12]
    if options.get("export"):
        assert predictors.load(tmp_path / "run").global_step == 12


@pytest.mark.parametrize("workload", ["buckets", "text", "episodes"])
def test_hosts_run_python_input_pipelines(tmp_path, workload):
    (tmp_path / "data").mkdir()
    for index in range(3):
        state, _ = create_linear_data(9, index)
        np.savez(tmp_path / "data" / f"{index}.npz", state=state, action=-state[:, :2])
    run_hosts(tmp_path, 2, workload)
    run_single_host(tmp_path, workload)
    assert_same_state(tmp_path / "run", tmp_path / "single", 1e-5)


def test_hosts_update_replay_priorities(tmp_path):
    episode_log = EpisodeLog(tmp_path / "data", {"x": Spec(1, is_sequence=True)})
    for start in (1, 6, 11):
        episode_log.write([{"x": start + np.arange(5)[:, None]}])
    run_hosts(tmp_path, 2, "replay")
    model, generator, _ = create_replay_workload(tmp_path)
    train_eval_model(model, generator, None, 12, model_dir=tmp_path / "run")
    priorities = generator.buffer.get_priorities(np.arange(15))
    np.testing.assert_allclose(priorities, np.sqrt(np.arange(1, 16)), rtol=1e-4)


@pytest.fixture(scope="module")
def two_host_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("two_hosts")
    write_linear_records(directory, file_count=5)
    run_hosts(directory, 2)
    return directory / "run"


@pytest.mark.parametrize(
    "failure", [(0, "SIGKILL"), (1, "SIGSTOP"), (1, "exit"), (1, "SIGTERM")], ids=str
)
def test_hosts_exit_on_failure_and_resume_exactly(tmp_path, two_host_run, failure):
    write_linear_records(tmp_path, file_count=5)
    results, summary = run_hosts(tmp_path, 2, failure=failure)
    assert results == []
    assert all(summary["exit_codes"])
    assert summary["exit_seconds"] < 60
    if failure[1] == "SIGTERM":  # Both hosts save and stop.
        assert summary["exit_codes"] == [128 + signal.SIGTERM] * 2
    results, _ = run_hosts(tmp_path, 2)
    assert_same_state(tmp_path / "run", two_host_run)
    assert results[0]["cache_misses"] == 0 < results[0]["cache_hits"]


@pytest.mark.parametrize("host_count", [1, 2])
def test_hosts_train_from_data_service(tmp_path, host_count):
    write_linear_records(tmp_path)
    options = {"max_train_steps": 300, "save_checkpoints_steps": 300, "log_every_steps": 100}
    address = f"grpc://127.0.0.1:{DATA_SERVICE_PORT}"
    results, _ = run_hosts(tmp_path, host_count, "linear", data_service=address, **options)
    assert results[0]["eval"]["eval"]["loss"] < 0.01
