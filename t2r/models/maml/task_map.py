"""Maps a function over a batch of tasks, by vectorization, unrolling or a loop."""

import contextlib
import contextvars
import operator
import re
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from t2r.graphs.inspection import get_op_types

# With weights for each task, these ops or their gradients fail to vectorize, or then to compile.
_UNVECTORIZABLE_OPS = re.compile(
    r".*(BackpropFilter|PartitionedCall|PyFunc).*|(Stateless)?(While|If|Case)|IdentityN"
)
# tf.vectorized_map converts these to a loop.
_RANDOM_OPS = re.compile(r"Stateless.*(Random|Normal|Multinomial|Shuffle).*")

type _Function = tf.types.experimental.PolymorphicFunction
type Nest = tf.Tensor | Sequence[Nest] | Mapping[str, Nest]
type Mapper = Callable[[Callable[[Nest, Nest], Nest], Nest, Nest, bool], Nest]

_mapper = contextvars.ContextVar[Mapper | None]("mapper", default=None)


def use_task_mapper(mapper: Mapper) -> contextlib.AbstractContextManager[object]:
    """Replaces each loop over tasks with `mapper(function, shared, tasks, is_differentiated)`."""
    return _mapper.set(mapper)


def trace_task(
    function: _Function, shared_inputs: Nest, tasks: Nest
) -> tf.types.experimental.ConcreteFunction:
    """Returns the concrete function for one row of `tasks`."""
    task_spec = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape[1:], x.dtype), tasks)
    return function.get_concrete_function(*shared_inputs, task_spec)


def map_tasks(
    function: _Function, shared_inputs: Nest, tasks: Nest, is_differentiated: bool
) -> Nest:
    """Returns the stacked results for each row of `tasks`, by the fastest method that is safe.

    Args:
        function: A tf.function of `(*shared_inputs, task)`.
        shared_inputs: The arguments that are equal for all tasks.
        tasks: Tensors with a leading task axis.
        is_differentiated: Whether a gradient will be computed through the results.
    """
    concrete_function = trace_task(function, shared_inputs, tasks)
    task_count = tf.nest.flatten(tasks)[0].shape[0]
    # XLA needs the shapes and axes of a gradient as constants, and does not propagate constants out
    # of a function or a loop. It then fails, or treats the weights as constants and recompiles at
    # each call. So in a graph the ops are inlined. Traced for XLA, vectorized_map makes a function.
    task_fn = concrete_function if tf.executing_eagerly() else function.python_function
    body = tf.autograph.experimental.do_not_convert(lambda task: task_fn(*shared_inputs, task))
    op_types = get_op_types(concrete_function)
    is_vectorizable = task_count and not any(map(_UNVECTORIZABLE_OPS.fullmatch, op_types))
    if mapper := _mapper.get():
        if is_vectorizable and not any(map(_RANDOM_OPS.fullmatch, op_types)):
            with contextlib.suppress(ValueError):  # An op has no vectorized form.
                return tf.vectorized_map(body, tasks, fallback_to_while_loop=False)
        return mapper(
            lambda inputs, task: task_fn(*inputs, task), shared_inputs, tasks, is_differentiated
        )
    must_unroll = is_differentiated and task_count and tf.__internal__.get_enclosing_xla_context()
    if must_unroll or task_count == 1 or tf.executing_eagerly():
        rows = (
            tf.nest.map_structure(operator.itemgetter(index), tasks) for index in range(task_count)
        )
        return tf.nest.map_structure(lambda *results: tf.stack(results), *map(body, rows))
    if is_vectorizable:
        return tf.vectorized_map(body, tasks, warn=False)
    specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, concrete_function.structured_outputs)
    return tf.map_fn(body, tasks, fn_output_signature=specs)
