"""Input generators whose batches contain tasks, each with condition and inference examples."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Unpack, override

import gin
import numpy as np
import tensorflow as tf

from t2r.data.abstract_input_generator import AbstractInputGenerator
from t2r.data.array_conversion import convert_examples
from t2r.data.batch_paths import flatten_batch, unflatten_batch
from t2r.data.batch_request import Batches, BatchRequest
from t2r.data.memory_budget import MemoryBudget
from t2r.data.ordering import IndexRange, repeat_epochs
from t2r.data.partitioning import can_partition, schedule_epochs, select_partition
from t2r.data.record_input_generators import RecordInputGenerator, RecordOptions
from t2r.data.record_reader import DatasetPatterns, RecordReader
from t2r.data.record_set import RecordSet, Shard
from t2r.data.task_batcher import TaskBatcher
from t2r.errors import T2RError, require_positive
from t2r.modes import ModeKeys
from t2r.preprocessors.abstract_preprocessor import Batch
from t2r.records.files import read_records
from t2r.records.holdout import is_record_held_out
from t2r.records.parser import RecordParser
from t2r.schema.auxiliary_keys import Auxiliary
from t2r.specs import TensorSpecStruct, collect_auxiliary_specs, flatten_specs
from t2r.specs.tasks import ExampleGroup

SampleTasks = Callable[
    [np.random.Generator, int, int], tuple[Mapping[str, object], Mapping[str, object] | None]
]

_CHUNK_VALUE_COUNT = 2**16


@gin.configurable
class FunctionTaskInputGenerator(AbstractInputGenerator):
    """Creates batches of tasks that a function samples. Training never repeats a task.

    Args:
        sample_tasks: Takes a NumPy random generator, a task count and the number of examples per
            task. Returns (features, labels) by the base model's keys, as arrays of the shape
            (tasks, examples, ...).
        batch_size: The number of tasks per batch.
        tasks_per_pass: The number of tasks in an evaluation, or in a pass for statistics.
    """

    allows_data_scan = False

    def __init__(
        self,
        sample_tasks: SampleTasks = gin.REQUIRED,
        batch_size: int = 32,
        tasks_per_pass: int = 1000,
    ) -> None:
        super().__init__(batch_size)
        require_positive(tasks_per_pass=tasks_per_pass)
        if not callable(sample_tasks):
            raise T2RError(
                f"sample_tasks must be a function, got {type(sample_tasks).__name__}. "
                "In gin, write it without parentheses."
            )
        self._sample_tasks = sample_tasks
        self._tasks_per_pass = tasks_per_pass

    @override
    def _create_batches(self, request: BatchRequest) -> Batches:
        batcher = TaskBatcher(request)
        task_size = batcher.examples_per_task
        feature_spec = batcher.example_group.feature_spec
        label_spec = flatten_specs(batcher.example_group.label_spec)
        specs = flatten_batch((feature_spec, label_spec))
        batches_per_chunk = _compute_batches_per_chunk(specs, self.batch_size * task_size)
        chunk_size = self.batch_size * batches_per_chunk

        def sample_chunk(index: int, task_count: int, offset: int = 0) -> dict[str, np.ndarray]:
            rng = np.random.default_rng([request.seed, request.mode == ModeKeys.TRAIN, index])
            tasks = self._sample_tasks(rng, task_count, task_size)
            examples = convert_examples(
                unflatten_batch(_flatten_tasks(tasks, task_count, task_size)),
                (feature_spec, label_spec),
                task_count * task_size,
                f"The tasks do not match what {request.spec_owner} declares",
            )
            return {
                path: array.reshape(task_count, task_size, *array.shape[1:])[offset:]
                for path, array in flatten_batch(examples).items()
            }

        def generate_chunks() -> Iterator[dict[str, np.ndarray]]:
            if not request.is_endless:
                for index, start in enumerate(range(0, self._tasks_per_pass, chunk_size)):
                    yield sample_chunk(index, min(chunk_size, self._tasks_per_pass - start))
                return
            first_index, offset = divmod(request.start, chunk_size)
            yield sample_chunk(first_index, chunk_size, offset)
            for index in itertools.count(first_index + 1):
                yield sample_chunk(index, chunk_size)

        def load_examples(group: ExampleGroup, examples: Mapping[str, tf.Tensor]) -> Batch:
            return unflatten_batch(examples)

        sample_chunk(0, 1)  # Raises any error of `sample_tasks` now, with its own traceback.
        signature = {
            path: tf.TensorSpec([None, task_size, *spec.example_shape], spec.dtype)
            for path, spec in (specs | collect_auxiliary_specs(specs)).items()
        }
        return batcher.create_batches(generate_chunks, signature, load_examples)


def _compute_batches_per_chunk(specs: TensorSpecStruct, examples_per_batch: int) -> int:
    """Returns how many batches to sample per call, so that Python is faster than a small step."""
    sizes = [spec.example_shape.num_elements() for spec in specs.values()]
    return 1 if None in sizes else max(_CHUNK_VALUE_COUNT // (sum(sizes) * examples_per_batch), 1)


def _flatten_tasks(tasks: object, task_count: int, task_size: int) -> dict[str, np.ndarray]:
    """Validates the result of `sample_tasks`, and merges its task and example axes, by path."""
    if not (isinstance(tasks, tuple) and len(tasks) == 2):
        raise T2RError(f"sample_tasks must return (features, labels), not {type(tasks).__name__}.")
    arrays = {}
    for path, value in TensorSpecStruct(features=tasks[0], labels=tasks[1]).items():
        try:
            array = np.asarray(value)
        except ValueError:
            raise T2RError(
                f"sample_tasks returned rows of unequal lengths for {path}. Pad them, and return "
                f"their lengths as {Auxiliary.LENGTH.build_key(path)}."
            ) from None
        if array.shape[:2] != (task_count, task_size):
            raise T2RError(
                f"sample_tasks must return {task_count} tasks of {task_size} examples, but {path} "
                f"has the shape {array.shape}."
            )
        arrays[path] = array.reshape(task_count * task_size, *array.shape[2:])
    return arrays


@gin.configurable
class TaskRecordInputGenerator(RecordInputGenerator):
    """Reads TFRecord files that each contain the examples of one task.

    Training samples a task's examples at random. A pass splits each file, in order, into as many
    complete tasks as possible.

    Args:
        file_patterns: The files, as for DefaultRecordInputGenerator.
        batch_size: The number of tasks per batch.
        **options: The options of DefaultRecordInputGenerator, except that `eval_fraction` holds
            out entire files, and `memory_budget_bytes` counts the size of the encoded records.
    """

    def __init__(
        self, file_patterns: DatasetPatterns, batch_size: int = 32, **options: Unpack[RecordOptions]
    ) -> None:
        super().__init__([file_patterns], [1], batch_size, **options)

    @override
    def _create_reader(self, request: BatchRequest) -> RecordReader:
        """Returns a reader of the individual examples in the files of `request.mode`."""
        group = TaskBatcher(request).example_group
        example_request = dataclasses.replace(
            request, feature_spec=group.feature_spec, label_spec=group.label_spec
        )
        reader = RecordReader(self._datasets, example_request, self._shuffle_buffer_bytes)
        if fraction := self._get_holdout_fraction(request.mode):
            [record_set] = reader.record_sets
            reads_holdout = request.mode != ModeKeys.TRAIN
            # The first record decides, so that adding or renaming files changes no assignment.
            record_set.shards = [
                shard
                for shard in record_set.shards
                if is_record_held_out(next(read_records(shard[0]), b""), fraction) == reads_holdout
            ]
            if not record_set.shards:
                raise T2RError(
                    f"No file is left for the mode '{request.mode}' with eval_fraction={fraction}. "
                    "Each file contains one task: add files, or change eval_fraction."
                )
        return reader

    @override
    def _create_batches(self, request: BatchRequest) -> Batches:
        task_size = TaskBatcher(request).examples_per_task
        [record_set] = self._open_validated_reader(request).record_sets
        shards = record_set.shards
        cache = _TaskFileCache(record_set, task_size, MemoryBudget(self._memory_budget_bytes))
        may_partition = request.is_endless and can_partition(shards, request.shard)
        if may_partition and not cache.load_all_tasks():
            request = request.divide_among_hosts()
        else:
            request = dataclasses.replace(request, shard=(0, 1))
        host_index, host_count = request.shard

        def sample_tasks() -> Iterator[np.ndarray]:
            for position, shard in enumerate(_order_shards(shards, request), request.start):
                rng = np.random.default_rng([request.seed, position * host_count + host_index])
                yield rng.choice(cache.read_shard(shard), task_size, replace=False)

        def read_tasks_in_order() -> Iterator[np.ndarray]:
            for records in map(cache.read_shard, shards):
                for stop in range(task_size, len(records) + 1, task_size):
                    yield records[stop - task_size : stop]

        def generate_rows() -> Iterator[np.ndarray]:
            tasks = sample_tasks() if request.is_endless else read_tasks_in_order()
            return map(np.stack, itertools.batched(tasks, request.batch_size, strict=False))

        def parse_examples(group: ExampleGroup, records: tf.Tensor) -> Batch:
            columns = dict(zip(record_set.dataset_keys, tf.unstack(records, axis=1), strict=True))
            return RecordParser(group.feature_spec, group.label_spec)(columns)

        # Raises before training if a file is too short. Each file is validated by one host.
        partition = set(select_partition(shards, request.shard, [request.seed], epoch=0))
        for shard in shards:
            if shard in partition:
                cache.read_shard(shard)
        signature = tf.TensorSpec([None, task_size, len(record_set.dataset_keys)], tf.string)
        return TaskBatcher(request).create_batches(generate_rows, signature, parse_examples)


class _TaskFileCache:
    """Reads task files, and caches their records while `budget` allows."""

    def __init__(self, record_set: RecordSet, task_size: int, budget: MemoryBudget) -> None:
        self._record_set = record_set
        self._task_size = task_size
        self._budget = budget
        self._records_by_shard: dict[Shard, np.ndarray] = {}

    def read_shard(self, shard: Shard) -> np.ndarray:
        """Returns the records as an array of the shape (examples, dataset keys)."""
        if shard in self._records_by_shard:
            return self._records_by_shard[shard]
        rows = list(self._record_set.read_shard(shard))
        if len(rows) < self._task_size:
            raise T2RError(
                f"{shard[0]} has {len(rows)} examples, but a task requires {self._task_size}: the "
                "sum of the model's num_condition_samples and num_inference_samples."
            )
        records = np.array(rows, object).reshape(len(rows), -1)
        if self._budget.try_reserve(sum(map(self._record_set.get_row_size, rows))):
            self._records_by_shard[shard] = records
        return records

    def load_all_tasks(self) -> bool:
        """Reads files until one exceeds the budget, and returns whether all are cached."""
        for shard in self._record_set.shards:
            self.read_shard(shard)
            if self._budget.is_exceeded:
                return False
        return True


def _order_shards(shards: list[Shard], request: BatchRequest) -> Iterator[Shard]:
    """Returns the shard of each of this host's training tasks, from position `request.start`."""
    if request.shard[1] == 1:
        indices = repeat_epochs(IndexRange(0, len(shards)), (request.seed, 0), request.start)
        return (shards[index] for index in indices)
    epochs, offset = schedule_epochs(
        shards, lambda _: 1, request.shard, [request.seed], request.start
    )
    shuffled_shards = (
        partition[index] for partition, rng in epochs for index in rng.permutation(len(partition))
    )
    return itertools.islice(shuffled_shards, offset, None)
