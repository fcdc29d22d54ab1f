import functools

import numpy as np
import pytest
import tensorflow as tf

from t2r import ModeKeys, T2RError
from t2r.data import (
    DefaultRecordInputGenerator,
    FunctionTaskInputGenerator,
    RecordWriter,
    TaskRecordInputGenerator,
    fit_statistics,
)
from t2r.models import MAMLModel, RegressionModel
from t2r.preprocessors import ImagePreprocessor, Normalize
from t2r.preprocessors.meta_preprocessor import MetaPreprocessor
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.models import (
    LinearModel,
    create_noop_preprocessor,
    serialize_example,
    write_records,
)
from tests.fixtures.tasks import create_task_generator, sample_linear_tasks

TRAIN = ModeKeys.TRAIN
EVAL = ModeKeys.EVAL
NUMBER_PREPROCESSOR = MetaPreprocessor(
    create_noop_preprocessor({"x": Spec([], name="number")}, {"y": Spec([])}), 2, 1
)
LINE_PREPROCESSOR = MAMLModel(LinearModel(), 3, 2).preprocessor


def write_task_files(directory):
    """Writes 8 tasks. Example i of task t has the number 10 t + i, and its negative as label."""
    for task in range(8):
        numbers = [10.0 * task + index for index in range(7)]
        records = [serialize_example(number=number, y=-number) for number in numbers]
        write_records(directory / f"task{task}", records)
    return str(directory / "task*")


def read_tasks(generator, mode, batch_count=-1, preprocessor=NUMBER_PREPROCESSOR, **options):
    """Returns one row per task: the x of its condition and then its inference examples."""
    batches = []
    dataset = generator.create_dataset(preprocessor, mode, **options).take(batch_count)
    with generator.explaining_errors(mode):
        for features, labels in dataset:
            x = np.concatenate([features.condition.features.x, features.inference.features.x], 1)
            if preprocessor is NUMBER_PREPROCESSOR:
                y = np.concatenate([features.condition.labels.y, labels.y], 1)
                np.testing.assert_array_equal(y, -x)
            batches.append(x)
    return np.concatenate(batches)


@pytest.fixture(scope="module")
def pattern(tmp_path_factory):
    return write_task_files(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(scope="module")
def training_tasks(pattern):
    return read_tasks(TaskRecordInputGenerator(pattern, 4), TRAIN, 40)


@pytest.fixture
def pattern_with_bad_record(tmp_path):
    records = [serialize_example(y=1.0), *[serialize_example(number=1.0, y=-1.0)] * 3]
    write_records(tmp_path / "task9", records)
    return write_task_files(tmp_path)


def test_task_has_distinct_examples_of_one_file(training_tasks):
    assert (np.ptp(training_tasks // 10, axis=1) == 0).all()
    assert all(len(set(task)) == 3 for task in training_tasks)


def test_task_epoch_reads_each_file_once(training_tasks):
    assert sorted(training_tasks[:8, 0] // 10) == list(range(8))


def test_task_sampling_covers_all_examples(training_tasks):
    assert len(set(training_tasks.ravel())) == 56


def test_streamed_tasks_resume_in_memory_order(pattern, training_tasks):
    generator = TaskRecordInputGenerator(pattern, 4, memory_budget_bytes=0)
    actual = read_tasks(generator, TRAIN, 3, start_step=5)
    np.testing.assert_array_equal(actual, training_tasks[20:32])


def test_in_memory_tasks_are_sliced_for_host(pattern, training_tasks):
    actual = read_tasks(TaskRecordInputGenerator(pattern, 4), TRAIN, 1, shard=(1, 2))
    np.testing.assert_array_equal(actual, training_tasks[2:4])


def test_task_order_depends_on_seed(pattern, training_tasks):
    generator = TaskRecordInputGenerator(pattern, 4, memory_budget_bytes=0)
    assert not np.array_equal(read_tasks(generator, TRAIN, 2, seed=1), training_tasks[:8])


def test_task_pass_splits_files_in_order(pattern):
    starts = [10 * task + offset for task in range(8) for offset in (0, 3)]
    expected = [[start, start + 1, start + 2] for start in starts]
    assert read_tasks(TaskRecordInputGenerator(pattern, 5), EVAL).tolist() == expected


def test_task_eval_fraction_holds_out_entire_files(pattern):
    generator = TaskRecordInputGenerator(pattern, 8, eval_fraction=0.4)
    training_files, evaluation_files = (
        set(read_tasks(generator, mode, 2).ravel() // 10) for mode in (TRAIN, EVAL)
    )
    assert sorted([*training_files, *evaluation_files]) == list(range(8))


def test_task_generator_rejects_empty_holdout(pattern):
    with pytest.raises(T2RError, match="No file is left"):
        read_tasks(TaskRecordInputGenerator(pattern, eval_fraction=1e-9), EVAL)


def test_task_generator_rejects_short_file(tmp_path):
    write_records(tmp_path / "task9", [serialize_example(number=1.0, y=-1.0)] * 2)
    generator = TaskRecordInputGenerator(write_task_files(tmp_path))
    with pytest.raises(T2RError, match="task9 has 2 examples, but a task requires 3"):
        generator.create_dataset(NUMBER_PREPROCESSOR, TRAIN)


def test_task_generator_reports_bad_record(pattern_with_bad_record):
    with pytest.raises(T2RError, match="task9, record 0.*'number'"):
        read_tasks(TaskRecordInputGenerator(pattern_with_bad_record), EVAL)


def test_task_generator_skips_bad_record(pattern_with_bad_record):
    generator = TaskRecordInputGenerator(pattern_with_bad_record, max_bad_records=1)
    assert len(read_tasks(generator, EVAL)) == 17


def test_record_generator_reads_one_task_per_record(tmp_path):
    task = {
        "condition/features/number": [1.0, 2.0],
        "condition/labels/y": [-1.0, -2.0],
        "inference/features/number": 3.0,
        "inference/labels/y": -3.0,
    }
    path = write_records(tmp_path / "tasks", [serialize_example(**task)])
    assert read_tasks(DefaultRecordInputGenerator(path), EVAL).tolist() == [[1, 2, 3]]


@pytest.fixture(scope="module")
def fitted_pipeline(tmp_path_factory):
    """The generator, preprocessor and statistics of two tasks with images and sequences."""
    directory = tmp_path_factory.mktemp("image_tasks")
    stored_specs = {
        "image": Spec([4, 4, 3], tf.uint8, data_format="png"),
        "path": Spec([1], is_sequence=True),
        "y": Spec([]),
    }
    with RecordWriter(directory, stored_specs, num_shards=2) as writer:
        for index in range(6):
            image = np.full((4, 4, 3), 51 * index, np.uint8)
            writer.write({"image": image, "path": np.full((index + 1, 1), index), "y": index})
    feature_specs = {"image": Spec([4, 4, 3], data_format="png"), "path": stored_specs["path"]}
    steps = [ImagePreprocessor, functools.partial(Normalize, labels=True)]
    model = RegressionModel(None, feature_specs, {"y": stored_specs["y"]}, preprocessor_cls=steps)
    preprocessor = MAMLModel(model, 2, 1).preprocessor
    generator = TaskRecordInputGenerator(directory, 2)
    return generator, preprocessor, fit_statistics(preprocessor, generator)


@pytest.fixture(scope="module")
def preprocessed_batch(fitted_pipeline):
    generator, preprocessor, _ = fitted_pipeline
    [batch] = generator.create_dataset(preprocessor, EVAL)
    return batch


def test_task_statistics_are_computed_over_examples(fitted_pipeline):
    *_, statistics = fitted_pipeline
    assert statistics["Normalize/labels/y"]["mean"] == [2.5]
    assert statistics["Normalize/features/path"]["mean"] == [pytest.approx(70 / 21)]


def test_base_preprocessor_receives_task_images_and_sequences(preprocessed_batch):
    features = preprocessed_batch[0].condition.features
    np.testing.assert_allclose(features.image[:, :, 0, 0, 0], [[0, 0.4], [0.2, 0.6]], 1e-6)
    assert features.path_length_per_example.numpy().tolist() == [[1, 3], [2, 4]]


def test_postprocess_restores_task_labels(fitted_pipeline, preprocessed_batch):
    _, preprocessor, _ = fitted_pipeline
    _, labels = preprocessed_batch
    outputs = preprocessor.postprocess({"y": labels.y, "unadapted/y": 0 * labels.y})
    np.testing.assert_allclose([outputs.y, outputs.unadapted.y], [[[4], [5]], [[2.5]] * 2], 1e-6)


# A chunk has four batches of 500 tasks, or one batch of 2,000.
@pytest.fixture(scope="module", params=[(500, 7), (2000, 1)], ids=["small_batch", "large_batch"])
def sampling_run(request):
    """A function generator, a start step, and its tasks until two steps after that."""
    batch_size, start_step = request.param
    generator = create_task_generator(batch_size)
    return (
        generator,
        start_step,
        read_tasks(generator, TRAIN, start_step + 2, LINE_PREPROCESSOR, seed=5),
    )


def test_function_generator_never_repeats_task(sampling_run):
    *_, tasks = sampling_run
    assert len(np.unique(tasks[:, 0], axis=0)) == len(tasks)


def test_function_generator_resumes_exactly(sampling_run):
    generator, start_step, tasks = sampling_run
    dataset = generator.create_dataset(LINE_PREPROCESSOR, TRAIN, 5, start_step, stack=2)
    actual = np.concatenate(next(iter(dataset))[0].condition.features.x)
    np.testing.assert_array_equal(actual, tasks[start_step * generator.batch_size :, :3])


def test_function_generator_evaluates_on_separate_tasks(sampling_run):
    generator, _, tasks = sampling_run
    evaluation_tasks = read_tasks(generator, EVAL, preprocessor=LINE_PREPROCESSOR, seed=5)
    assert len(evaluation_tasks) == 6
    assert tasks[0, 0, 0] not in evaluation_tasks


@pytest.mark.parametrize(
    ("sample_tasks", "message"),
    [
        (lambda *args: sample_linear_tasks(*args)[0], r"must return \(features, labels\)"),
        (
            lambda rng, count, _: sample_linear_tasks(rng, count, 4),
            "5 examples.*features/x.*1, 4, 3",
        ),
        (lambda *args: sample_linear_tasks(*args)[::-1], "what LinearModel declares"),
        (None, "must be a function"),
    ],
)
def test_function_generator_rejects_invalid_sampler_before_iteration(sample_tasks, message):
    with pytest.raises(T2RError, match=message):
        FunctionTaskInputGenerator(sample_tasks).create_dataset(LINE_PREPROCESSOR, TRAIN)


def test_function_generator_requires_task_specs():
    with pytest.raises(T2RError, match="MAMLModel"):
        create_task_generator().create_dataset(LinearModel().preprocessor, TRAIN)


def test_function_generator_rejects_data_service():
    with pytest.raises(T2RError, match="one complete task per record"):
        create_task_generator().create_dataset(LINE_PREPROCESSOR, TRAIN, portable=True)
