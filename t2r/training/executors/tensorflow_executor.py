"""Runs steps with TensorFlow's own runtime, on one device."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import override

import numpy as np
import tensorflow as tf

from t2r.models import BuiltModel
from t2r.preprocessors.abstract_preprocessor import Batch
from t2r.training.eval_step import EvalStep
from t2r.training.executors.cpu_tuning import split_tower_batches
from t2r.training.executors.fused_batch_norm import fuse_batch_norms
from t2r.training.executors.protocol import Executor, StepOutputs
from t2r.training.executors.tensorflow_loop import TensorFlowLoop
from t2r.training.input_pipeline import InputPipeline
from t2r.training.schedule import Schedule
from t2r.training.train_step import Means, TrainStep

_Shapes = tuple[tuple[int | None, ...], ...]


class TensorFlowExecutor(Executor):
    """An Executor whose state is the variables themselves. See `create_executor` for arguments."""

    def __init__(
        self,
        built_model: BuiltModel,
        variables: Mapping[str, tf.Variable],
        device_kind: str,
        jit_compile: bool | None,
    ) -> None:
        self.eval_step = EvalStep(built_model)
        self._built_model = built_model
        self._variables = variables
        self._device_kind = device_kind
        self._jit_compile = jit_compile
        self._eval_functions: dict[_Shapes, tf.types.experimental.ConcreteFunction] = {}

    @override
    def prepare_training(
        self, train_step: TrainStep, pipeline: InputPipeline, schedule: Schedule
    ) -> None:
        trace_fn = functools.partial(self._trace_step, train_step)
        self._loop = TensorFlowLoop(
            trace_fn, pipeline, self._built_model, self._device_kind, self._jit_compile
        )

    @override
    def prepare_evaluation(self, batches: Iterator[Batch]) -> None:
        """Does nothing, since building the model has already run its evaluation step."""

    @override
    def run_train_steps(self, first_step: int, step_count: int) -> StepOutputs:
        return self._loop.run_steps(first_step, step_count)

    @override
    def close_input(self) -> None:
        self._loop.close_input()

    @override
    def enter_evaluation(self) -> contextlib.AbstractContextManager[None]:
        return self._built_model.averaged()

    @override
    def run_eval_step(self, batch: Batch, batch_spec: Batch) -> dict[str, float]:
        row_count = len(tf.nest.flatten(batch)[0])
        spec = tf.nest.map_structure(
            lambda leaf: tf.TensorSpec([row_count, *leaf.shape[1:]], leaf.dtype), batch_spec
        )
        shapes = tuple(tuple(leaf.shape) for leaf in tf.nest.flatten(spec))
        if shapes not in self._eval_functions:
            self._eval_functions[shapes] = self._trace_step(self.eval_step, spec)
        return {name: float(mean) for name, mean in self._eval_functions[shapes](batch).items()}

    @override
    def read_state(self, keys: Iterable[str]) -> dict[str, np.ndarray]:
        return {key: self._variables[key].numpy() for key in keys}

    @override
    def write_state(self, state: Mapping[str, np.ndarray]) -> None:
        for key, array in state.items():
            self._variables[key].assign(array)

    @override
    def expose_variables(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @override
    def start_profile(self, log_directory: Path) -> None:
        tf.profiler.experimental.start(str(log_directory))

    @override
    def stop_profile(self) -> None:
        tf.profiler.experimental.stop()

    def _trace_step(
        self, step: Callable[[Batch], Means], batch_spec: Batch, jit_compile: bool = False
    ) -> tf.types.experimental.ConcreteFunction:
        layers = self._built_model.layers
        function = tf.function(lambda batch: step(batch), autograph=False, jit_compile=jit_compile)
        cpu_layers = layers if self._device_kind == "cpu" else []
        with fuse_batch_norms(layers), split_tower_batches(cpu_layers):
            return function.get_concrete_function(batch_spec)
