import io
import json
import os
import uuid
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from t2r import T2RError
from t2r.data import DefaultRecordInputGenerator, RecordWriter, read_specs
from t2r.io import filesystem
from t2r.records.inspection import inspect_records
from t2r.records.writer import list_splits
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.testing import assert_specs_equal
from tests.fixtures.models import read_features

ID_SPECS = {"id": Spec([], tf.int64)}
MIXED_SPECS = {
    "arm/q": Spec([2], name="joints"),
    "image": Spec([16, 16, 3], tf.uint8, data_format="jpeg"),
    "tokens": Spec([3], tf.int32, varlen_default_value=-1),
    "text": Spec([], tf.string),
}
IMAGE = np.full((16, 16, 3), [200, 100, 50], np.uint8)


def write_ids(directory, record_count=200, get_group=lambda _: None, **options):
    with RecordWriter(directory, ID_SPECS, **options) as writer:
        for index in range(record_count):
            writer.write({"id": index}, get_group(index))


def write_grouped_ids(directory, seed):
    write_ids(
        directory, 200, lambda index: index // 5, validation_fraction=0.25, seed=seed, num_shards=3
    )


def read_ids(pattern):
    return sorted(read_features(DefaultRecordInputGenerator(pattern), ID_SPECS).id.tolist())


@pytest.fixture(scope="module")
def mixed_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mixed")
    with RecordWriter(directory, MIXED_SPECS, compression="GZIP") as writer:
        writer.write({"arm": {"q": [1, 2.5]}, "image": IMAGE, "tokens": [7], "text": "größer"})
    return directory


@pytest.fixture(scope="module")
def split_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("split")
    write_grouped_ids(directory, seed=0)
    return directory


@pytest.fixture(scope="module")
def split_ids(split_dataset):
    return read_ids(f"{split_dataset}/train/data@3"), read_ids(split_dataset / "validation")


@pytest.fixture
def memory_directory():
    directory = f"memory://{uuid.uuid4().hex}"
    yield directory
    filesystem.remove_path(directory)


def test_writer_output_is_readable_by_tensorflow(mixed_dataset):
    path = f"{mixed_dataset}/train/data-00000-of-00001.tfrecord.gz"
    [record] = tf.data.TFRecordDataset(path, "GZIP")
    features = tf.io.parse_single_example(
        record,
        {
            "joints": tf.io.FixedLenFeature([2], tf.float32),
            "tokens": tf.io.FixedLenFeature([3], tf.int64),
            "image": tf.io.FixedLenFeature([], tf.string),
            "text": tf.io.FixedLenFeature([], tf.string),
        },
    )
    assert features["joints"].numpy().tolist() == [1, 2.5]
    assert features["tokens"].numpy().tolist() == [7, -1, -1]
    assert features["text"].numpy().decode() == "größer"
    np.testing.assert_allclose(Image.open(io.BytesIO(features["image"].numpy())), IMAGE, atol=2)


def test_read_specs_returns_writer_specs(mixed_dataset):
    assert_specs_equal(read_specs(mixed_dataset), MIXED_SPECS)


def test_writer_stores_unpadded_length(mixed_dataset):
    features = read_features(DefaultRecordInputGenerator(mixed_dataset), MIXED_SPECS)
    assert features.tokens_length == [1]


def test_writer_holds_out_validation_fraction(split_ids):
    training_ids, validation_ids = split_ids
    assert sorted(training_ids + validation_ids) == list(range(200))
    assert 25 <= len(validation_ids) <= 75


def test_writer_keeps_group_in_one_split(split_ids):
    training_groups, validation_groups = ({index // 5 for index in ids} for ids in split_ids)
    assert training_groups.isdisjoint(validation_groups)


@pytest.mark.parametrize(("seed", "is_same_split"), [(0, True), (1, False)])
def test_writer_split_depends_only_on_seed(tmp_path, split_ids, seed, is_same_split):
    write_grouped_ids(tmp_path, seed)
    assert (read_ids(tmp_path / "validation") == split_ids[1]) == is_same_split


def test_generator_rejects_directory_with_two_splits(split_dataset):
    with pytest.raises(T2RError, match="train.*validation"):
        read_ids(split_dataset)


def test_writer_rejects_existing_dataset(tmp_path):
    write_ids(tmp_path / "dataset", 3)
    with pytest.raises(T2RError, match="exists already"):
        write_ids(tmp_path / "dataset", 5)
    assert read_ids(tmp_path / "dataset") == [0, 1, 2]


def test_writer_keeps_records_in_temporary_directory_after_exception(tmp_path):
    with pytest.raises(ZeroDivisionError) as error:
        write_ids(tmp_path / "dataset", get_group=lambda index: 1 // (3 - index))
    [temporary_directory] = tmp_path.iterdir()
    assert temporary_directory.name != "dataset"
    assert str(temporary_directory) in error.value.__notes__[0]
    assert read_ids(temporary_directory) == [0, 1, 2]


def test_writer_remains_usable_after_invalid_example(tmp_path):
    specs = ID_SPECS | {"row": Spec([2], varlen_default_value=0)}
    with RecordWriter(tmp_path / "dataset", specs) as writer:
        with pytest.raises(T2RError, match="Example 0 does not match"):
            writer.write({"id": 2, "row": [1, 2, 3]})
        writer.write({"id": 1, "row": []})
    assert read_ids(tmp_path / "dataset") == [1]


def test_writer_syncs_every_file_to_disk(tmp_path):
    with mock.patch.object(os, "fsync", wraps=os.fsync) as fsync:
        write_ids(tmp_path / "dataset", 4, num_shards=2)
    assert fsync.call_count >= 3  # Two shards and specs.json.


@pytest.mark.parametrize("compression", [None, "GZIP"])
def test_records_round_trip_on_memory_file_system(memory_directory, compression):
    directory = f"{memory_directory}/dataset"
    write_ids(directory, 5, num_shards=2, compression=compression)
    assert filesystem.list_directory(memory_directory) == ["dataset"]
    assert read_ids(f"{directory}/train/*") == list(range(5))
    assert_specs_equal(inspect_records(directory).specs, ID_SPECS)


def test_portable_dataset_rejects_memory_file_system(memory_directory):
    write_ids(f"{memory_directory}/dataset", 5)
    generator = DefaultRecordInputGenerator(f"{memory_directory}/dataset")
    with pytest.raises(T2RError, match="tf.data service cannot read memory://"):
        read_features(generator, ID_SPECS, "train", 1, portable=True)


def write_splits(directory, splits):
    with RecordWriter(directory, ID_SPECS) as writer:
        for split in splits:
            writer.write_record(b"", split)


def test_any_split_name_stays_inside_the_directory(tmp_path):
    names = ["val", "..", "../outside", "/root", "a\\b", "specs.json", "_x", "*", "%2A", "größe"]
    write_splits(tmp_path / "data", names)
    splits = list_splits(tmp_path / "data")
    assert list(splits) == names
    assert splits["val"].directory == str(tmp_path / "data/val")
    actual_directories = {str(file.parent) for file in tmp_path.glob("data/*/*.tfrecord")}
    assert actual_directories == {split.directory for split in splits.values()}
    assert (len(actual_directories), os.listdir(tmp_path)) == (len(names), ["data"])


def test_stored_split_name_cannot_leave_the_directory(tmp_path):
    write_splits(tmp_path / "data", ["train"])
    path = tmp_path / "data/specs.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"records": {"..": 1, "": 1}}))
    assert list(list_splits(tmp_path / "data")) == ["train"]


@pytest.mark.parametrize(
    ("names", "message"), [([""], "1 to 255"), (["x" * 256], "1 to 255"), ("aA", "letter case")]
)
def test_split_name_without_a_valid_directory_is_rejected(tmp_path, names, message):
    with pytest.raises(T2RError, match=message):
        write_splits(tmp_path / "data", names)


def test_missing_shard_stops_the_input_generator(tmp_path):
    write_ids(tmp_path / "data", num_shards=4)
    (tmp_path / "data/train/data-00003-of-00004.tfrecord").unlink()
    with pytest.raises(T2RError, match="data-00003-of-00004.tfrecord' is missing: found 3 of 4"):
        read_features(DefaultRecordInputGenerator(tmp_path / "data"), ID_SPECS)
