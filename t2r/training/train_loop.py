"""Runs an executor's training steps, and accumulates their metrics and timings."""

import collections
import time

import numpy as np
from absl import logging

from t2r.training.executors import Executor, StepError
from t2r.training.input_pipeline import InputPipeline


class NonFiniteError(StepError):
    """The loss or a variable is NaN or infinite."""


class TrainLoop:
    """Runs training steps, and averages their metrics between two calls of `flush_metrics`.

    Args:
        executor: An executor that has been prepared for training on `pipeline`.
        pipeline: The training batches.
    """

    def __init__(self, executor: Executor, pipeline: InputPipeline) -> None:
        self._executor, self._pipeline = executor, pipeline
        self._failed_step: int | None = None
        self._metric_sums: dict[str, float] = collections.defaultdict(float)
        self._step_count = 0
        # One (step_count, seconds, input_seconds) per `run_steps` call since `flush_metrics`.
        self._call_timings: list[tuple[int, float, float]] = []
        self._total_seconds = self._total_input_seconds = 0.0

    def run_steps(self, start_step: int, step_count: int) -> float:
        """Runs `step_count` steps after `start_step`, and returns their duration in seconds.

        Raises:
            NonFiniteError: The loss of a step is not finite.
        """
        start_time = time.perf_counter()
        with self._pipeline.explain_input_errors():
            outputs = self._executor.run_train_steps(start_step, step_count)
        seconds = time.perf_counter() - start_time
        if outputs.finite_step_count < step_count:
            self._failed_step = start_step + outputs.finite_step_count + 1
            raise NonFiniteError(f"The loss is not finite at step {self._failed_step}.")
        self._call_timings.append((step_count, seconds, outputs.input_seconds))
        for name, total in outputs.sums.items():
            self._metric_sums[name] += total
        self._step_count += step_count
        return seconds

    @property
    def recent_loss(self) -> float:
        """The mean loss since the last flush."""
        return self._metric_sums["loss"] / self._step_count

    def flush_metrics(self) -> dict[str, float]:
        """Returns the metric means, the speed and the input wait fraction, and resets them."""
        if not self._total_seconds and len(self._call_timings) > 1:
            del self._call_timings[0]  # The first call includes compilation.
        timed_step_count, seconds, input_seconds = map(sum, zip(*self._call_timings, strict=True))
        self._total_seconds += seconds
        self._total_input_seconds += input_seconds
        # Rounding makes the means independent of how the steps were divided among calls.
        means = {
            name: float(np.float32(total / self._step_count))
            for name, total in self._metric_sums.items()
        }
        self._metric_sums.clear()
        self._call_timings.clear()
        self._step_count = 0
        speed = {"steps_per_sec": timed_step_count / seconds, "input_wait": input_seconds / seconds}
        return {"loss": means["loss"], **means, **speed}

    def log_input_wait(self) -> None:
        """Logs the fraction of the total training time that the steps spent waiting for input."""
        if self._total_seconds:
            fraction = self._total_input_seconds / self._total_seconds
            logging.info(f"Training waited for input {fraction:.0%} of the time.")

    def describe_non_finite_batch(self) -> str | None:
        """After a non-finite loss, describes the non-finite input that caused it, if any."""
        step = self._failed_step
        return self._pipeline.describe_non_finite_batch(step) if step else None
