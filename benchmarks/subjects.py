"""Runs each benchmark subject in its own process, in alternating rounds.

The speed of a shared machine drifts by tens of percent within a minute. Rounds of about a second
expose all subjects to the same drift.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

_METRIC_PREFIX = "metric:"
_round_start_time: float | None = None


def end_round(item_count: int) -> None:
    """In a subject: reports the rate since the last call, and waits for the next round."""
    global _round_start_time
    is_warmup = _round_start_time is None
    report_metric(0 if is_warmup else item_count / (time.perf_counter() - _round_start_time))
    _round_start_time = time.perf_counter()


def report_metric(metric: float) -> None:
    """In a subject: reports `metric`, and waits for the next round. The first is discarded."""
    print(_METRIC_PREFIX, metric, flush=True)
    if not sys.stdin.readline():
        os._exit(0)


def run_rounds(run_round: Callable[[], object], item_count: int) -> None:
    """In a subject: calls `run_round`, which processes `item_count` items, once per round."""
    while True:
        run_round()
        end_round(item_count)


class SubjectError(RuntimeError):
    """A job's process failed. The message is the end of its standard error."""


class SubjectProcess:
    """A job that runs in a subprocess, with the variables of `environment` added to this one's."""

    def __init__(self, job: tuple, directory: str, environment: dict[str, str]) -> None:
        module, function, *arguments = job
        call = f"job({directory!r}, *{arguments!r})"
        self._stderr_file = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-c", f"from benchmarks.{module} import {function} as job; {call}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr_file,
            text=True,
            cwd=Path(__file__).parent.parent,
            env=os.environ | environment,
        )

    def wait_for_warmup(self) -> None:
        """Blocks until the job reports its first metric or returns.

        Raises:
            SubjectError: The process exited with a nonzero status.
        """
        if self._read_metric() is None and self._process.wait():
            raise self._create_error()

    def run_round(self) -> float:
        """Runs one round and returns its metric.

        Raises:
            SubjectError: The process exited without reporting a metric.
        """
        with contextlib.suppress(BrokenPipeError):  # The read below detects the exit.
            os.write(self._process.stdin.fileno(), b"\n")
        metric = self._read_metric()
        if metric is None:
            raise self._create_error()
        time.sleep(0.1)  # Its threads briefly continue to busy-wait or prefetch.
        return metric

    def close(self) -> None:
        """Closes the job's standard input, which ends it, and waits for its exit."""
        self._process.communicate()

    def _read_metric(self) -> float | None:
        for line in self._process.stdout:
            if line.startswith(_METRIC_PREFIX):
                return float(line.split()[1])
        return None

    def _create_error(self) -> SubjectError:
        status = self._process.wait()
        self._stderr_file.seek(0)
        message = self._stderr_file.read()[-3000:].strip()
        if status <= 0 or not message:  # Standard error does not end with a traceback.
            message += f"\nThe process exited with status {status} before reporting a metric."
        return SubjectError(message.strip())
