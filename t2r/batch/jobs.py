"""Jobs that consist of independent tasks, and the runner that executes them in this process."""

import abc
import concurrent.futures
import os
from collections.abc import Generator, Iterable, Sequence
from typing import Protocol, cast

_MAX_THREADS = 8  # With more, the single thread that reads and writes is the bottleneck.


class Job[Source, Task, Result](abc.ABC):
    """Work that a runner can distribute. The job, sources, tasks and results must be picklable.

    Attributes:
        is_thread_safe: Whether one process may run several tasks concurrently.
    """

    is_thread_safe = True

    @abc.abstractmethod
    def list_sources(self) -> Sequence[Source]:
        """Returns the inputs that can be read independently, such as files."""

    def create_tasks(self, source: Source) -> Iterable[Task]:
        """Reads `source` and splits it into tasks. By default, a source is one task."""
        return [cast(Task, source)]

    @abc.abstractmethod
    def run_task(self, task: Task) -> Iterable[Result]:
        """Returns the results of one task."""


class Runner(Protocol):
    """Runs a job, and yields its results in the order of the sources and their tasks."""

    def __call__[S, T, R](self, job: Job[S, T, R]) -> Generator[R]: ...


def run_in_process[S, T, R](job: Job[S, T, R]) -> Generator[R]:
    """Runs `job` in this process, with only a few tasks in memory. It is the default `Runner`."""
    tasks = (task for source in job.list_sources() for task in job.create_tasks(source))
    if not job.is_thread_safe:
        for task in tasks:
            yield from job.run_task(task)
        return

    def collect_results(task: T) -> list[R]:
        return list(job.run_task(task))

    thread_count = min(os.cpu_count() or 1, _MAX_THREADS)
    executor = concurrent.futures.ThreadPoolExecutor(thread_count)
    try:
        for results in executor.map(collect_results, tasks, buffersize=2 * thread_count):
            yield from results
    finally:
        executor.shutdown(cancel_futures=True)
