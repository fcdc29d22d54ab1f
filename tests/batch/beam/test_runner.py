"""Tests that jobs on Beam produce the same results as in this process."""

import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from t2r import batch
from t2r.batch import conversion
from t2r.batch.beam import BeamRunner
from t2r.batch.beam.runner import _Worker
from t2r.batch.row_jobs import map_rows
from t2r.batch.statistics import compute_data_statistics
from t2r.errors import T2RError
from t2r.specs import ExtendedTensorSpec
from tests.batch.fakes import TWO_WORKER_FLAGS, create_sum_model, read_json_lines
from tests.fixtures.models import create_noop_preprocessor

VALUES = np.random.default_rng(0).normal(size=(600, 3)).astype(np.float32)


@pytest.fixture
def local_records(small_partitions, monkeypatch):
    """`log.npz`, and its conversion to `local` without Beam."""
    monkeypatch.setattr(conversion, "_MIN_PARTITION_STEPS", 1)
    np.savez("log.npz", x=VALUES, episode_ends=np.arange(50, 601, 50))
    conversion.convert_dataset("log.npz", "local", num_shards=4)


def read_files(directory):
    paths = filter(Path.is_file, Path(directory).rglob("*"))
    return {path.relative_to(directory): path.read_bytes() for path in paths}


@pytest.mark.exports
def test_predict_command_on_two_workers_writes_identical_files(linear_run):
    options = {"errors": "local/bad.jsonl", "passthrough": ["id"], "batch_size": 16}
    counts = batch.predict(linear_run, "in.csv", "local/out.jsonl", **options)
    assert (counts["rows_out"], counts["errors"]) == (392, 8)
    flags = [f"--export_dir={linear_run}", "--input=in.csv", "--passthrough=id", "--batch_size=16"]
    flags += ["--output=beam/out.jsonl", "--errors=beam/bad.jsonl", "--json"]
    flags += [*TWO_WORKER_FLAGS, "--temp_location=scratch"]
    process = subprocess.run([sys.executable, "-m", "t2r", "predict", *flags], capture_output=True)
    assert process.returncode == 0
    # A progress line appears if the job is slow.
    assert [line for line in process.stderr.splitlines() if not line.startswith(b"Running:")] == []
    assert json.loads(process.stdout)["rows_in"] == 400
    assert read_files("beam") == read_files("local")
    assert os.listdir("scratch") == []


@pytest.mark.exhaustive
def test_conversion_on_two_workers_writes_identical_files(local_records, two_worker_runner):
    conversion.convert_dataset("log.npz", "beam", num_shards=4, runner=two_worker_runner)
    assert read_files("beam") == read_files("local")


@pytest.mark.exhaustive
def test_statistics_on_two_workers_are_identical(local_records, two_worker_runner):
    statistics = compute_data_statistics(["local/train"], two_worker_runner)
    assert statistics == compute_data_statistics(["local/train"])
    np.testing.assert_allclose(statistics["x"]["mean"], VALUES.mean(0, float))


@pytest.mark.exhaustive
def test_transform_on_two_workers_writes_identical_file(local_records, two_worker_runner):
    def create_preprocessor():
        return create_noop_preprocessor({"x": ExtendedTensorSpec((3,), is_sequence=True)})

    batch.transform(create_preprocessor, "local/train", "local.tfrecord")
    batch.transform(create_preprocessor, "local/train", "beam.tfrecord", runner=two_worker_runner)
    assert Path("beam.tfrecord").read_bytes() == Path("local.tfrecord").read_bytes()


def test_runner_reports_bad_row_with_original_message():
    runner = BeamRunner(["--runner=FnApiRunner", "--temp_location=scratch"])
    with pytest.raises(T2RError, match=r"^in.csv, line 11: column 'x2': the cell is empty"):
        map_rows(create_sum_model(), "in.csv", "out.jsonl", runner=runner)
    assert list(read_files(".")) == [Path("in.csv")]


def test_runner_ignores_error_of_successfully_retried_task(monkeypatch):
    write_results = _Worker.write_results

    def fail_then_retry(worker, indices, task):
        with pytest.raises(AttributeError):
            write_results(worker, indices, None)
        write_results(worker, indices, task)

    monkeypatch.setattr(_Worker, "write_results", fail_then_retry)
    runner = BeamRunner(["--runner=FnApiRunner", f"--temp_location=memory://{uuid.uuid4().hex}"])
    map_rows(create_sum_model(), "in.csv", "beam.jsonl", "bad.jsonl", runner=runner)
    map_rows(create_sum_model(), "in.csv", "local.jsonl", "bad.jsonl", overwrite=True)
    assert read_json_lines("beam.jsonl") == read_json_lines("local.jsonl")


def test_direct_runner_resolves_to_offline_runner():
    assert BeamRunner(["--runner=DirectRunner"])._runner_class is FnApiRunner


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--runner=FnApiRunner", "--direct_workers=2"], "Did you mean 'direct_num_workers'"),
        (["--runner=Nonesuch"], "Unexpected pipeline runner"),
        (["--runner=FlinkRunner"], "Pass --temp_location"),
    ],
)
def test_runner_rejects_invalid_flags(flags, message):
    with pytest.raises(T2RError, match=message):
        BeamRunner(flags)
