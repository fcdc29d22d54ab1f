"""Runs many training steps in each call of a TensorFlow graph."""

import functools
import time
from collections.abc import Callable

import tensorflow as tf
from absl import logging

from t2r.graphs.inspection import get_op_types, has_stateful_random_ops
from t2r.models import BuiltModel
from t2r.preprocessors.abstract_preprocessor import Batch
from t2r.training.executors.protocol import StepOutputs
from t2r.training.executors.xla_choice import find_reason_against_xla
from t2r.training.input_pipeline import InputPipeline

type _Step = tf.types.experimental.ConcreteFunction
type _BatchFn = Callable[[tf.Tensor], tuple[Batch, tf.Tensor | int]]  # Also gives the input wait.
type _Totals = tuple[tf.Tensor, tf.Tensor, tf.Tensor]  # The fields of StepOutputs.


class TensorFlowLoop:
    """Runs a training step repeatedly inside a `tf.while_loop`.

    Args:
        trace_step: Takes a batch spec and `jit_compile`, and returns the traced step.
        pipeline: The training batches, starting at the current step.
        built_model: The model.
        device_kind: 'cpu' or 'gpu'.
        jit_compile: Whether to use XLA. None decides from the step's ops, and disables XLA if
            compilation fails.
    """

    def __init__(
        self,
        trace_step: Callable[[Batch, bool], _Step],
        pipeline: InputPipeline,
        built_model: BuiltModel,
        device_kind: str,
        jit_compile: bool | None,
    ) -> None:
        self._trace_step = trace_step
        self._pipeline = pipeline
        first_stream, *other_streams = pipeline.streams
        self._steps = [trace_step(first_stream.batch_spec, False)]
        self._output_names = sorted(self._steps[0].structured_outputs)
        self._use_xla = self._choose_xla(jit_compile, device_kind, built_model)
        self._may_fall_back = self._use_xla and jit_compile is None

        # XLA can compile the entire loop if the batches are stacked in one tensor.
        self._stack_size = first_stream.stack_size if self._use_xla else 0
        if self._use_xla and not self._stack_size:
            self._steps = [trace_step(stream.batch_spec, True) for stream in pipeline.streams]
        else:
            self._steps += [trace_step(stream.batch_spec, False) for stream in other_streams]
        self._iterators = [
            stream.iterate_stacks() if self._stack_size else stream.iterate_batches()
            for stream in pipeline.streams
        ]
        self._stack_position = self._stack_size
        zero_sums = tf.zeros([len(self._output_names)], tf.float64)
        self._initial_totals = (zero_sums, tf.constant(0), tf.constant(0, tf.float64))
        self._create_loops()

    def run_steps(self, first_step: int, step_count: int) -> StepOutputs:
        """Implements `Executor.run_train_steps`."""
        self._totals = self._initial_totals
        stack_seconds = 0.0
        if self._stack_size:
            stack_seconds = self._run_stacks(step_count)
        else:
            for stream, count in self._pipeline.get_stream_segments(first_step, step_count):
                self._call_loop(stream, self._iterators[stream], _get_constant(count))
        sums, finite_step_count, input_seconds = (total.numpy().tolist() for total in self._totals)
        named_sums = dict(zip(self._output_names, sums, strict=True))
        return StepOutputs(named_sums, finite_step_count, input_seconds + stack_seconds)

    def close_input(self) -> None:
        """Releases the input iterators, which stops their threads."""
        self._iterators = []

    def _choose_xla(
        self, jit_compile: bool | None, device_kind: str, built_model: BuiltModel
    ) -> bool:
        op_types = get_op_types(self._steps[0])
        if has_stateful_random_ops(op_types):
            logging.warning(
                "The model draws from tf.random, whose state is not checkpointed. To resume runs "
                "exactly, use keras.random with a SeedGenerator."
            )
        if jit_compile is not None:
            logging.info(f"XLA {'enabled' if jit_compile else 'disabled'}: {jit_compile=}.")
            return jit_compile
        batch_spec = self._pipeline.streams[0].batch_spec
        if reason := find_reason_against_xla(op_types, batch_spec, device_kind, built_model):
            logging.info(f"XLA disabled: {reason}.")
            return False
        logging.info("XLA enabled: static shapes and no host callbacks.")
        return True

    def _create_loops(self) -> None:
        loop_fn = self._run_from_stack if self._stack_size else self._run_from_iterator
        jit_compile = self._stack_size > 0 and self._use_xla
        self._loops = [
            tf.function(functools.partial(loop_fn, step), autograph=False, jit_compile=jit_compile)
            for step in self._steps
        ]

    def _run_from_iterator(
        self, step: _Step, iterator: tf.data.Iterator, step_count: tf.Tensor, totals: _Totals
    ) -> _Totals:
        return self._repeat_step(step, lambda _: _read_timed_batch(iterator), 0, step_count, totals)

    def _run_from_stack(
        self, step: _Step, stack: Batch, begin: tf.Tensor, end: tf.Tensor, totals: _Totals
    ) -> _Totals:
        def get_batch(index: tf.Tensor) -> tuple[Batch, int]:
            return tf.nest.map_structure(lambda tensor: tensor[index], stack), 0

        return self._repeat_step(step, get_batch, begin, end, totals)

    def _repeat_step(
        self, step: _Step, get_batch: _BatchFn, begin: tf.Tensor, end: tf.Tensor, totals: _Totals
    ) -> _Totals:
        """Builds the loop that runs `step` for the indices from `begin` to `end`, exclusive."""

        def run_step(index: tf.Tensor, totals: _Totals) -> tuple[tf.Tensor, _Totals]:
            sums, finite_step_count, input_seconds = totals
            batch, seconds = get_batch(index)
            # If reading fails, no part of the step may run, so that the state can be saved.
            with tf.control_dependencies([seconds] if tf.is_tensor(seconds) else []):
                means = step(batch)
            sums += tf.cast(tf.stack([means[name] for name in self._output_names]), tf.float64)
            is_finite = tf.math.is_finite(sums[self._output_names.index("loss")])
            finite_step_count += tf.cast(is_finite, tf.int32)
            return index + 1, (sums, finite_step_count, input_seconds + seconds)

        return tf.while_loop(
            lambda index, _: index < end, run_step, (begin, totals), parallel_iterations=1
        )[1]

    def _run_stacks(self, step_count: int) -> float:
        """Runs `step_count` steps on stacked batches. Returns the input wait in seconds."""
        input_seconds = 0.0
        while step_count:
            if self._stack_position == self._stack_size:
                start_time = time.perf_counter()
                self._stack = next(self._iterators[0])
                self._stack_position = 0
                input_seconds += time.perf_counter() - start_time
            begin = self._stack_position
            end = self._stack_position = min(begin + step_count, self._stack_size)
            self._call_loop(0, self._stack, _get_constant(begin), _get_constant(end))
            step_count -= end - begin
        return input_seconds

    def _call_loop(self, stream_index: int, *arguments: object) -> None:
        try:
            self._totals = self._loops[stream_index](*arguments, self._totals)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            if not self._may_fall_back or self._pipeline.is_input_error(error):
                raise
            # Compilation precedes execution, so no variable has changed.
            logging.info("XLA disabled: compilation failed.")
            self._may_fall_back = self._use_xla = False
            if not self._stack_size:
                streams = self._pipeline.streams
                self._steps = [self._trace_step(stream.batch_spec, False) for stream in streams]
                self._iterators[stream_index] = streams[stream_index].iterate_batches()
                arguments = (self._iterators[stream_index], *arguments[1:])
            self._create_loops()
            self._call_loop(stream_index, *arguments)
        self._may_fall_back = False


_get_constant = functools.lru_cache(maxsize=64)(tf.constant)


def _read_timed_batch(iterator: tf.data.Iterator) -> tuple[Batch, tf.Tensor]:
    start_time = tf.timestamp()
    with tf.control_dependencies([start_time]):
        batch = next(iterator)
    with tf.control_dependencies(tf.nest.flatten(batch)):
        seconds = tf.timestamp() - start_time
    # If the step started earlier, its ops would delay the timestamp op and count as input wait.
    with tf.control_dependencies([seconds]):
        return tf.nest.map_structure(tf.identity, batch), seconds
