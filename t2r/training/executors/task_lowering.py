"""Maps a function over the tasks of a batch, in a form that JAX shards over devices.

A TensorFlow loop over tasks would run all of them on every device. So the function and its
gradient are lowered separately, and the step calls each through a RowMap.
"""

import itertools
from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from t2r.jax_runtime.programs import ROW_MAP_TARGET, RowMap
from t2r.models.maml.task_map import Nest
from t2r.training.executors.function_lowering import ConcreteFunction, get_variables, lower_function

_Tensors = Sequence[tf.Tensor]


class TaskMapper:
    """A `task_map.Mapper` that emits a RowMap call for each task loop of one step.

    Attributes:
        functions: The traced per-task functions, in the order of their RowMap indices.
    """

    def __init__(self) -> None:
        self.functions: list[ConcreteFunction] = []
        self._options: list[tuple[int, bool]] = []  # The other RowMap fields of each function.

    def lower_row_maps(self) -> tuple[RowMap, ...]:
        """Lowers `functions`, for the `row_maps` of the step's LoweredFunction."""
        return tuple(
            RowMap(lower_function(function, returns_variables=False), *options)
            for function, options in zip(self.functions, self._options, strict=True)
        )

    def __call__(
        self,
        function: Callable[[Nest, Nest], Nest],
        shared: Nest,
        tasks: Nest,
        differentiated: bool,
    ) -> Nest:
        """Returns the results of `function(shared, task)` for each task, stacked.

        Args:
            function: The computation for one task.
            shared: The tensors that all tasks share. Only they receive gradients.
            tasks: Tensors whose first axis is the task axis.
            differentiated: Whether the gradient of the result is needed.
        """
        flat_shared = tf.nest.flatten(shared)
        flat_tasks = tf.nest.flatten(tasks)
        input_count = len(flat_shared) + len(flat_tasks)

        def run_forward(*inputs: tf.Tensor) -> Nest:
            return function(*tf.nest.pack_sequence_as((shared, tasks), inputs))

        def run_backward(*arguments: tf.Tensor) -> dict[int, tf.Tensor]:
            """Takes the inputs and the cotangents. Returns gradients by index in `flat_shared`."""
            results = _select_floats(tf.nest.flatten(run_forward(*arguments[:input_count])))
            indices = [index for index, value in enumerate(flat_shared) if value.dtype.is_floating]
            sources = [arguments[index] for index in indices]
            gradients = tf.gradients(results, sources, arguments[input_count:])
            return {
                index: tf.convert_to_tensor(gradient)
                for index, gradient in zip(indices, gradients, strict=True)
                if gradient is not None
            }

        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in flat_shared]
        specs += [tf.TensorSpec(tensor.shape[1:], tensor.dtype) for tensor in flat_tasks]
        forward_fn = _trace_function(run_forward, specs)
        if not differentiated:
            return self._call_row_map(forward_fn, flat_shared, flat_tasks, sums_rows=False)
        # Traced now, since `training` and the precision are unset when the gradient is computed.
        float_outputs = _select_floats(tf.nest.flatten(forward_fn.structured_outputs))
        cotangent_specs = list(map(tf.TensorSpec.from_tensor, float_outputs))
        backward_fn = _trace_function(run_backward, specs + cotangent_specs)

        @tf.custom_gradient
        def map_forward(*inputs: tf.Tensor) -> tuple[_Tensors, object]:
            results = tf.nest.flatten(self._call_row_map(forward_fn, inputs, flat_tasks, False))

            def map_backward(*cotangents: tf.Tensor) -> list[tf.Tensor | None]:
                is_float = (result.dtype.is_floating for result in results)
                rows = map(tf.convert_to_tensor, itertools.compress(cotangents, is_float))
                sums = self._call_row_map(backward_fn, inputs, [*flat_tasks, *rows], sums_rows=True)
                assert isinstance(sums, dict)
                return [sums.get(index) for index in range(len(inputs))]

            return results, map_backward

        return tf.nest.pack_sequence_as(forward_fn.structured_outputs, map_forward(*flat_shared))

    def _call_row_map(
        self, function: ConcreteFunction, arguments: _Tensors, rows: _Tensors, sums_rows: bool
    ) -> Nest:
        arguments = [*(variable.read_value() for variable in get_variables(function)), *arguments]
        outputs = tf.nest.flatten(function.structured_outputs)
        row_shape = [] if sums_rows else [rows[0].shape[0]]
        specs = [tf.TensorSpec([*row_shape, *tensor.shape], tensor.dtype) for tensor in outputs]
        index = len(self.functions)
        results = xla.custom_call_v2(ROW_MAP_TARGET, [*arguments, *rows], specs, str(index))
        self.functions.append(function)
        self._options.append((len(arguments), sums_rows))
        return tf.nest.pack_sequence_as(function.structured_outputs, results)


def _trace_function(
    function: Callable[..., object], specs: list[tf.TensorSpec]
) -> ConcreteFunction:
    return tf.function(function, autograph=False, jit_compile=True).get_concrete_function(*specs)


def _select_floats(tensors: _Tensors) -> _Tensors:
    return [tensor for tensor in tensors if tensor.dtype.is_floating]
