"""Tests of the transforms for custom pipelines."""

import json
from pathlib import Path

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from t2r.batch.beam import ComputeStatistics, ConvertEpisodes, Predict, ReadRows, Transform
from t2r.batch.conversion import convert_dataset
from t2r.specs import ExtendedTensorSpec
from tests.batch.fakes import LINEAR_WEIGHTS, normalize_inputs, read_json_lines
from tests.fixtures.models import create_noop_preprocessor, serialize_example


def run_pipeline(build_collections):
    """Returns the elements of each collection in the dict that `build_collections` returns."""

    def append_element(element, name):
        with open(f"{name}.lines", "a") as file:
            print(json.dumps(element, default=bytes.hex), file=file)

    with beam.Pipeline(FnApiRunner()) as pipeline:
        collections = build_collections(pipeline)
        for name, collection in collections.items():
            collection | name >> beam.Map(append_element, name)
    return {name: read_json_lines(f"{name}.lines") for name in collections}


@pytest.mark.exports
@pytest.mark.parametrize(
    ("elements", "expected_bad_row"),
    [
        ([{"id": 1, "x": np.float32([1, 2, 3])}, {"id": 2, "x": [1]}], {"id": 2, "x": [1]}),
        ([serialize_example(id=1, x=[1.0, 2.0, 3.0]), b"\xff"], "ff"),
    ],
    ids=["dicts", "records"],
)
def test_predict_accepts_single_rows(linear_run, elements, expected_bad_row):
    result = run_pipeline(
        lambda pipeline: pipeline | beam.Create(elements) | Predict(linear_run, passthrough="id")
    )
    expected_output = (normalize_inputs([1, 2, 3]) @ LINEAR_WEIGHTS).tolist()
    assert result["rows"] == [{"id": 1, "y": pytest.approx(expected_output, 1e-5)}]
    assert [error["row"] for error in result["errors"]] == [expected_bad_row]


@pytest.mark.exports
def test_predict_accepts_chunks_of_files(linear_run):
    result = run_pipeline(
        lambda pipeline: (
            pipeline | ReadRows("in.csv", max_rows=100) | Predict(linear_run, passthrough="id")
        )
    )
    assert len(result["rows"]) == 392
    assert sorted(error["position"] for error in result["errors"]) == list(range(11, 402, 50))


def test_compute_statistics_accepts_transformed_rows():
    def create_preprocessor():
        return create_noop_preprocessor({"x": ExtendedTensorSpec((3,))})

    def build_collections(pipeline):
        rows = (pipeline | ReadRows("in.csv", 64) | Transform(create_preprocessor))["rows"]
        return {"statistics": rows | ComputeStatistics(["x"])}

    (statistics,) = run_pipeline(build_collections)["statistics"]
    values = np.array([[index / 7, 1, -index] for index in range(400) if index % 50 != 9])
    np.testing.assert_allclose(statistics["x"]["std"], values.std(0), 1e-6)


def test_convert_episodes_produces_records_of_convert_dataset():
    np.savez("log.npz", x=np.arange(5.0), episode_ends=[2, 5])
    result = run_pipeline(lambda pipeline: {"episodes": pipeline | ConvertEpisodes("log.npz")})
    convert_dataset("log.npz", "records")
    file_content = next(Path("records/train").iterdir()).read_bytes()
    assert sorted(episode[:2] for episode in result["episodes"]) == [["train", 2], ["train", 3]]
    assert all(bytes.fromhex(episode[2]) in file_content for episode in result["episodes"])
