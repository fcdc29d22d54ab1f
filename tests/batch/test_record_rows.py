"""Tests of TFRecord input to, and output of, row jobs."""

import io
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from t2r.batch.models import create_preprocessor_factory
from t2r.batch.row_jobs import map_rows
from t2r.data import DefaultRecordInputGenerator
from t2r.errors import T2RError
from t2r.schema.spec import ArraySpec
from t2r.specs import ExtendedTensorSpec
from tests.batch.fakes import (
    create_identity_model,
    create_numpy_model,
    create_sum_model,
    run_model,
    write_file,
)
from tests.fixtures.models import (
    create_noop_preprocessor,
    read_features,
    serialize_example,
    write_records,
)

VARIABLE_SPECS = {
    "tags": ArraySpec((None,), "int64"),
    "padded": ArraySpec((3,), varlen_default_value=-1.0),
    "force": ArraySpec((), is_optional=True),
    "path": ArraySpec((2,), is_sequence=True),
    "word": ArraySpec((), "string"),
}
VARIABLE_ROWS = [
    {"tags": [1, 2], "padded": [0.5], "force": 3, "path": [[1, 2]], "word": 'a "é"\n'},
    {"tags": [], "padded": [], "force": None, "path": [[1, 2], [3, 4]], "word": {"b64": "/w=="}},
    {"tags": [7, 8], "padded": [-1], "force": 0, "path": [[5, 6]], "word": ""},
]


@pytest.fixture
def variable_records_path():
    """Records that a job has converted from `VARIABLE_ROWS`."""
    map_rows(
        create_identity_model(VARIABLE_SPECS),
        write_file("in.jsonl", VARIABLE_ROWS),
        "rows.tfrecord",
    )
    return "rows.tfrecord"


def test_record_job_skips_bad_records():
    records = [
        serialize_example(id=index, x=[float(index), 0.0, 1.0], at=0.1) for index in range(7)
    ]
    records[1] = serialize_example(id=1, at=0.1, x=[1.0])
    records[2] = b"\xffno example"
    records[3] = serialize_example(x=[1.0, 2.0, 3.0], at=0.1)
    path = Path(write_records("in.tfrecord", records))
    path.write_bytes(path.read_bytes().replace(records[4], records[4][::-1])[:-3])
    rows, errors = run_model(create_sum_model(), path, passthrough=["id", "time=at"])
    assert rows == [{"id": 0, "time": 0.1, "y": 1}, {"id": 5, "time": 0.1, "y": 6}]
    causes = {1: "1 float value", 2: "neither", 3: "no feature 'id'", 4: "corrupt", 6: "truncated"}
    assert errors.keys() == causes.keys()
    assert all(cause in errors[index] for index, cause in causes.items()), errors


def test_variable_length_values_round_trip_through_json():
    path = write_file("in.jsonl", VARIABLE_ROWS)
    assert run_model(create_identity_model(VARIABLE_SPECS), path) == (VARIABLE_ROWS, {})


def test_variable_length_values_round_trip_through_records(variable_records_path):
    model = create_identity_model(VARIABLE_SPECS)
    assert run_model(model, variable_records_path) == (VARIABLE_ROWS, {})


def test_output_records_are_readable_in_training(variable_records_path):
    specs = {key: ExtendedTensorSpec.from_array_spec(spec) for key, spec in VARIABLE_SPECS.items()}
    batch = read_features(DefaultRecordInputGenerator(variable_records_path), specs)
    assert batch["padded"].tolist() == [[0.5, -1, -1], [-1, -1, -1], [-1, -1, -1]]
    assert batch["path_length"].tolist() == [1, 2, 1]
    assert batch["force_present"].tolist() == [True, False, True]


def test_variable_length_and_absent_steps_round_trip():
    model = create_identity_model(
        {
            "s": ArraySpec((None,), "int64", is_sequence=True),
            "o": ArraySpec((), "int64", is_sequence=True, is_optional=True),
        }
    )
    sequences = [{"s": [[1], [2, 3]], "o": [[], [4]]}, {"s": [[5, 6, 7]], "o": [[8]]}]
    path = write_records("in", map(serialize_example, sequences))
    map_rows(model, path, "copy.tfrecord")
    expected = [{"s": [[1], [2, 3]], "o": [None, 4]}, {"s": [[5, 6, 7]], "o": [8]}]
    assert run_model(model, path) == run_model(model, "copy.tfrecord") == (expected, {})


def test_output_records_are_lossless_standard_examples():
    def compute_outputs(batch):
        x = batch["x"]
        return {"f": x, "b": x[:, 0] > 0, "d": np.full(len(x), 0.1)}

    path = write_file("in.jsonl", [{"x": [1, 2, 3], "t": 1700000000.125}])
    map_rows(create_numpy_model(compute_outputs), path, "out.tfrecord", passthrough=["t"])
    (record,) = tf.data.TFRecordDataset("out.tfrecord").as_numpy_iterator()
    expected = serialize_example(
        t=b"1700000000.125", f=[1.0, 2.0, 3.0], b=1, d=np.float64(0.1).tobytes()
    )
    assert tf.train.SequenceExample.FromString(record) == tf.train.SequenceExample.FromString(
        expected
    )


def test_non_finite_record_is_bad_row():
    records = [serialize_example(x=[1.0, value, 3.0]) for value in (2.0, float("nan"), 4.0)]
    model = create_numpy_model(lambda batch: {"y": batch["x"].argmax(1)})
    rows, errors = run_model(model, write_records("in.tfrecord", records))
    assert rows == [{"y": 2}, {"y": 1}]
    assert errors == {1: "The feature 'x': expected finite numbers, found nan"}


def test_misspelled_variable_length_feature_is_rejected():
    path = write_records("in", [serialize_example(tag=[1])])
    with pytest.raises(T2RError, match="Did you mean 'tag'"):
        run_model(create_identity_model({"tags": ArraySpec((None,), "int64")}), path)


def test_corrupt_image_is_bad_row():
    pixels = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    png = buffer.getvalue()
    path = write_records("in", [serialize_example(image=image) for image in (png, png[:40], png)])
    specs = {"image": ExtendedTensorSpec((2, 2, 3), tf.uint8, data_format="png")}
    model = create_preprocessor_factory(lambda: create_noop_preprocessor(specs))
    rows, errors = run_model(model, path)
    assert rows == [{"image": pixels.tolist()}] * 2
    assert list(errors) == [1]
    assert "The image is corrupt" in errors[1]
