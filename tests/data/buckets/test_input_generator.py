import collections

import numpy as np
import pytest
import tensorflow as tf

from t2r.data import (
    ArrayInputGenerator,
    BucketedInputGenerator,
    DefaultRecordInputGenerator,
    RecordWriter,
    WeightedRecordInputGenerator,
    fit_statistics,
)
from t2r.errors import T2RError
from t2r.preprocessors import NoOpPreprocessor, Normalize, NumpyPreprocessor
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.specs import data_mask
from tests.fixtures.models import create_noop_preprocessor, serialize_example, write_records

ID_LIST = Spec([None], tf.int64)
FEATURE_SPECS = {"x": ID_LIST}
LENGTHS = np.random.default_rng(0).integers(0, 11, 60)


class RaggedTransform(NoOpPreprocessor):
    def __init__(self, transform):
        super().__init__(lambda _: {"x": Spec([None], tf.int64, is_ragged=True)})
        self._transform = transform

    def _preprocess_fn(self, features, labels, mode):
        return {"x": self._transform(features.x)}, labels


def create_sequences(lengths):
    """Returns sequences in which frame t of sequence n has the value 100 n + t + 1."""
    return [100 * index + np.arange(length) + 1 for index, length in enumerate(lengths)]


def create_generator(frame_counts, labels=None, **options):
    arrays = ArrayInputGenerator({"x": create_sequences(frame_counts)}, labels, 5)
    options = {"lengths": [2, 5, 10], "frames_per_batch": 21, "batch_multiple": 2} | options
    return BucketedInputGenerator(arrays, **options)


def read_batches(generator, preprocessor=None, mode="eval", batch_count=-1, **options):
    preprocessor = preprocessor or create_noop_preprocessor(FEATURE_SPECS)
    dataset = generator.create_dataset(preprocessor, mode, **options)
    with generator.explaining_errors(mode):
        return list(dataset.take(batch_count).as_numpy_iterator())


def extract_rows(batches):
    """Returns the unpadded rows of the feature x."""
    return [
        row[:length].tolist()
        for features, _ in batches
        for row, length in zip(features["x"], features["x_length"], strict=True)
    ]


def sum_sequence_weights(batches):
    """Returns each sequence's weight in the mean of the batches' losses, by its first frame."""
    weights = collections.Counter()
    for batch in batches:
        rows = extract_rows([batch])
        for row in rows:
            weights[row[0]] += 1 / len(rows) / len(batches)
    return weights


@pytest.fixture(scope="module")
def generator():
    return create_generator(LENGTHS)


@pytest.fixture(scope="module")
def evaluation_batches(generator):
    return read_batches(generator)


@pytest.fixture(scope="module")
def training_batches(generator):
    return read_batches(generator, mode="train", batch_count=50, seed=3)


@pytest.fixture(scope="module")
def nonempty_training_batches():
    return read_batches(create_generator(np.maximum(LENGTHS, 1)), mode="train", batch_count=400)


@pytest.fixture(scope="module", params=["tensorflow", "numpy"])
def chunked_batches(request):
    label_specs = {"y": ID_LIST, "kind": Spec([], tf.int64)}
    preprocessor = create_noop_preprocessor(FEATURE_SPECS, label_specs)
    if request.param == "numpy":
        preprocessor = NumpyPreprocessor(
            lambda _: FEATURE_SPECS, lambda _: label_specs, lambda example: example
        )
    labels = {"y": create_sequences([24, 3]), "kind": [7, 8]}
    return read_batches(create_generator([24, 3], labels, chunk_overlap=3), preprocessor)


def test_pass_contains_each_sequence_once(evaluation_batches):
    expected = sorted(sequence.tolist() for sequence in create_sequences(LENGTHS))
    assert sorted(extract_rows(evaluation_batches)) == expected


def test_sequence_is_zero_padded_to_shortest_sufficient_bucket(evaluation_batches):
    for features, _ in evaluation_batches:
        previous_bucket_length = {2: -1, 5: 2, 10: 5}[features["x"].shape[1]]
        assert features["x_length"].min() > previous_bucket_length
        assert np.count_nonzero(features["x"]) == features["x_length"].sum()


def test_batch_is_within_frames_per_batch(evaluation_batches):
    assert max(features["x"].size for features, _ in evaluation_batches) <= 21


def test_first_half_of_pass_contains_all_buckets(evaluation_batches):
    first_half = evaluation_batches[: len(evaluation_batches) // 2]
    assert len({features["x"].shape[1] for features, _ in first_half}) == 3


def test_training_has_one_shape_per_bucket(nonempty_training_batches):
    shapes = {features["x"].shape for features, _ in nonempty_training_batches}
    assert shapes == {(10, 2), (4, 5), (2, 10)}


def test_training_weights_sequences_equally(nonempty_training_batches):
    weights = sum_sequence_weights(nonempty_training_batches)
    assert list(weights.values()) == pytest.approx([1 / 60] * 60, rel=0.1)


def test_start_step_continues_training_order(generator, training_batches):
    batches = read_batches(generator, mode="train", batch_count=13, seed=3, start_step=37)
    assert extract_rows(batches) == extract_rows(training_batches[37:])


def test_training_order_depends_on_seed(generator, training_batches):
    batches = read_batches(generator, mode="train", batch_count=50, seed=4)
    assert extract_rows(batches) != extract_rows(training_batches)


def test_hosts_receive_slices_of_each_batch(generator, training_batches):
    host_batches = [
        read_batches(generator, mode="train", batch_count=50, seed=3, shard=(host_index, 2))
        for host_index in range(2)
    ]
    actual = [extract_rows(slices) for slices in zip(*host_batches, strict=True)]
    assert actual == [extract_rows([batch]) for batch in training_batches]


def test_chunks_repeat_overlap_frames(chunked_batches):
    expected = [range(1, 11), range(8, 18), range(15, 25), range(101, 104)]
    assert sorted(extract_rows(chunked_batches)) == list(map(list, expected))


def test_chunk_mask_counts_each_label_once(chunked_batches):
    values = np.concatenate([labels["y"][data_mask(labels, "y")] for _, labels in chunked_batches])
    np.testing.assert_array_equal(np.sort(values), np.concatenate(create_sequences([24, 3])))


def test_chunks_repeat_scalar_labels(chunked_batches):
    assert sorted(np.concatenate([labels["kind"] for _, labels in chunked_batches])) == [7, 7, 7, 8]


def test_bucket_rejects_preprocessor_that_drops_overlap():
    class DropOverlap(NoOpPreprocessor):
        def _preprocess_fn(self, features, labels, mode):
            return features, {"y": labels.y, "y_length": labels.y_length}

    generator = create_generator([24, 3], {"y": create_sequences([24, 3])}, chunk_overlap=3)
    with pytest.raises(T2RError, match="missing 'y_overlap'"):
        read_batches(generator, DropOverlap(lambda _: FEATURE_SPECS, lambda _: {"y": ID_LIST}))


def test_other_lists_are_padded_by_frame_offset_or_to_longest():
    labels = {"next": create_sequences([6, 7]), "word": [[1], [1, 2, 3]]}
    preprocessor = create_noop_preprocessor(FEATURE_SPECS, dict.fromkeys(labels, ID_LIST))
    [(_, padded_labels)] = read_batches(create_generator([7, 8], labels), preprocessor)
    assert padded_labels["next"].shape == (2, 9)
    assert padded_labels["word"].shape == (2, 3)


def test_buckets_preserve_images_strings_and_absent_steps(tmp_path):
    specs = {
        "image": Spec([2, 2, 1], tf.uint8, is_sequence=True, data_format="png"),
        "word": Spec([], tf.string, is_sequence=True),
        "touch": Spec([1], is_sequence=True, is_optional=True),
        "task": Spec([], tf.string),
    }
    with RecordWriter(tmp_path / "data", specs) as writer:
        for length, touch in [(3, [[1.0], None, [2.0]]), (1, None)]:
            images = np.full((length, 2, 2, 1), length, np.uint8)
            words = ["a\0", "", "ccc"][:length]
            writer.write({"image": images, "word": words, "touch": touch, "task": f"task {length}"})
    records = DefaultRecordInputGenerator(tmp_path / "data/train", 1)
    generator = BucketedInputGenerator(records, [4], 8, 1)
    [(features, _)] = read_batches(generator, create_noop_preprocessor(specs))
    assert features["image"][:, :, 0, 0, 0].tolist() == [[3, 3, 3, 0], [1, 0, 0, 0]]
    assert features["word"].tolist() == [[b"a\0", b"", b"ccc", b""], [b"a\0", b"", b"", b""]]
    assert features["touch_present"].tolist() == [[True, False, True, False], [False] * 4]
    assert features["task"].tolist() == [b"task 3", b"task 1"]


@pytest.mark.parametrize("max_length", [4, 12])
def test_buckets_preserve_mixture_weights(tmp_path, max_length):
    lengths_by_value = {1: [2, max_length] * 20, 2: [2, 2, 4]}
    paths = [
        write_records(
            tmp_path / str(value), [serialize_example(x=[value] * size) for size in sizes]
        )
        for value, sizes in lengths_by_value.items()
    ]
    mixture = WeightedRecordInputGenerator(paths, weights=[1, 3])
    generator = BucketedInputGenerator(mixture, [2, 4], 32, chunk_overlap=0)
    weights = sum_sequence_weights(read_batches(generator, mode="train", batch_count=100))
    assert weights[2] == pytest.approx(0.75, abs=0.01)


def test_statistics_exclude_padding_and_overlap():
    preprocessor = Normalize(lambda _: {"x": Spec([None])})
    statistics = fit_statistics(preprocessor, create_generator([24, 3], chunk_overlap=3))
    expected = np.concatenate(create_sequences([24, 3])).mean()
    assert statistics["Normalize/features/x"]["mean"] == pytest.approx([expected])


def test_ragged_output_is_padded_to_bucket_length():
    preprocessor = RaggedTransform(lambda rows: rows[:, 1:])
    generator = create_generator([3, 4])
    [bucket] = generator.get_buckets(preprocessor, "train")
    assert bucket.create_dataset(preprocessor, "train").element_spec[0]["x"].shape == (4, 5)
    assert extract_rows(read_batches(generator, preprocessor)) == [[2, 3], [102, 103, 104]]


def test_bucket_rejects_output_longer_than_bucket():
    preprocessor = RaggedTransform(lambda rows: tf.concat([rows, rows], 1))
    with pytest.raises(T2RError, match="makes features/x longer than the 5 steps"):
        read_batches(create_generator([3, 4]), preprocessor)


def test_bucketed_generator_reports_bad_record(tmp_path):
    path = write_records(tmp_path / "data", [serialize_example(x=[1]), serialize_example(x=[1.0])])
    with pytest.raises(T2RError, match="data, record 1: feature 'x'"):
        read_batches(BucketedInputGenerator(DefaultRecordInputGenerator(path), [4], 32))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": [5, 2]}, "increasing sizes"),
        ({"lengths": 5}, "increasing sizes"),
        ({"lengths": [0, 5]}, "length must be a positive integer"),
        ({"frames_per_batch": 19}, "2 rows of 10 frames exceed"),
        ({"chunk_overlap": 10}, "from 0 to 9"),
        ({"key": "xs"}, "Did you mean 'x'"),
        ({}, "Example 1 of the eval data has 12 frames in 'features/x'.*chunk_overlap"),
        ({"chunk_overlap": 0}, "'labels/y' does not have one step per frame"),
    ],
)
def test_bucketed_generator_rejects_invalid_options(options, message):
    preprocessor = create_noop_preprocessor(FEATURE_SPECS, {"y": ID_LIST})
    with pytest.raises(T2RError, match=message):
        read_batches(create_generator([3, 12], {"y": [[1], [2]]}, **options), preprocessor)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (Spec([3], tf.int64), "declares no such feature"),
        (Spec([None], is_sequence=True), "varies along two axes"),
    ],
)
def test_bucketed_generator_rejects_unsupported_spec(spec, message):
    with pytest.raises(T2RError, match=message):
        read_batches(create_generator([3]), create_noop_preprocessor({"x": spec}))


def test_bucketed_generator_rejects_data_service():
    with pytest.raises(T2RError, match="do not support a tf.data service"):
        read_batches(create_generator([3]), mode="train", portable=True)


def test_bucketed_generator_rejects_generator_class():
    with pytest.raises(T2RError, match="with parentheses"):
        BucketedInputGenerator(ArrayInputGenerator, [4], 32)
