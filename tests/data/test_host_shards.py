"""Tests what each of several hosts reads and receives from the record generators."""

import collections
import itertools
import zlib
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from t2r import ModeKeys, T2RError
from t2r.data import (
    Batches,
    DefaultRecordInputGenerator,
    TaskRecordInputGenerator,
    WeightedRecordInputGenerator,
    record_set,
)
from t2r.graphs.callbacks import create_python_dataset
from t2r.preprocessors.meta_preprocessor import MetaPreprocessor
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.models import (
    create_noop_preprocessor,
    read_features,
    serialize_example,
    write_records,
)

TRAIN = ModeKeys.TRAIN
ID_SPECS = {"id": Spec([], tf.int64)}
STREAMED = {"memory_budget_bytes": 0, "shuffle_buffer_bytes": 400}
TASK_PREPROCESSOR = MetaPreprocessor(
    create_noop_preprocessor(ID_SPECS, {"y": Spec([], tf.int64, name="id")}), 2, 1
)


@pytest.fixture(scope="module", autouse=True)
def _single_batch_chunks():
    """The default chunk size would read hundreds of epochs of these small datasets."""
    with mock.patch("t2r.records.iteration._CHUNK_ROW_COUNT", 1):
        yield


def create_single_element_dataset(create_elements, signature):
    """Disables all prefetching, so that a spy records only the reads for the first batch."""
    return create_python_dataset(lambda: itertools.islice(create_elements(), 1), signature)


def write_id_files(directory, sizes, first_id=0):
    """Writes files and returns their IDs. Record i of file f has the ID first_id + 100 f + i."""
    directory.mkdir(exist_ok=True)
    all_ids = []
    for index, size in enumerate(sizes):
        ids = range(first_id + 100 * index, first_id + 100 * index + size)
        records = [serialize_example(id=value) for value in ids]
        write_records(directory / f"file{index}", records, "GZIP" if index % 2 else None)
        all_ids += ids
    return all_ids


def read_ids(generator, batch_count, shard, **options):
    return read_features(
        generator, ID_SPECS, TRAIN, batch_count, shard=shard, **options
    ).id.tolist()


def read_task_ids(generator, batch_count, **options):
    dataset = generator.create_dataset(TASK_PREPROCESSOR, TRAIN, **options).take(batch_count)
    return np.array([features.condition.features.id for features, _ in dataset])


def patch_read_records():
    return mock.patch.object(record_set, "read_records", wraps=record_set.read_records)


def get_opened_file_indices(spy):
    return [int(call.args[0][-1]) for call in spy.call_args_list]


@pytest.fixture(scope="module")
def uneven_run(tmp_path_factory):
    """A generator with a holdout and a bad record, its training IDs, and three hosts' IDs."""
    directory = tmp_path_factory.mktemp("uneven")

    def is_held_out(value):
        return zlib.crc32(serialize_example(id=value)) / 2**32 < 0.3

    training_ids = list(itertools.filterfalse(is_held_out, write_id_files(directory, [40, 3])))
    held_out_records = [
        serialize_example(id=value) for value in filter(is_held_out, range(200, 220))
    ]
    # This file has no training record, so it forms an empty partition.
    write_records(directory / "file2", [*held_out_records, serialize_example(other=1)])
    generator = DefaultRecordInputGenerator(
        directory, 6, eval_fraction=0.3, max_bad_records=1, **STREAMED
    )
    host_ids = [read_ids(generator, len(training_ids), (index, 3)) for index in range(3)]
    return generator, training_ids, host_ids


@pytest.fixture(scope="module")
def mixture_run(tmp_path_factory):
    """A mixture of four files and of a single file, all its IDs, and two hosts' IDs."""
    directory = tmp_path_factory.mktemp("mixture")
    all_ids = write_id_files(directory / "sharded", [15] * 4)
    all_ids += write_id_files(directory / "single", [20], first_id=1000)
    patterns = [directory / "sharded", directory / "single"]
    generator = WeightedRecordInputGenerator(patterns, 8, [3, 1], **STREAMED)
    return generator, all_ids, np.array([read_ids(generator, 30, (index, 2)) for index in range(2)])


@pytest.fixture(scope="module")
def task_run(tmp_path_factory):
    """A generator of streamed tasks, and its IDs by (host, step, row, example)."""
    directory = tmp_path_factory.mktemp("tasks")
    write_id_files(directory, [4, 9, 3, 5, 6, 3])
    generator = TaskRecordInputGenerator(directory, 6, memory_budget_bytes=0)
    return generator, np.array([read_task_ids(generator, 7, shard=(host, 2)) for host in range(2)])


@mock.patch("t2r.data.record_reader.create_python_dataset", create_single_element_dataset)
def test_hosts_open_disjoint_record_files(tmp_path):
    expected = write_id_files(tmp_path, [10] * 4)
    generator = DefaultRecordInputGenerator(tmp_path, 40, **STREAMED)
    preprocessor = create_noop_preprocessor(ID_SPECS)
    first_epoch = []
    for host_index in range(2):
        with patch_read_records() as spy:
            dataset = generator.create_dataset(preprocessor, TRAIN, shard=(host_index, 2))
            ids = next(iter(dataset))[0].id.numpy().tolist()  # One batch is one epoch.
        assert dataset.element_spec[0].id.shape == [20]
        probed_file, *partition_files = get_opened_file_indices(spy)
        assert probed_file == 0
        assert sorted(partition_files) == sorted({value // 100 for value in ids})
        assert len(partition_files) == 2
        first_epoch += ids
    assert sorted(first_epoch) == expected


def test_uneven_partitions_weight_records_equally(uneven_run):
    _, training_ids, host_ids = uneven_run
    for ids in host_ids:
        assert collections.Counter(ids) == dict.fromkeys(training_ids, 2)


def test_uneven_partitions_resume_exactly(uneven_run):
    generator, training_ids, host_ids = uneven_run
    start_step = len(training_ids) - 7
    assert read_ids(generator, 7, (2, 3), start_step=start_step) == host_ids[2][2 * start_step :]


def test_host_rejects_empty_training_split(tmp_path):
    write_id_files(tmp_path, [1, 1])
    generator = DefaultRecordInputGenerator(tmp_path, 2, eval_fraction=0.9999, **STREAMED)
    with pytest.raises(T2RError, match="None of the records"):
        read_ids(generator, 1, (1, 2))


def test_mixture_epoch_assigns_each_record_to_one_host(mixture_run):
    _, all_ids, host_ids = mixture_run
    first_epochs = [[*ids[ids < 1000][:30], *ids[ids >= 1000][:10]] for ids in host_ids]
    assert sorted(first_epochs[0] + first_epochs[1]) == all_ids


def test_mixture_keeps_weights_on_each_host(mixture_run):
    *_, host_ids = mixture_run
    np.testing.assert_allclose(np.mean(host_ids >= 1000, axis=1), 0.25, atol=0.02)


def test_mixture_resumes_exactly_on_host(mixture_run):
    generator, _, host_ids = mixture_run
    assert read_ids(generator, 7, (1, 2), start_step=23) == host_ids[1][92:].tolist()


def test_paired_files_stay_aligned_on_host(tmp_path):
    write_id_files(tmp_path / "left", [4, 9, 2])
    write_id_files(tmp_path / "right", [4, 9, 2], first_id=1000)
    patterns = {key: tmp_path / key for key in ("left", "right")}
    specs = {key: Spec([], tf.int64, name="id", dataset_key=key) for key in patterns}
    generator = DefaultRecordInputGenerator(patterns, 10, **STREAMED)
    features = read_features(generator, specs, TRAIN, 3, shard=(1, 2))
    np.testing.assert_array_equal(features.right, features.left + 1000)
    assert len(set(features.left)) == 15


def test_hosts_slice_global_batches_if_they_outnumber_files(tmp_path):
    write_id_files(tmp_path, [10, 5])
    generator = DefaultRecordInputGenerator(tmp_path, 6, **STREAMED)
    expected = np.reshape(read_ids(generator, 4, (0, 1)), (4, 6))[:, 2:4]
    assert read_ids(generator, 2, (1, 3), stack=2) == expected.tolist()


def test_subclass_can_wrap_partitioned_batches(tmp_path):
    class WrappingGenerator(DefaultRecordInputGenerator):
        def _create_batches(self, request):
            batches = super()._create_batches(request)
            return Batches(batches.dataset, batches.load)

    expected = write_id_files(tmp_path, [3, 3])
    assert sorted(read_ids(WrappingGenerator(tmp_path, 4, **STREAMED), 3, (1, 2))) == expected


def test_task_epoch_assigns_each_file_to_one_host(task_run):
    _, host_ids = task_run
    file_indices = np.concatenate(host_ids[..., 0] // 100, axis=1)  # One step is one epoch.
    np.testing.assert_array_equal(np.sort(file_indices), [range(6)] * 7)


def test_host_validates_only_its_task_files(task_run):
    generator, host_ids = task_run
    with patch_read_records() as spy:
        generator.create_dataset(TASK_PREPROCESSOR, TRAIN, shard=(1, 2))
    # File 0 is read first, to find that the data exceeds the budget.
    assert get_opened_file_indices(spy) == [0, *sorted(host_ids[1, 0, :, 0] // 100)]


def test_partitioned_tasks_resume_exactly(task_run):
    generator, host_ids = task_run
    actual = read_task_ids(generator, 2, shard=(1, 2), start_step=5)
    np.testing.assert_array_equal(actual, host_ids[1, 5:])
