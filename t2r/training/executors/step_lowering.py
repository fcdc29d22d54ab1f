"""Lowers a model's training and evaluation steps for the JAX runtime."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping

import tensorflow as tf
from absl import logging

from t2r.graphs.inspection import get_op_types
from t2r.jax_runtime.programs import LoweredStep
from t2r.models import BuiltModel
from t2r.models.core.tracking import get_tf_variable
from t2r.models.maml.task_map import use_task_mapper
from t2r.modes import ModeKeys
from t2r.patching import patch_attribute
from t2r.preprocessors.abstract_preprocessor import Batch
from t2r.training.eval_step import EvalStep
from t2r.training.executors import lowering_errors
from t2r.training.executors.function_lowering import (
    CompilerError,
    ConcreteFunction,
    get_variables,
    lower_function,
)
from t2r.training.executors.op_rewriting import OpRewriter, retrace_nested_functions
from t2r.training.executors.op_substitutes import RANDOM_SUBSTITUTES, substitute_ops
from t2r.training.executors.source_lines import LocatedOp, SourceLines
from t2r.training.executors.task_lowering import TaskMapper
from t2r.training.executors.xla_choice import find_reason_against_xla
from t2r.training.train_step import Means, TrainStep

FAILED_ASSERTION = "failed assertion"  # The last output of each step. See OpRewriter.


class StepLowerer:
    """Lowers the steps of one model, and gives each variable the same state key in all of them.

    Args:
        built_model: The model.
        variables: The variables that already have keys, such as the checkpoint's.

    Attributes:
        variables: `variables`, and each other variable that a step uses under `transient/<index>`.
    """

    def __init__(self, built_model: BuiltModel, variables: Mapping[str, tf.Variable]) -> None:
        self.variables = dict(variables)
        self._built_model = built_model
        self._rewriter = OpRewriter(built_model.seed)
        self._keys = {id(variable): key for key, variable in variables.items()}

    @property
    def draw_counter_key(self) -> str:
        """The state key of `OpRewriter.draw_counter`."""
        return self.get_key(self._rewriter.draw_counter)

    def describe_assertion(self, assertion_id: int) -> str:
        """Returns the source line and message for a value of the FAILED_ASSERTION output."""
        return self._rewriter.assertions[assertion_id - 1]

    def lower_train_step(self, step: TrainStep, batch_spec: Batch) -> LoweredStep:
        """Lowers `step` for one global batch, or raises a LoweringError with the op and line."""

        def run_step(batch: Batch) -> Means:
            self._rewriter.reset_draws(step.optimizer.iterations)
            return step(batch)

        return self._lower_step(run_step, batch_spec, ModeKeys.TRAIN)

    def lower_eval_step(self, step: EvalStep, batch_spec: Batch) -> LoweredStep:
        """Like `lower_train_step`, but the result reads the averaged weights, if there are any."""
        lowered_step = self._lower_step(step, batch_spec, ModeKeys.EVAL)
        variables = self._built_model.trainable_variables
        average_keys = {
            self.get_key(get_tf_variable(variables[name])): self.get_key(average)
            for name, average in self._built_model.averages.items()
        }
        keys = tuple(average_keys.get(key, key) for key in lowered_step.state_keys)
        return dataclasses.replace(lowered_step, state_keys=keys)

    def locate_ops(self, step: Callable[[Batch], Means], batch_spec: Batch) -> list[LocatedOp]:
        """Returns each op of `step` with its source line. It requires another, slower trace."""
        lines = SourceLines()
        with lines.record_lines():
            function, mapper, _ = self._trace_step(step, batch_spec)
        return _list_ops([function, *mapper.functions], lines)

    def get_key(self, variable: tf.Variable) -> str:
        """Returns the state key of `variable`, and assigns a transient key if it has none."""
        key = self._keys.setdefault(id(variable), f"transient/{len(self._keys)}")
        self.variables[key] = variable
        return key

    def _lower_step(
        self, step: Callable[[Batch], Means], batch_spec: Batch, mode: ModeKeys
    ) -> LoweredStep:
        if problems := lowering_errors.find_invalid_inputs(batch_spec):
            raise lowering_errors.LoweringError(mode, problems)
        # Random draws must equal those of the TensorFlow executor on a CPU, which uses non-XLA
        # kernels in evaluation, and in training if it disables XLA for the step.
        function, mapper, names = self._trace_step(step, batch_spec, mode == ModeKeys.EVAL)
        op_types = set().union(*map(get_op_types, [function, *mapper.functions]))
        has_draws = mode == ModeKeys.TRAIN and not op_types.isdisjoint(RANDOM_SUBSTITUTES)
        if has_draws and find_reason_against_xla(op_types, batch_spec, "cpu", self._built_model):
            function, mapper, names = self._trace_step(step, batch_spec, True)
        ops = _list_ops([function, *mapper.functions], SourceLines())
        try:
            pure_function = lower_function(function, returns_variables=True)
            pure_function = dataclasses.replace(pure_function, row_maps=mapper.lower_row_maps())
            if any(lowering_errors.is_stateful_draw(op) for op, _ in ops):
                raise CompilerError("An op has a random state that XLA would not seed.")
        except CompilerError as error:
            problems = lowering_errors.explain_failure(error, self.locate_ops(step, batch_spec))
            raise lowering_errors.LoweringError(mode, problems) from error
        if unchecked_ops := [op for op, _ in ops if self._rewriter.is_unchecked_assertion(op)]:
            logging.warning(
                f"The JAX executor cannot check the assertion or lookup {unchecked_ops[0].name} "
                f"of the {mode} step: it is in a MAMLModel, tf.vectorized_map or loaded function."
            )
        keys = tuple(map(self.get_key, get_variables(function)))
        return LoweredStep(pure_function, keys, (*names, FAILED_ASSERTION))

    def _trace_step(
        self, step: Callable[[Batch], Means], batch_spec: Batch, substitutes_draws: bool = False
    ) -> tuple[ConcreteFunction, TaskMapper, list[str]]:
        has_task_loop = self._built_model.has_task_loop
        mapper = TaskMapper()
        names: list[str] = []

        def run_flat_step(*tensors: tf.Tensor) -> tf.Tensor:
            with contextlib.ExitStack() as stack:
                stack.enter_context(retrace_nested_functions())
                stack.enter_context(use_task_mapper(mapper))
                stack.enter_context(substitute_ops(substitutes_draws))
                if not has_task_loop:  # A task must not assign to a variable.
                    stack.enter_context(self._rewriter.rewrite_stateful_ops())
                for layer in self._built_model.layers:
                    if hasattr(layer, "use_cudnn"):  # TensorFlow may still see a GPU.
                        stack.enter_context(patch_attribute(layer, "use_cudnn", False))
                means = step(tf.nest.pack_sequence_as(batch_spec, tensors))
            names[:] = sorted(means)
            return tf.stack([*map(means.get, names), self._rewriter.pop_failed_assertion_id()])

        # Control flow is differentiable under XLA only if it is traced with jit_compile. But then
        # tf.vectorized_map creates a nested function, which hides constants from its gradient.
        function = tf.function(run_flat_step, autograph=False, jit_compile=not has_task_loop)
        return function.get_concrete_function(*tf.nest.flatten(batch_spec)), mapper, names


def _list_ops(functions: list[ConcreteFunction], lines: SourceLines) -> list[LocatedOp]:
    return [op for function in functions for op in lines.locate_ops(function.graph)]
