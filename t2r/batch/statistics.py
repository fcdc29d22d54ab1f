"""`t2r stats`: computes the statistics of each partition of the data, and merges them in order.

The partitions depend only on the data, so that all runners produce bit-identical results.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, override

import tensorflow as tf

from t2r.batch.jobs import Job, Runner, run_in_process
from t2r.batch.per_process import PerProcess
from t2r.data import fitting
from t2r.data.abstract_input_generator import AbstractInputGenerator
from t2r.data.partitioning import partition_files
from t2r.data.record_input_generators import DefaultRecordInputGenerator
from t2r.data.statistics_pass import MissingTensorError, StatisticsByName, gather_statistics
from t2r.data.windows.input_generator import EpisodeInputGenerator
from t2r.episodes import Selection, is_episodic, is_image_shape, open_episodes
from t2r.io.file_patterns import find_files
from t2r.modes import ModeKeys
from t2r.preprocessors import AbstractPreprocessor, NoOpPreprocessor
from t2r.preprocessors.statistics import Statistics
from t2r.records.inspection import inspect_records
from t2r.specs import ExtendedTensorSpec, TensorSpecStruct

TrainingInputs = tuple[AbstractPreprocessor, AbstractInputGenerator]
_EpisodeInputs = tuple[dict[str, ExtendedTensorSpec], AbstractInputGenerator]

_BATCH_SIZE = 256
# Smaller partitions are not worth a task. Steps apply if episode lengths are known in advance.
_MIN_PARTITION_BYTES = 2**26
_MIN_PARTITION_STEPS = 2**18


def compute_data_statistics(
    patterns: Sequence[str],
    runner: Runner = run_in_process,
    read_options: Mapping[str, Any] | None = None,
) -> StatisticsByName:
    """Returns the statistics of all numeric features except images, by stored name.

    Args:
        patterns: Patterns of record files, or the path of one dataset of episodes.
        runner: Executes the job.
        read_options: For episodes, the keyword arguments of `open_episodes`.
    """
    if len(patterns) == 1 and (read_options or is_episodic(patterns[0])):
        inputs = PerProcess(
            functools.partial(_create_episode_inputs, patterns[0], read_options or {})
        )
        _, generator = inputs.get_value()
        partitions = _list_partitions(NoOpPreprocessor(), generator)
        return _run_partitioned(
            functools.partial(_compute_for_episodes, inputs), partitions, runner
        )
    paths = find_files(patterns)
    path_groups = partition_files(paths, _MIN_PARTITION_BYTES)
    return _run_partitioned(functools.partial(_compute_for_records, paths), path_groups, runner)


def compute_training_statistics(
    create_inputs: Callable[[], TrainingInputs], runner: Runner = run_in_process
) -> StatisticsByName:
    """Returns the statistics that a preprocessor needs or, if it needs none, those of its inputs.

    Args:
        create_inputs: Returns the preprocessor and the training generator, once per process.
        runner: Executes the job.
    """
    inputs = PerProcess(create_inputs)
    preprocessor, generator = inputs.get_value()
    partitions = _list_partitions(preprocessor, generator)
    statistics: StatisticsByName = {}
    if len(partitions) > 1:
        # A step's input depends on the merged statistics of all earlier steps.
        for step_count, step in enumerate(preprocessor.get_steps(), 1):
            if names := [fitting.get_entry_name(step, path) for path in step.statistics_paths]:
                fit_steps = functools.partial(
                    _fit_first_steps, inputs, step_count, dict(statistics)
                )
                merged_statistics = _run_partitioned(fit_steps, partitions, runner)
                statistics |= {name: merged_statistics[name] for name in names}
    compute_statistics = functools.partial(_compute_for_preprocessor, inputs)
    return statistics or _run_partitioned(compute_statistics, partitions, runner)


@dataclasses.dataclass
class _StatisticsJob[P](Job[P | None, P | None, StatisticsByName | None]):
    """Calls `compute_statistics` for each partition. The partition None denotes all data."""

    compute_statistics: Callable[[P | None], StatisticsByName]
    partitions: Sequence[P | None]
    is_thread_safe = False

    @override
    def list_sources(self) -> Sequence[P | None]:
        return self.partitions

    @override
    def run_task(self, task: P | None) -> Iterator[StatisticsByName | None]:
        """Yields None if the partition lacks a tensor, which other partitions may have."""
        try:
            yield self.compute_statistics(task)
        except MissingTensorError:
            if task is None:
                raise
            yield None


def _run_partitioned[P](
    compute_statistics: Callable[[P | None], StatisticsByName],
    partitions: Sequence[P],
    runner: Runner,
) -> StatisticsByName:
    """Merges the statistics of `partitions`. If they are incompatible, one task reads all data."""
    if len(partitions) > 1:
        statistics = _merge_statistics(runner(_StatisticsJob(compute_statistics, partitions)))
        if statistics is not None:
            return statistics
        logging.getLogger("t2r").warning(
            "The files have different features, so one task reads all."
        )
    (statistics,) = runner(_StatisticsJob(compute_statistics, [None]))
    assert statistics is not None
    return statistics


def _merge_statistics(results: Iterable[StatisticsByName | None]) -> StatisticsByName | None:
    """Returns None if a result is None, or if the results differ in the size of a tensor."""
    totals: dict[str, Statistics] = {}
    for result in results:
        if result is None:
            return None
        for name, entry in result.items():
            total = totals.setdefault(name, Statistics(len(entry["mean"])))
            if len(total.mean) != len(entry["mean"]):
                return None
            total.merge(Statistics.from_json(entry))
    return {name: total.to_json() for name, total in totals.items()}


def _list_partitions(
    preprocessor: AbstractPreprocessor, generator: AbstractInputGenerator
) -> Sequence[object]:
    return generator.list_partitions(preprocessor, _MIN_PARTITION_BYTES, _MIN_PARTITION_STEPS)


def _restrict_generator(
    generator: AbstractInputGenerator, partition: object
) -> AbstractInputGenerator:
    return generator if partition is None else generator.restrict_to_partition(partition)


def _create_episode_inputs(path: str, read_options: Mapping[str, Any]) -> _EpisodeInputs:
    reader = open_episodes(path, **read_options)
    columns, _ = Selection(reader, reader.training_split).find_readable_columns()
    specs = {key: column.spec for key, column in columns.items() if not is_image_shape(column.spec)}
    return specs, EpisodeInputGenerator(reader, _BATCH_SIZE)


def _compute_for_episodes(
    inputs: PerProcess[_EpisodeInputs], partition: object
) -> StatisticsByName:
    specs, generator = inputs.get_value()
    return _compute_by_name(specs, _restrict_generator(generator, partition))


def _compute_for_records(
    all_paths: Sequence[str], partition: Sequence[str] | None
) -> StatisticsByName:
    paths = partition or all_paths
    generator = DefaultRecordInputGenerator(paths, _BATCH_SIZE)
    return _compute_by_name(inspect_records(paths).specs, generator)


def _compute_for_preprocessor(
    inputs: PerProcess[TrainingInputs], partition: object
) -> StatisticsByName:
    preprocessor, generator = inputs.get_value()
    generator = _restrict_generator(generator, partition)
    statistics = fitting.fit_statistics(preprocessor, generator)
    return statistics or _compute_by_path(preprocessor.get_in_specs(ModeKeys.TRAIN), generator)


def _fit_first_steps(
    inputs: PerProcess[TrainingInputs],
    step_count: int,
    known_statistics: StatisticsByName,
    partition: object,
) -> StatisticsByName:
    preprocessor, generator = inputs.get_value()
    generator = _restrict_generator(generator, partition)
    return fitting.fit_statistics(preprocessor, generator, known_statistics, step_count=step_count)


def _compute_by_name(
    specs_by_name: Mapping[str, ExtendedTensorSpec], generator: AbstractInputGenerator
) -> StatisticsByName:
    # The keys are indices, because stored names such as 'a' and 'a/b' would conflict as paths.
    specs = {
        f"features/{index}": spec.from_spec(spec, name=name)
        for index, (name, spec) in enumerate(specs_by_name.items())
    }
    statistics = _compute_by_path(TensorSpecStruct(specs), generator)
    return {specs[path].name: entry for path, entry in statistics.items()}


def _compute_by_path(
    specs: TensorSpecStruct, generator: AbstractInputGenerator
) -> StatisticsByName:
    paths = [path for path, spec in specs.items() if not spec.is_image and spec.dtype != tf.string]
    if not paths:
        raise MissingTensorError("The data has no numeric features other than images.")
    return gather_statistics(fitting.create_selecting_preprocessor(specs, paths), generator, paths)
