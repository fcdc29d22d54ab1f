"""Tests of `t2r predict` and `t2r transform` on a real export and a real config."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from t2r.preprocessors import Normalize
from t2r.training import train_eval_model
from tests.batch.fakes import LINEAR_WEIGHTS, normalize_inputs, read_json_lines, write_file
from tests.cli.project import run_t2r
from tests.fixtures.models import LinearModel, create_linear_generator

INPUTS = [[1.0, 2.0, 3.0], [-1.0, 0.5, 0.0]]
MAIN_WITHOUT_TENSORFLOW = (
    "import sys; sys.modules['tensorflow'] = None; from t2r.cli.main import main; main()"
)
MODEL_MODULE = """
import gin
from t2r.preprocessors import Normalize
from tests.fixtures.models import LinearModel

gin.register("normalized_line")(lambda: LinearModel(preprocessor_cls=Normalize))
"""


@pytest.fixture(autouse=True)
def input_table(working_directory):
    write_file("in.csv", "id,a,b,c\nfirst,1,2,3\nbad,1,2,\nsecond,-1,0.5,0\n")


def run_predict_without_tensorflow(export_dir, *flags):
    flags += (f"--export_dir={export_dir}", "--input=in.csv", "--columns=x=a,b,c")
    command = [sys.executable, "-c", MAIN_WITHOUT_TENSORFLOW, "predict", *flags]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.exports
def test_predict_writes_json_lines_without_tensorflow(linear_run):
    flags = ["--output=out.jsonl", "--errors=bad.jsonl", "--passthrough=id"]
    process = run_predict_without_tensorflow(linear_run, *flags)
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout == "Rows in:  3\nRows out: 2, in out.jsonl\nErrors:   1, in bad.jsonl\n"
    rows = read_json_lines("out.jsonl")
    assert [row["id"] for row in rows] == ["first", "second"]
    expected = normalize_inputs(INPUTS) @ LINEAR_WEIGHTS
    np.testing.assert_allclose([row["y"] for row in rows], expected, 1e-5)


@pytest.mark.exports
def test_predict_writes_records_without_tensorflow(linear_run):
    write_file("bad.jsonl", "original")
    flags = ["--output=out.tfrecord", "--errors=bad.jsonl", "--overwrite", "--json"]
    counts = json.loads(run_predict_without_tensorflow(linear_run, *flags).stdout)
    assert (counts["rows_in"], counts["rows_out"], counts["errors"]) == (3, 2, 1)


@pytest.mark.exports
def test_predict_fails_on_bad_row_without_errors_flag(linear_run):
    process = run_predict_without_tensorflow(linear_run, "--output=out.jsonl")
    assert process.returncode == 1
    assert process.stderr.startswith("Error: in.csv, line 3: column 'c': the cell is empty.")


@pytest.mark.exports
def test_terminated_predict_leaves_no_temporary_file(linear_run):
    write_file("long.jsonl", '{"x": [1, 2, 3]}\n' * 10**6)
    flags = [f"--export_dir={linear_run}", "--input=long.jsonl", "--output=out/y.jsonl"]
    with subprocess.Popen([sys.executable, "-m", "t2r", "predict", *flags]) as process:
        while process.poll() is None and not list(Path().glob("out/.*")):
            time.sleep(0.05)
        time.sleep(0.2)
        process.terminate()
    assert process.returncode == 143
    assert list(Path().glob("out/*")) == []


def test_transform_uses_config_with_statistics_of_run(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    train_eval_model(
        LinearModel(preprocessor_cls=Normalize), create_linear_generator(), None, 1, model_dir="run"
    )
    write_file("normalized_line.py", MODEL_MODULE)
    write_file(
        "line.gin", "import normalized_line\ntrain_eval_model.t2r_model = @normalized_line()"
    )
    flags = ["--gin_configs=line.gin", "--model_dir=run", "--with_labels", "--input=in.csv"]
    flags += ["--output=out.jsonl", "--errors=bad", "--columns=x=a,b,c", "--columns=y=b"]
    result = run_t2r("transform", *flags)
    assert result.status == 0, result.stderr
    rows = read_json_lines("out.jsonl")
    np.testing.assert_allclose([row["x"] for row in rows], normalize_inputs(INPUTS), 1e-5)
    assert [row["y"] for row in rows] == [[2], [0.5]]
