"""Distributes and runs the tasks of a job in a pipeline."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam

from t2r.batch.jobs import Job

_task_lock = threading.RLock()


def distribute_tasks[S, T](
    pipeline: beam.Pipeline, sources: Sequence[S], create_tasks: Callable[[S], Iterable[T]]
) -> beam.PCollection:
    """Returns a collection of `((source_index, task_index), task)`.

    The tasks are reshuffled, so that one large file keeps all workers busy.
    """
    return (
        pipeline
        | beam.Create(list(enumerate(sources))).with_output_types(Any)
        | beam.FlatMap(_enumerate_tasks, create_tasks).with_output_types(Any)
        | beam.Reshuffle()
    )


def run_task[S, T, R](task: T, job: Job[S, T, R]) -> Iterator[R]:
    """Runs `task`, under a lock unless `job` is thread-safe, since a worker has many threads."""
    with contextlib.nullcontext() if job.is_thread_safe else _task_lock:
        yield from job.run_task(task)


def _enumerate_tasks(indexed_source: Any, create_tasks: Any) -> Iterator[object]:
    """The parameters are untyped because Beam would check them against its own type hints."""
    source_index, source = indexed_source
    for task_index, task in enumerate(create_tasks(source)):
        yield (source_index, task_index), task
