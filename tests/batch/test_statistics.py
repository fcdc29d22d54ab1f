"""Tests that merged statistics of partitions equal those of one pass over all data."""

import numpy as np
import pytest
import tensorflow as tf

from t2r.batch import statistics
from t2r.batch.conversion import convert_dataset
from t2r.batch.statistics import compute_data_statistics, compute_training_statistics
from t2r.data import DefaultRecordInputGenerator, EpisodeInputGenerator
from t2r.preprocessors import ChainedPreprocessor, Discretize, Normalize
from t2r.specs import ExtendedTensorSpec
from tests.fixtures.models import create_noop_preprocessor, serialize_example, write_records

pytestmark = pytest.mark.usefixtures("small_partitions")

# The mean drifts, so that the partitions have different statistics.
VALUES = np.float32(np.random.default_rng(0).normal(size=(600, 2)) + np.arange(600)[:, None] / 99)


@pytest.fixture
def shard_paths():
    records = [serialize_example(x=x) for x in VALUES.tolist()]
    return [
        write_records(f"{start}.tfrecord", records[start : start + 200]) for start in (0, 200, 400)
    ]


@pytest.fixture
def episodes_path():
    np.savez("log.npz", x=VALUES, episode_ends=np.arange(100, 601, 100))
    return "log.npz"


def assert_statistics_match(entry, values):
    assert entry["count"] == len(values)
    for name in ("mean", "std", "min", "max"):
        expected = getattr(values.astype(float), name)(0)
        np.testing.assert_allclose(entry[name], expected, 1e-6, 1e-6)
    np.testing.assert_allclose(entry["quantiles"]["0.5"], np.median(values, 0), atol=0.1)


def test_data_statistics_merge_record_files(shard_paths, counting_runner):
    assert_statistics_match(compute_data_statistics(shard_paths, counting_runner)["x"], VALUES)
    assert counting_runner.source_counts == [3]


def test_data_statistics_merge_episodes(episodes_path, counting_runner):
    assert_statistics_match(compute_data_statistics([episodes_path], counting_runner)["x"], VALUES)
    assert counting_runner.source_counts == [3]


def test_data_statistics_use_one_pass_if_feature_sizes_differ(counting_runner):
    vectors = [[1.0, 2.0], [3.0, 4.0, 5.0]]
    paths = [write_records(str(x), [serialize_example(x=x)]) for x in vectors]
    result = compute_data_statistics(paths, counting_runner)
    assert_statistics_match(result["x"], np.arange(1, 6)[:, None])
    assert counting_runner.source_counts == [2, 1]


def test_data_statistics_accept_file_without_numbers():
    records = [serialize_example(x=[1.0], note=[b"a"]), serialize_example(note=[b"b"])]
    paths = [write_records(str(index), [record]) for index, record in enumerate(records)]
    assert compute_data_statistics(paths)["x"]["mean"] == [1]


def test_later_step_uses_merged_statistics_of_earlier_step(shard_paths, counting_runner):
    def create_inputs():
        bin_specs = {"x": ExtendedTensorSpec((2,), tf.int32)}
        discretize = Discretize(lambda _: bin_specs, keys=["x"])
        normalize = Normalize(discretize.get_in_feature_specification)
        generator = DefaultRecordInputGenerator(shard_paths, 64)
        return ChainedPreprocessor([normalize, discretize]), generator

    result = compute_training_statistics(create_inputs, counting_runner)
    assert_statistics_match(result["Normalize/features/x"], VALUES)
    values = VALUES.astype(float)
    assert_statistics_match(
        result["Discretize/features/x"], (values - values.mean(0)) / values.std(0)
    )
    assert counting_runner.source_counts == [3, 3]


@pytest.mark.parametrize(("path", "partition_count"), [("log.npz", 3), ("records", 2)])
def test_training_statistics_exclude_held_out_episodes(
    episodes_path, counting_runner, monkeypatch, path, partition_count
):
    monkeypatch.setattr(statistics, "_MIN_PARTITION_STEPS", 100)
    convert_dataset(episodes_path, "records", num_shards=2)
    preprocessor = create_noop_preprocessor({"x": ExtendedTensorSpec((2,))})
    generator = EpisodeInputGenerator(path, eval_fraction=0.3)
    batches = [features["x"] for features, _ in generator.read_one_pass(preprocessor, "train")]
    result = compute_training_statistics(lambda: (preprocessor, generator), counting_runner)
    assert result["features/x"]["count"] < len(VALUES)
    assert_statistics_match(result["features/x"], np.concatenate(batches))
    assert counting_runner.source_counts == [partition_count]


def test_training_statistics_accept_file_without_optional_feature(shard_paths):
    paths = [*shard_paths, write_records("other", [serialize_example(q=1.0)])]
    preprocessor = create_noop_preprocessor({"x": ExtendedTensorSpec((2,), is_optional=True)})
    result = compute_training_statistics(lambda: (preprocessor, DefaultRecordInputGenerator(paths)))
    assert_statistics_match(result["features/x"], VALUES)
