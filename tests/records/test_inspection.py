import numpy as np
import pytest
import tensorflow as tf

from t2r.data import DefaultRecordInputGenerator, RecordWriter
from t2r.records.inspection import inspect_records
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.testing import assert_specs_equal
from tests.fixtures.models import create_noop_preprocessor, serialize_example, write_records
from tests.fixtures.shared_data import SHARED, needs_shared


def count_parsed_records(path, specs):
    generator = DefaultRecordInputGenerator(path, 256)
    dataset = generator.create_dataset(create_noop_preprocessor(specs), "eval")
    return sum(len(next(iter(features.values()))) for features, _ in dataset)


def create_record(index):
    return serialize_example(
        {"touch": [[1, 2]] * (index + 1)},
        joints=[float(index), -1.0],
        force=[0.5] if index == 3 else [],
        ids=list(range(index + 1)),
        depth=tf.io.encode_png(np.full((2, 3, 1), index, np.uint16)).numpy(),
        text="öffne\n".encode(),
        tensor=tf.io.serialize_tensor(np.zeros((index, 2))).numpy(),
        blob=bytes([index, 0, 0]),
    )


@pytest.fixture(scope="module")
def records_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("records") / "data"
    return write_records(path, map(create_record, range(4)), "ZLIB")


@pytest.fixture(scope="module")
def inspection(records_path):
    return inspect_records(records_path)


def test_spec_is_inferred_for_each_kind_of_feature(inspection):
    expected = {
        "touch": Spec([2], tf.int64, is_sequence=True),
        "joints": Spec([2]),
        "force": Spec([1], is_optional=True),
        "ids": Spec([None], tf.int64),
        "depth": Spec([2, 3, 1], tf.uint16, data_format="png"),
        "text": Spec([], tf.string),
        "tensor": Spec([None, 2], tf.float64, data_format="tensor"),
        "blob": Spec([3], tf.uint8, data_format="raw"),
    }
    assert_specs_equal(inspection.specs, expected)


def test_inferred_specs_parse_every_record(inspection, records_path):
    assert count_parsed_records(records_path, inspection.specs) == 4


def test_report_contains_record_count_and_compression(inspection):
    report = inspection.to_json()
    assert (report["records"], report["compression"]) == (4, ["ZLIB"])


def test_report_contains_feature_statistics(inspection):
    features = inspection.to_json()["features"]
    assert (features["force"]["missing"], features["joints"]["range"]) == (0.75, [-1, 3])
    assert features["touch"]["steps"] == features["ids"]["values"] == [1, 4]


def test_max_records_limits_the_inspection(records_path):
    assert inspect_records(records_path, max_records=2).record_count == 2


def test_feature_with_two_types_has_no_spec(tmp_path):
    records = [serialize_example(a=1, b=1.0), serialize_example(a=0.5, b=1.0)]
    inspection = inspect_records(write_records(tmp_path / "data", records))
    assert inspection.to_json()["features"]["a"]["type"] == "int64 or float"
    assert list(inspection.specs) == ["b"]


def test_range_excludes_non_finite_values(tmp_path):
    path = write_records(tmp_path / "data", [serialize_example(b=1.0), serialize_example(b=np.inf)])
    summary = inspect_records(path).to_json()["features"]["b"]
    assert (summary["not_finite"], summary["range"]) == (1, [1, 1])


def test_stored_specs_override_inferred_specs(tmp_path):
    with RecordWriter(tmp_path / "data", {"m": Spec([2, 2], tf.int8, "matrix")}) as writer:
        writer.write({"m": [[1, 2], [3, 4]]})
    assert_specs_equal(inspect_records(tmp_path / "data").specs, {"matrix": Spec([2, 2], tf.int8)})


@needs_shared
@pytest.mark.parametrize(
    ("pattern", "record_count"),
    [
        ("pose", 100),
        ("tfx/mnist.tfrecord", 1000),
        ("tfx/penguin/*", 334),
        ("tfx/sequence/*", 15_000),
        ("d4rl_kitchen/*", 755),
        ("rlds_bridge/bridge_dataset/1.0.0", 50),
    ],
)
def test_inferred_specs_parse_real_datasets(pattern, record_count):
    path = f"{SHARED}/data/{pattern}"
    inspection = inspect_records(path)
    assert inspection.specs.keys() == inspection.features.keys()
    assert inspection.record_count == count_parsed_records(path, inspection.specs) == record_count
