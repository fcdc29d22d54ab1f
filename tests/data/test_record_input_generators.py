import pickle

import numpy as np
import pytest
import tensorflow as tf

from t2r import ModeKeys, T2RError
from t2r.data import DefaultRecordInputGenerator, WeightedRecordInputGenerator
from t2r.io.file_patterns import find_files
from t2r.preprocessors import NoOpPreprocessor
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.models import (
    create_noop_preprocessor,
    read_features,
    serialize_example,
    write_records,
)

TRAIN = ModeKeys.TRAIN
SPECS = {"id": Spec([], tf.int64)}
PAIRED_SPECS = {key: Spec([], tf.int64, "id", dataset_key=key) for key in ("left", "right")}
STREAMED = {"memory_budget_bytes": 0, "shuffle_buffer_bytes": 1000}
SHARD_NAMES = [f"data-{index:05d}-of-00003" for index in range(3)]


def write_ids(path, ids, compression=None):
    return write_records(path, [serialize_example(id=value) for value in ids], compression)


def read_ids(generator, *arguments, **options):
    return read_features(generator, SPECS, *arguments, **options).id.tolist()


@pytest.fixture(scope="module", params=[{}, STREAMED], ids=["in_memory", "streamed"])
def options(request):
    return request.param


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """The IDs 0 to 59 in three files of different compressions, and two sidecar files."""
    directory = tmp_path_factory.mktemp("records")
    for index, compression in enumerate([None, "GZIP", "ZLIB"]):
        write_ids(directory / SHARD_NAMES[index], range(20 * index, 20 * index + 20), compression)
    (directory / f"{SHARD_NAMES[0]}.spec").write_text("no records")
    (directory / "LICENSE").write_text("no records")
    return directory


@pytest.fixture(scope="module")
def generator(directory, options):
    return DefaultRecordInputGenerator(directory, 8, **options)


@pytest.fixture(scope="module")
def training_ids(generator):
    """The first 20 training batches."""
    return np.reshape(read_ids(generator, TRAIN, 20), (20, 8))


@pytest.fixture(scope="module")
def mixture(tmp_path_factory, options):
    directory = tmp_path_factory.mktemp("mixture")
    paths = [write_ids(directory / "a", range(5)), write_ids(directory / "b", range(100, 200))]
    return WeightedRecordInputGenerator(",".join(paths), 20, [3, 1], **options)


@pytest.fixture(scope="module")
def mixture_ids(mixture):
    return np.reshape(read_ids(mixture, TRAIN, 30), (30, 20))


@pytest.fixture
def paired_generator(tmp_path, options):
    """Pairs each ID in 'left' with its negative in 'right'."""
    for index in range(3):
        ids = range(10 * index, 10 * index + 10)
        write_ids(tmp_path / f"left{index}", ids)
        write_ids(tmp_path / f"right{index}", [-value for value in ids], "GZIP")
    patterns = {key: f"{tmp_path}/{key}?" for key in PAIRED_SPECS}
    return DefaultRecordInputGenerator(patterns, 6, **options)


def test_file_pattern_forms_are_equivalent(directory):
    paths = [str(directory / name) for name in SHARD_NAMES]
    patterns = [f"{directory}{suffix}" for suffix in ("/", "/*", "/data@3")]
    for pattern in (directory, *patterns, paths, ", ".join(paths)):
        assert find_files(pattern) == paths


def test_unmatched_file_pattern_gets_suggestion(directory):
    with pytest.raises(T2RError, match="'.*/dtaa-00001-of-00003'.*Did you mean"):
        find_files(f"{directory}/data-00000-of-00003,{directory}/dtaa-00001-of-00003")


def test_shard_pattern_reports_missing_shard(tmp_path):
    for name in SHARD_NAMES[::2]:
        write_ids(tmp_path / name, [0])
    with pytest.raises(T2RError, match="2 of its 3 shards: .*data-00001-of-00003' is missing"):
        find_files(f"{tmp_path}/data@3")


def test_evaluation_reads_each_record_once(generator):
    assert read_ids(generator) == list(range(60))


def test_training_reshuffles_each_epoch(training_ids):
    first_epoch, second_epoch = training_ids.ravel()[:120].reshape(2, 60).tolist()
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(60))
    assert first_epoch not in (second_epoch, list(range(60)))


def test_training_order_depends_only_on_seed(generator, training_ids):
    expected = training_ids.ravel().tolist()
    assert read_ids(generator, TRAIN, 20) == expected
    assert read_ids(generator, TRAIN, 20, seed=1) != expected


def test_start_step_continues_training_order(generator, training_ids):
    assert read_ids(generator, TRAIN, 3, start_step=17) == training_ids[17:].ravel().tolist()


def test_shard_slices_training_batches(generator, training_ids, options):
    host_count = 4 if options else 2  # Streamed data is sliced only if hosts outnumber its files.
    expected = np.split(training_ids, host_count, axis=1)[1].ravel().tolist()
    assert read_ids(generator, TRAIN, 20, shard=(1, host_count)) == expected


def test_stack_preserves_training_order(generator, training_ids):
    assert read_ids(generator, TRAIN, 2, start_step=1, stack=3) == training_ids[1:7].tolist()


def test_training_batch_may_span_several_epochs(tmp_path, options):
    generator = DefaultRecordInputGenerator(write_ids(tmp_path / "data", [1, 2]), 6, **options)
    assert sorted(read_ids(generator, TRAIN, 1)) == [1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize(("budget", "expected"), [(800, range(100)), (799, range(100, 200))])
def test_data_is_cached_only_within_memory_budget(tmp_path, budget, expected):
    path = write_ids(tmp_path / "data", range(100), "GZIP")
    generator = DefaultRecordInputGenerator(path, 100, memory_budget_bytes=budget)
    dataset = generator.create_dataset(create_noop_preprocessor(SPECS), ModeKeys.EVAL)
    write_ids(path, range(100, 200), "GZIP")
    assert next(iter(dataset))[0].id.numpy().tolist() == list(expected)


def test_augmentation_is_not_cached(tmp_path, options):
    class RandomizeId(NoOpPreprocessor):
        def _preprocess_fn(self, features, labels, mode):
            ids = tf.random.stateless_uniform([1], self.next_seed(), 0, 10**9, tf.int64)
            return {"id": ids}, labels

    generator = DefaultRecordInputGenerator(write_ids(tmp_path / "data", [0]), 1, **options)
    dataset = generator.create_dataset(RandomizeId(lambda _: SPECS), TRAIN).take(10)
    assert len({int(features.id[0]) for features, _ in dataset}) == 10


def test_eval_fraction_splits_records_disjointly(directory, options):
    generator = DefaultRecordInputGenerator(directory, 10, eval_fraction=0.3, **options)
    evaluation_ids = set(read_ids(generator))
    assert set(read_ids(generator, TRAIN, 12)) == set(range(60)) - evaluation_ids
    assert 10 <= len(evaluation_ids) <= 26


def test_partitions_read_consecutive_files(directory):
    generator = DefaultRecordInputGenerator(directory, 60)
    preprocessor = create_noop_preprocessor(SPECS)
    partitions = generator.list_partitions(preprocessor, min_bytes=1, min_steps=1)
    assert len(partitions) == 3
    restricted_generator = generator.restrict_to_partition(
        pickle.loads(pickle.dumps(partitions[1]))
    )
    [(features, _)] = restricted_generator.read_one_pass(preprocessor, TRAIN)
    assert features.id.numpy().tolist() == list(range(20, 40))


def test_max_bad_records_disables_partitions(directory):
    generator = DefaultRecordInputGenerator(directory, max_bad_records=1)
    assert not generator.list_partitions(create_noop_preprocessor(SPECS), 1, 1)


def test_mixture_keeps_proportions_in_each_batch(mixture_ids):
    assert np.abs((mixture_ids < 100).sum(1) - 15).max() <= 2


def test_mixture_resumes_exactly(mixture, mixture_ids):
    assert read_ids(mixture, TRAIN, 5, start_step=25) == mixture_ids[25:].ravel().tolist()


def test_mixture_evaluation_reads_each_record_once(mixture):
    assert read_ids(mixture) == [*range(5), *range(100, 200)]


def test_mixture_requires_one_weight_per_dataset():
    with pytest.raises(T2RError, match="weights must be 2 positive numbers"):
        WeightedRecordInputGenerator(["a", "b"], weights=[1])


def test_paired_datasets_stay_aligned_when_shuffled(paired_generator):
    features = read_features(paired_generator, PAIRED_SPECS, TRAIN, 10)
    assert features.left.tolist() == (-features.right).tolist() != sorted(features.left)


def test_paired_datasets_require_equal_record_counts(tmp_path, paired_generator):
    write_ids(tmp_path / "right1", range(9))
    with pytest.raises(T2RError, match="right1, record 9: the record is missing, but .*left1"):
        read_features(paired_generator, PAIRED_SPECS, TRAIN, 10)
