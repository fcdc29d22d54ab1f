"""Runs steps through JAX, on any number of devices and hosts."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import override

import jax
import numpy as np
import tensorflow as tf
from absl import logging

from t2r.errors import T2RError
from t2r.jax_runtime.input_queue import HostStack, InputQueue
from t2r.jax_runtime.programs import LoweredStep
from t2r.jax_runtime.runner import StepRunner
from t2r.jax_runtime.scan_length import choose_scan_length
from t2r.jax_runtime.sharding import Layout
from t2r.models import BuiltModel
from t2r.models.core.tracking import get_tf_variable
from t2r.preprocessors.abstract_preprocessor import Batch
from t2r.training.devices import Devices
from t2r.training.eval_step import EvalStep
from t2r.training.executors.protocol import Executor, StepError, StepOutputs
from t2r.training.executors.step_lowering import StepLowerer
from t2r.training.executors.variable_mirror import VariableMirror
from t2r.training.input_pipeline import BatchStream, InputPipeline
from t2r.training.schedule import Schedule
from t2r.training.train_step import TrainStep

_Shapes = tuple[tuple[int, ...], ...]


class JaxExecutor(Executor):
    """An Executor whose state stays on the devices. See `create_executor` for the arguments."""

    def __init__(
        self,
        built_model: BuiltModel,
        variables: Mapping[str, tf.Variable],
        devices: Devices,
        fsdp: bool,
        cache_directory: Path | None,
    ) -> None:
        self.eval_step = EvalStep(built_model)
        self._built_model = built_model

        self._lowerer = StepLowerer(built_model, variables)
        self._runner = StepRunner(Layout.create(devices.jax_devices, fsdp), cache_directory)
        self._mirror = VariableMirror(self._runner, self._lowerer.variables, devices)
        self._train_steps: dict[_Shapes, LoweredStep] = {}
        self._eval_steps: dict[_Shapes, LoweredStep] = {}

    @override
    def prepare_training(
        self, train_step: TrainStep, pipeline: InputPipeline, schedule: Schedule
    ) -> None:
        self._train_step = train_step
        self._pipeline = pipeline
        layout = self._runner.layout
        self._queues = [InputQueue(_read_stacks(stream), layout) for stream in pipeline.streams]
        if not all(stream.has_static_shapes for stream in pipeline.streams):
            hint = "Use a BucketedInputGenerator, or pad to a fixed size in a preprocessor."
            if layout.mesh.is_multi_process:
                raise T2RError(f"Batches vary in shape, so host shards would not match. {hint}")
            logging.warning(f"Batches vary in shape, and each new shape is compiled. {hint}")
            return
        for stream in pipeline.streams:
            specs = tf.nest.flatten(stream.batch_spec)
            shapes = tuple((stream.batch_size, *spec.shape[1:]) for spec in specs)
            step = self._get_train_step(shapes)
        if len(pipeline.streams) == 1:
            period = schedule.steps_per_call or math.gcd(
                schedule.log_interval, schedule.checkpoint_interval
            )
            is_requested = bool(schedule.steps_per_call)
            self.step_multiple = choose_scan_length(step, layout, period, is_requested)

    @override
    def prepare_evaluation(self, batches: Iterator[Batch]) -> None:
        if batch := next(batches, None):
            self._get_eval_step(batch)

    @override
    def run_train_steps(self, first_step: int, step_count: int) -> StepOutputs:
        scans = self._plan_scans(first_step, step_count)
        # The first scan of the next call is prefetched, but not run.
        scans.append(self._plan_scans(first_step + step_count, self.step_multiple)[0])
        results: list[jax.Array] = []
        input_seconds = 0.0
        self._mirror.invalidate_copies()
        with _translate_runtime_errors():
            for (stream, length), (next_stream, next_length) in itertools.pairwise(scans):
                stack = self._queues[stream].dequeue_stack(length)
                step = self._get_train_step(tuple(array.shape[1:] for array in stack))
                results.append(self._runner.run_stack(step, stack))
                start_time = time.perf_counter()
                self._queues[next_stream].prefetch_stack(next_length)
                # If the scan is still running, the devices did not wait for the prefetch.
                if results[-1].is_ready():  # type: ignore[attr-defined]
                    input_seconds += time.perf_counter() - start_time
            rows = np.concatenate(jax.device_get(results))
        columns = self._unpack_outputs(step, rows, first_step)
        is_finite = np.isfinite(columns["loss"])
        sums = {name: float(column.sum(dtype=np.float64)) for name, column in columns.items()}
        return StepOutputs(sums, int(np.cumprod(is_finite).sum()), input_seconds)

    @override
    def close_input(self) -> None:
        self._queues = []

    @override
    @contextlib.contextmanager
    def enter_evaluation(self) -> Iterator[None]:
        get_key = self._lowerer.get_key
        metric_keys = list(map(get_key, self._built_model.metric_variables))
        self._mirror.upload_changes()
        self._mirror.upload_values(metric_keys)
        self.write_state({self._lowerer.draw_counter_key: np.zeros((), np.int64)})
        yield
        # Evaluation can also change non-trainable variables, such as seed states.
        variables = self._built_model.variables.values()
        keys = [get_key(get_tf_variable(state)) for state in variables if not state.trainable]
        self._mirror.download_values(key for key in metric_keys + keys if key in self._runner.state)

    @override
    def run_eval_step(self, batch: Batch, batch_spec: Batch) -> dict[str, float]:
        step = self._get_eval_step(batch)
        with _translate_runtime_errors():
            row = np.asarray(self._runner.run_batch(step, _get_array_views(batch)))
        columns = self._unpack_outputs(step, row[None])
        return {name: float(column[0]) for name, column in columns.items()}

    @override
    def read_state(self, keys: Iterable[str]) -> dict[str, np.ndarray]:
        keys = list(keys)
        self._mirror.upload_missing_variables(keys)
        with _translate_runtime_errors():
            return self._mirror.read_values(keys)

    @override
    def write_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._runner.write_state(state)
        self._mirror.download_values(state)

    @override
    def expose_variables(self) -> contextlib.AbstractContextManager[None]:
        return self._mirror.expose_variables()

    @override
    def start_profile(self, log_directory: Path) -> None:
        jax.profiler.start_trace(log_directory)

    @override
    def stop_profile(self) -> None:
        jax.profiler.stop_trace()

    def _get_train_step(self, shapes: _Shapes) -> LoweredStep:
        if shapes not in self._train_steps:
            spec = _replace_shapes(self._pipeline.streams[0].batch_spec, shapes)
            self._train_steps[shapes] = self._lowerer.lower_train_step(self._train_step, spec)
            self._mirror.upload_missing_variables(self._train_steps[shapes].state_keys)
        return self._train_steps[shapes]

    def _get_eval_step(self, batch: Batch) -> LoweredStep:
        shapes = tuple(tuple(tensor.shape) for tensor in tf.nest.flatten(batch))
        if shapes not in self._eval_steps:
            spec = _replace_shapes(batch, shapes)
            self._eval_steps[shapes] = self._lowerer.lower_eval_step(self.eval_step, spec)
            self._mirror.upload_missing_variables(self._eval_steps[shapes].state_keys)
        return self._eval_steps[shapes]

    def _plan_scans(self, first_step: int, step_count: int) -> list[tuple[int, int]]:
        """Returns (stream index, length) for each scan. Each distinct length is compiled."""
        length = self.step_multiple
        if length == 1:
            segments = self._pipeline.get_stream_segments(first_step, step_count)
            return [(stream, 1) for stream, count in segments for _ in range(count)]
        leading_count = min(-first_step % length, step_count)
        scan_count, trailing_count = divmod(step_count - leading_count, length)
        return [(0, 1)] * leading_count + [(0, length)] * scan_count + [(0, 1)] * trailing_count

    def _unpack_outputs(
        self, step: LoweredStep, rows: np.ndarray, first_step: int | None = None
    ) -> dict[str, np.ndarray]:
        """Returns the means by name, with one value for each step.

        Raises:
            StepError: An assertion of the model failed.
        """
        if rows[:, -1].any():
            index = np.flatnonzero(rows[:, -1])[0]
            phase = "in evaluation" if first_step is None else f"at step {first_step + index + 1}"
            description = self._lowerer.describe_assertion(int(rows[index, -1]))
            raise StepError(f"An assertion failed {phase}: {description}")
        return dict(zip(step.output_names[:-1], rows.T[:-1], strict=True))


@contextlib.contextmanager
def _translate_runtime_errors() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        message = str(error).strip().splitlines()[0]
        if error.error_code_string == "RESOURCE_EXHAUSTED":
            message += " Lower batch_size, raise gradient_accumulation_steps, or set fsdp = True."
        raise StepError(f"The step failed on the devices: {message}") from error


def _read_stacks(stream: BatchStream) -> Iterator[HostStack]:
    if stream.stack_size > 1:
        return map(_get_array_views, stream.iterate_stacks())
    return (
        [array[None] for array in _get_array_views(batch)] for batch in stream.iterate_batches()
    )


def _get_array_views(batch: Batch) -> list[np.ndarray]:
    """Returns views of the tensors. `Tensor.numpy` would copy them."""
    return [np.asarray(tensor._numpy()) for tensor in tf.nest.flatten(batch)]


def _replace_shapes(batch: Batch, shapes: _Shapes) -> Batch:
    dtypes = [tensor.dtype for tensor in tf.nest.flatten(batch)]
    return tf.nest.pack_sequence_as(batch, list(map(tf.TensorSpec, shapes, dtypes, strict=True)))
