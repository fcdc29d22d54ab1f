"""Tests of the inputs, outputs and failures of `map_rows`, `predict` and `transform`."""

import gzip
import json
import os
import shutil
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest

from t2r import batch
from t2r.batch.row_jobs import map_rows
from t2r.errors import T2RError
from t2r.io import filesystem
from t2r.io.atomic import write_atomically
from tests.batch.fakes import (
    CSV_WITH_BAD_ROWS,
    LINEAR_WEIGHTS,
    create_numpy_model,
    create_sum_model,
    normalize_inputs,
    read_json_lines,
    write_file,
)
from tests.fixtures.models import serialize_example, write_records

INPUTS = [[1.0, 2.0, 3.0], [-1.0, 0.5, 0.0]]


@pytest.fixture
def memory_url():
    url = f"memory://{uuid.uuid4().hex}"
    yield url
    filesystem.remove_path(url)


def test_map_rows_concatenates_mixed_inputs_in_order(tmp_path):
    write_file("day/b.CSV", "x0,x1,x2\n2,0,0\n")
    write_file("day/a.jsonl.gz", gzip.compress(b'{"x": [1, 0, 0]}'))
    write_file("day/README.md", "Notes")
    write_records("c.gz", [serialize_example(x=[3.0, 0.0, 0.0])], "GZIP")
    output_path = tmp_path / "new/out.jsonl.gz"
    map_rows(create_sum_model(), "c.gz,day,d*/*.CSV", output_path.as_uri())
    assert gzip.decompress(output_path.read_bytes()) == b'{"y":3}\n{"y":1}\n{"y":2}\n'


def test_map_rows_reads_and_writes_urls(memory_url):
    write_atomically(f"{memory_url}/a.csv.gz", gzip.compress(b"x0,x1,x2\n1,2,3\n"))
    write_atomically(f"{memory_url}/b.jsonl", '{"x": [4, 5, 6]}')
    map_rows(create_sum_model(), memory_url, f"{memory_url}/out/y.jsonl")
    assert filesystem.read_bytes(f"{memory_url}/out/y.jsonl") == b'{"y":6}\n{"y":15}\n'


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        (
            "in.csv",
            CSV_WITH_BAD_ROWS,
            {},
            "in.csv, line 3: column 'x1': the cell is empty.\n.*--errors",
        ),
        ("in.csv", "a,b\n1,2\n", {}, "no column for the feature 'x'.*--columns"),
        ("in.csv", "x0,x1\n1,2\n", {}, r"2 columns for 'x'.*\(3,\) requires 3"),
        ("in.csv", "x0,x1,x3\n1,2,3\n", {}, r"\[0, 1, 3\]"),
        (
            "in.csv",
            CSV_WITH_BAD_ROWS,
            {"passthrough": ["idd"]},
            "no column 'idd'. Did you mean 'id'",
        ),
        (
            "in.csv",
            CSV_WITH_BAD_ROWS,
            {"passthrough": ["y"]},
            "'y' has the name of an output.*true_y=y",
        ),
        ("in.csv", CSV_WITH_BAD_ROWS, {"passthrough": ["k=id", "k=x0"]}, "duplicate output names"),
        ("in.csv", CSV_WITH_BAD_ROWS, {"columns": {"z": "id"}}, "no feature 'z'"),
        ("in.csv", CSV_WITH_BAD_ROWS, {"encoding": "utf-99"}, "unknown encoding"),
        ("in.json", '[\n{"x": 1}\n]', {}, "one JSON document"),
        ("in.jsonl", '{"x": 1}'.encode("utf-16"), {}, "not UTF-8"),
        ("in.txt", CSV_WITH_BAD_ROWS, {}, "not a TFRecord file"),
    ],
)
def test_failed_job_reports_cause_and_leaves_no_file(name, content, options, message):
    with pytest.raises(T2RError, match=message):
        map_rows(create_sum_model(), write_file(name, content), "out.jsonl", **options)
    assert os.listdir() == [name]


@pytest.mark.parametrize(
    ("paths", "overwrite", "message"),
    [
        (["in.jsonl", "old.jsonl"], False, "already exists"),
        (["in.jsonl", "new.jsonl", "old.jsonl"], False, "already exists"),
        (["in.jsonl", "in.jsonl"], True, "is also an input"),
        (["in.jsonl", "new.jsonl", "new.jsonl"], True, "is also the output"),
        (["in.jsonl", "new.csv"], False, "must end in .jsonl or .tfrecord"),
        (["inn.jsonl", "new.jsonl"], False, "No file matches.*'in.jsonl'"),
        (["bad.csv", "old.jsonl"], True, "line 3"),
    ],
)
def test_failed_job_keeps_existing_files(paths, overwrite, message):
    write_file("in.jsonl", [{"x": [1, 2, 3]}])
    write_file("bad.csv", CSV_WITH_BAD_ROWS)
    write_file("old.jsonl", "original")
    with pytest.raises(T2RError, match=message):
        map_rows(create_sum_model(), *paths, overwrite=overwrite)
    assert Path("old.jsonl").read_text() == "original"
    assert not Path("new.jsonl").exists()


def test_overwrite_replaces_existing_output():
    input_path = write_file("in.jsonl", [{"x": [1, 2, 3]}])
    map_rows(create_sum_model(), input_path, write_file("old.jsonl", "original"), overwrite=True)
    assert read_json_lines("old.jsonl") == [{"y": 6}]


def test_output_created_during_job_is_not_replaced():
    def create_conflicting_output(features):
        assert not Path("out.jsonl").exists()
        write_file("out.jsonl", "original")
        return features

    input_path = write_file("in.jsonl", [{"x": [1, 2, 3]}])
    with pytest.raises(T2RError, match="already exists"):
        map_rows(create_numpy_model(create_conflicting_output), input_path, "out.jsonl")
    assert Path("out.jsonl").read_text() == "original"


@pytest.mark.exports
@pytest.mark.parametrize("scheme", ["file", "memory"])
def test_predict_loads_saved_model_from_url(linear_run, tmp_path, memory_url, scheme):
    export_path = shutil.copytree(linear_run / "export/latest/1", tmp_path / "export")
    manifest_path = export_path / "assets.extra/t2r_manifest.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"litert": {}}))
    fsspec.filesystem("memory").put(str(export_path), memory_url, recursive=True)
    write_records("in", [serialize_example(x=x) for x in INPUTS])
    batch.predict(memory_url if scheme == "memory" else export_path.as_uri(), "in", "out.jsonl")
    actual = [row["y"] for row in read_json_lines("out.jsonl")]
    np.testing.assert_allclose(actual, normalize_inputs(INPUTS) @ LINEAR_WEIGHTS, 1e-5)


@pytest.mark.exports
def test_transform_runs_exported_preprocessor(linear_run):
    write_file("in.csv", "a,b,c\n1,2,3\n1,2,\n-1,0.5,0\n")
    batch.transform(linear_run, "in.csv", "out.jsonl", errors="bad", columns={"x": ["a", "b", "c"]})
    actual = [row["x"] for row in read_json_lines("out.jsonl")]
    np.testing.assert_allclose(actual, normalize_inputs(INPUTS), 1e-5)


def test_transform_rejects_labels_for_export():
    with pytest.raises(T2RError, match="no labels"):
        batch.transform("run", "in.csv", "out.jsonl", with_labels=True)
