"""Tests that a row's result does not depend on the other rows of its batch."""

import numpy as np
import pytest
import tensorflow as tf

from t2r.schema.spec import ArraySpec
from tests.batch.fakes import create_numpy_model, run_model, write_file
from tests.fixtures.models import serialize_example, write_records


def test_model_failure_affects_only_its_row():
    look_up_values = tf.function(lambda indices: tf.gather([10, 20], indices))
    model = create_numpy_model(
        lambda batch: {"y": look_up_values(batch["i"]).numpy()}, {"i": ArraySpec((), "int32")}
    )
    rows, errors = run_model(model, write_file("in.csv", "i\n1\n0\n9\n1.0\n1.5\n3000000000\n"))
    assert rows == [{"y": 20}, {"y": 10}, {"y": 20}]
    assert "the model failed" in errors[4]
    assert "9 is not in [0, 2)" in errors[4]
    assert "not an integer" in errors[6]
    assert "outside the range of int32" in errors[7]


@pytest.mark.parametrize("path", ["in.jsonl", "in.tfrecord"])
def test_rows_of_different_lengths_are_not_padded(path):
    vectors = [[2.0], [1.0, 2.0, 6.0], [4.0]]
    write_file("in.jsonl", [{"v": vector} for vector in vectors])
    write_records("in.tfrecord", [serialize_example(v=vector) for vector in vectors])
    model = create_numpy_model(
        lambda batch: {"mean": batch["v"].mean(1)}, {"v": ArraySpec((None,))}
    )
    assert run_model(model, path) == ([{"mean": 2}, {"mean": 3}, {"mean": 4}], {})


def test_non_finite_output_is_bad_row():
    model = create_numpy_model(
        lambda batch: {"y": np.float32([np.nan, -np.inf, 2])[batch["x"][:, 0].astype(int)]}
    )
    path = write_file("in.jsonl", [{"x": [index, 0, 0]} for index in (2, 0, 1, 2)])
    rows, errors = run_model(model, path)
    assert rows == [{"y": 2}, {"y": 2}]
    assert errors == {
        2: "The output 'y': expected finite numbers, found nan",
        3: "The output 'y': expected finite numbers, found -inf",
    }
