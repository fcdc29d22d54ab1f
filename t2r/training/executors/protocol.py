"""The interface through which the trainer runs steps and accesses state."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from t2r.errors import T2RError
from t2r.preprocessors.abstract_preprocessor import Batch
from t2r.training.eval_step import EvalStep
from t2r.training.input_pipeline import InputPipeline
from t2r.training.schedule import Schedule
from t2r.training.train_step import TrainStep


class StepError(T2RError):
    """A step failed. The executor's state is invalid and must not be saved."""


@dataclasses.dataclass(frozen=True)
class StepOutputs:
    """The aggregated results of consecutive training steps.

    Attributes:
        sums: For each loss and metric name, the sum over the steps of its batch mean.
        finite_step_count: The number of steps before the first step with a non-finite loss.
        input_seconds: The time that the devices waited for input.
    """

    sums: dict[str, float]
    finite_step_count: int
    input_seconds: float


class Executor(Protocol):
    """Owns the state of a run. A step is the single-device computation on the global batch.

    With several hosts, all must make the same calls in the same order.

    Attributes:
        eval_step: The computation that `run_eval_step` runs.
        step_multiple: `run_train_steps` is fastest if both its arguments are multiples of this.
    """

    eval_step: EvalStep
    step_multiple: int = 1

    def prepare_training(
        self, train_step: TrainStep, pipeline: InputPipeline, schedule: Schedule
    ) -> None:
        """Traces the training step. Call it once, before `run_train_steps`.

        Args:
            train_step: The computation on one global batch.
            pipeline: The training batches, starting at the current step.
            schedule: The logging and checkpoint intervals, which determine `step_multiple`.

        Raises:
            T2RError: The step cannot run on the devices.
        """

    def prepare_evaluation(self, batches: Iterator[Batch]) -> None:
        """Raises a T2RError if the evaluation step cannot run on the first of `batches`."""

    def run_train_steps(self, first_step: int, step_count: int) -> StepOutputs:
        """Trains on the next `step_count` batches of the pipeline.

        Args:
            first_step: The number of steps that the run has completed.
            step_count: The number of steps to run.

        Raises:
            StepError: An assertion or a device failed in the JAX executor.
        """

    def close_input(self) -> None:
        """Stops the threads that prefetch training batches."""

    def enter_evaluation(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context for `run_eval_step` calls, which use the averaged weights, if any.

        After the context exits, the model's Keras metrics contain the updates of those calls.
        """

    def run_eval_step(self, batch: Batch, batch_spec: Batch) -> dict[str, float]:
        """Returns the mean of each loss and metric over one batch.

        Args:
            batch: Preprocessed (features, labels) with any number of rows.
            batch_spec: The `element_spec` of the dataset that produced `batch`.
        """

    def read_state(self, keys: Iterable[str]) -> dict[str, np.ndarray]:
        """Returns the current values of `keys`. The caller must not modify the arrays."""

    def write_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Replaces the values of the keys in `state`."""

    def expose_variables(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which the variables hold the state, and assignments update it."""

    def start_profile(self, log_directory: Path) -> None:
        """Starts a TensorBoard profiler trace in `log_directory`."""

    def stop_profile(self) -> None:
        """Stops the profiler trace and writes it."""
