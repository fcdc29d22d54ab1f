from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from t2r.checking import check_config
from t2r.data import AbstractInputGenerator, Batches, DefaultRecordInputGenerator
from tests.fixtures.models import LinearModel, create_linear_data, serialize_example, write_records

RECORD_COUNT = 3000


def create_record_generator(path, invalid_indices, **options):
    """The records at `invalid_indices` have two values in x instead of three."""
    records = [
        serialize_example(x=[1.0] * (2 if index in invalid_indices else 3), y=1.0)
        for index in range(RECORD_COUNT)
    ]
    return DefaultRecordInputGenerator(write_records(path, records), **options)


@pytest.fixture(scope="module")
def record_report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("records")
    eval_generators = {
        "lab": create_record_generator(directory / "b", {2999}),
        "field": create_record_generator(directory / "c", {7}, max_bad_records=1),
    }
    generator = create_record_generator(directory / "a", {5, 2500})
    return check_config(LinearModel(), generator, eval_generators)


def test_check_config_reports_invalid_records_above_limit(record_report):
    locations = [Path(problem.split(": ")[0]).name for problem in record_report.problems]
    assert locations == ["a, record 5", "a, record 2500", "b, record 2999"]


def test_check_config_counts_records_of_each_dataset(record_report):
    assert record_report.data == {
        "train": {"records": RECORD_COUNT, "bad": 2},
        "lab": {"records": RECORD_COUNT, "bad": 1},
        "field": {"records": RECORD_COUNT, "bad": 1},
    }


class CustomInputGenerator(AbstractInputGenerator):
    """Implements only the abstract method. One of its 64 examples has a NaN."""

    def _create_batches(self, request):
        x, y = create_linear_data(64)
        x[40, 1] = np.nan
        dataset = tf.data.Dataset.from_tensor_slices(({"x": x}, {"y": y}))
        return Batches(dataset.batch(request.batch_size))


def test_check_config_validates_data_of_custom_generator():
    report = check_config(LinearModel(), CustomInputGenerator(16))
    assert report.data == {"train": {"records": 64, "bad": 1}}
    (problem,) = report.problems
    assert "features/x" in problem
