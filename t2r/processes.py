"""Runs functions in child processes.

A child is a new interpreter that does not import the parent's main script. It runs in its own
session, so that the parent alone handles Ctrl-C. It exits when its connection to the parent
closes, which also happens when the parent is killed.
"""

import importlib
import multiprocessing
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, cast

import cloudpickle

from t2r.errors import T2RError


class WorkerCrashError(T2RError):
    """A worker process exited before it returned a result."""


class WorkerProcess:
    """A child process that runs one function call at a time. It is not thread-safe.

    The constructor does not wait for the child to start. The child is killed by `close`, by
    garbage collection of this object, and when the parent exits. Functions, arguments and results
    are serialized with cloudpickle, so closures work.

    Args:
        preload_module: A module that the child imports while it waits for the first call.
        isolated: Whether to withhold the parent's `sys.path` and working directory, so that the
            child cannot import the user's modules.
        background: Whether to hide accelerators from the child and suppress its console output.
    """

    def __init__(
        self, preload_module: str = "t2r", isolated: bool = False, background: bool = True
    ) -> None:
        package_parent = Path(__file__).parents[1]
        environment = dict(os.environ)
        import_paths = [str(package_parent), os.getenv("PYTHONPATH", "")] if isolated else sys.path
        environment["PYTHONPATH"] = os.pathsep.join(map(str, import_paths))
        if background:
            environment |= {"CUDA_VISIBLE_DEVICES": "-1", "TPU_LOAD_LIBRARY": "0"}
        self._stderr_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._connection, child_connection = multiprocessing.Pipe()
        with child_connection:
            descriptor = child_connection.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(descriptor), preload_module],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL if background else None,
                stderr=self._stderr_file if background else None,
                pass_fds=[descriptor],
                cwd=package_parent if isolated else None,
                env=environment,
                start_new_session=True,
            )
        self._finalizer = weakref.finalize(
            self, _kill_process, self._process, self._connection, self._stderr_file
        )

    def is_running(self) -> bool:
        """Returns whether the child process has not exited."""
        return self._process.poll() is None

    def call[**P, R](self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs `function(*args, **kwargs)` in the child, and returns as `get_result` does."""
        self.submit(function, *args, **kwargs)
        return cast(R, self.get_result())

    def submit[**P](self, function: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        """Starts `function(*args, **kwargs)` in the child, without waiting for the result."""
        request = cloudpickle.dumps((function, args, kwargs))
        try:
            self._connection.send_bytes(request)
        except ConnectionError:
            raise self._create_crash_error() from None

    def has_result(self) -> bool:
        """Returns whether `get_result` would return or raise without blocking."""
        return self._connection.poll()

    def get_result(self) -> object:
        """Waits for the submitted call, and returns its result or raises its exception.

        Raises:
            WorkerCrashError: The child exited before the call returned.
        """
        try:
            result, traceback_text = self._connection.recv()
        except EOFError, OSError:
            raise self._create_crash_error() from None
        if traceback_text:
            raise result from RuntimeError(f"In the worker process:\n{traceback_text}")
        return result

    def close(self) -> None:
        """Kills the child, even during a call, and waits for it to exit."""
        self._finalizer()

    def _create_crash_error(self) -> WorkerCrashError:
        message = f"A worker process exited with status {self._process.wait()}."
        self._stderr_file.seek(0)
        if lines := self._stderr_file.read().decode(errors="replace").strip().splitlines():
            message += f" Its last output was: {lines[-1]}"
        return WorkerCrashError(message)


class WorkerPool:
    """Runs calls from several threads in worker processes, which start at the first call.

    The workers share the parent's console and accelerators.

    Args:
        worker_count: The number of processes.
    """

    def __init__(self, worker_count: int) -> None:
        self._unstarted_count = worker_count
        self._start_lock = threading.Lock()
        self._idle_workers: queue.SimpleQueue[WorkerProcess] = queue.SimpleQueue()

    def call[**P, R](self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Waits for an idle worker, and returns the result of its `WorkerProcess.call`."""
        with self._start_lock:
            while self._unstarted_count:
                self._idle_workers.put(WorkerProcess(background=False))
                self._unstarted_count -= 1
        worker = self._idle_workers.get()
        try:
            return worker.call(function, *args, **kwargs)
        finally:
            self._idle_workers.put(worker)


def _kill_process(
    process: subprocess.Popen[bytes], connection: Connection, stderr_file: IO[bytes]
) -> None:
    process.kill()
    process.wait()
    connection.close()
    stderr_file.close()


def _serve_requests(descriptor: int, preload_module: str) -> None:
    """Runs the child's main loop."""
    os.set_inheritable(descriptor, False)  # A grandchild must not keep the connection open.
    connection = Connection(descriptor)
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def receive_requests() -> None:
        """Runs in a thread, in order to detect the parent's exit during a call."""
        try:
            while True:
                requests.put(connection.recv_bytes())
        finally:
            os._exit(0)

    threading.Thread(target=receive_requests, daemon=True).start()
    importlib.import_module(preload_module)
    while True:
        response = _run_request(requests.get())
        sys.stdout.flush()  # The child is killed, so it flushes nothing at exit.
        connection.send_bytes(response)


def _run_request(request: bytes) -> bytes:
    """Returns the pickle of (result, None) or of (exception, traceback text)."""
    try:
        function, args, kwargs = pickle.loads(request)
        return cloudpickle.dumps((function(*args, **kwargs), None))
    except Exception as error:
        traceback_text = traceback.format_exc()
        try:
            response = cloudpickle.dumps((error, traceback_text))
            pickle.loads(response)  # Fails for exceptions with a custom constructor.
        except Exception:
            error_type = T2RError if isinstance(error, T2RError) else RuntimeError
            response = pickle.dumps((error_type(str(error)), traceback_text))
        return response


if __name__ == "__main__":
    _serve_requests(int(sys.argv[1]), sys.argv[2])
