"""Runs a job as a Beam pipeline.

Workers write the results of each task to a shared directory, in a file whose name is the task's
index. The calling process then reads the files in order, as it reads the results of its threads.
"""

import contextlib
import os
import pickle
import posixpath
import tempfile
import uuid
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners import PipelineRunner, create_runner
from apache_beam.runners.direct.direct_runner import SwitchingDirectRunner
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from t2r.batch.beam.grpc_loopback import bind_servers_to_loopback
from t2r.batch.beam.tasks import distribute_tasks, run_task
from t2r.batch.jobs import Job
from t2r.errors import T2RError, format_suggestion
from t2r.io import filesystem
from t2r.io.atomic import stage_path, write_atomically
from t2r.io.file_patterns import expand_glob


class BeamRunner:
    """Runs a job on Apache Beam. Pass it as the `runner` of `predict` or `transform`.

    Args:
        flags: Beam's options, such as `['--runner=FnApiRunner', '--direct_num_workers=2']`.
            Any runner except FnApiRunner needs `--temp_location`. DirectRunner means FnApiRunner.

    Raises:
        T2RError: A flag or the runner is unknown, or `--temp_location` is missing.
    """

    def __init__(self, flags: Sequence[str]) -> None:
        self._flags = list(flags)
        options = PipelineOptions(self._flags).get_all_options(display_warnings=False)
        all_options = PipelineOptions(self._flags).get_all_options(retain_unknown_options=True)
        if unknown_names := all_options.keys() - options.keys():
            name = min(unknown_names)
            raise T2RError(
                f"Neither t2r nor Beam takes --{name}. {format_suggestion(name, options)}"
            )
        self._runner_class = _resolve_runner_class(options["runner"] or "FnApiRunner")
        self._is_local = issubclass(self._runner_class, FnApiRunner)
        self._temp_location = options["temp_location"]
        if not (self._temp_location or self._is_local):
            raise T2RError(
                "Pass --temp_location: a directory that the workers and this process share."
            )

    def __call__[S, T, R](self, job: Job[S, T, R]) -> Generator[R]:
        parent = self._temp_location or tempfile.gettempdir()
        if filesystem.is_local(parent):
            _, parent = filesystem.resolve_filesystem(parent)  # Workers need an absolute path.
        directory = posixpath.join(parent, f"t2r-{uuid.uuid4().hex}")
        filesystem.make_directories(directory)
        try:
            if filesystem.is_local(directory) and self._is_local:
                os.chmod(directory, 0o700)
            self._run_pipeline(job, directory)
            # Error files are ignored here, because a runner may have retried a task successfully.
            for path in expand_glob(f"{directory}/results-*"):
                with filesystem.open_file(path) as file, contextlib.suppress(EOFError):
                    while True:
                        yield pickle.load(file)
                filesystem.remove_path(path)
        finally:
            filesystem.remove_path(directory)

    def _run_pipeline[S, T, R](self, job: Job[S, T, R], directory: str) -> None:
        pipeline = beam.Pipeline(self._runner_class(), PipelineOptions(self._flags))
        worker = _Worker(job, directory)
        tasks = distribute_tasks(pipeline, job.list_sources(), worker.create_tasks)
        tasks | "Run tasks" >> beam.MapTuple(worker.write_results)
        try:
            with bind_servers_to_loopback() if self._is_local else contextlib.nullcontext():
                state = pipeline.run().wait_until_finish()
        except Exception as error:
            if error_paths := expand_glob(f"{directory}/error-*"):
                raise T2RError(filesystem.read_bytes(error_paths[0]).decode()) from error
            raise
        if state != "DONE":
            raise T2RError(f"The pipeline ended in the state {state}.")


class _Worker[S, T, R]:
    """The part of the runner that executes in Beam's workers, and writes to `directory`."""

    def __init__(self, job: Job[S, T, R], directory: str) -> None:
        self._job = job
        self._directory = directory

    def create_tasks(self, source: S) -> Iterator[T]:
        """Yields the tasks of one source."""
        with self._record_error(""):
            yield from self._job.create_tasks(source)

    def write_results(self, indices: tuple[int, int], task: Any) -> None:
        """Runs `task`, and pickles its results to one file, which a retry replaces."""
        task_name = "{:09d}-{:012d}".format(*indices)
        with (
            self._record_error(task_name),
            stage_path(f"{self._directory}/results-{task_name}") as path,
            filesystem.open_file(path, "wb") as file,
        ):
            for result in run_task(task, self._job):
                pickle.dump(result, file)

    @contextlib.contextmanager
    def _record_error(self, task_name: str) -> Iterator[None]:
        """Writes an error's message to a file, because a runner returns only traceback text."""
        try:
            yield
        except Exception as error:
            message = str(error) if isinstance(error, T2RError) else f"A worker failed: {error!r}"
            content = message.encode(errors="backslashreplace")
            write_atomically(f"{self._directory}/error-{task_name}", content)
            raise


def _resolve_runner_class(name: str) -> type[PipelineRunner]:
    """Maps DirectRunner to its fallback FnApiRunner, since it would first download a binary."""
    if name.lower().removesuffix("runner") == "fnapi":
        return FnApiRunner
    try:
        runner = create_runner(name)
    except (ValueError, ImportError, AttributeError) as error:
        raise T2RError(str(error)) from error
    return FnApiRunner if isinstance(runner, SwitchingDirectRunner) else type(runner)
