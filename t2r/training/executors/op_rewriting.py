"""Replaces the ops that XLA would ignore or not seed, while a step is traced for it."""

import contextlib
import weakref
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import function_context

from t2r.models.core.op_observer import find_model_line, observe_ops
from t2r.patching import patch_attribute

_STATELESS_OPS = {
    "RandomUniform": tf.raw_ops.StatelessRandomUniform,
    "RandomUniformInt": tf.raw_ops.StatelessRandomUniformInt,
    "RandomStandardNormal": tf.raw_ops.StatelessRandomNormal,
    "TruncatedNormal": tf.raw_ops.StatelessTruncatedNormal,
    "Multinomial": tf.raw_ops.StatelessMultinomial,
}
_ASSERTION_OPS = ("Assert", "CheckNumerics")
_LOOKUP_OPS = ("GatherV2", "ResourceGather")
_REWRITTEN_OPS = {*_STATELESS_OPS, *_ASSERTION_OPS, *_LOOKUP_OPS}
_VECTORIZED_SCOPE = "loop_body"  # tf.vectorized_map's name scope. It cannot assign to variables.
_DRAWS_PER_STEP = 2**24


class OpRewriter:
    """Converts assertions to a step output, and the state of `tf.random` to a variable.

    Args:
        seed: The seed of the stateless ops that replace `tf.random`'s stateful ops.

    Attributes:
        assertions: The source line and message of each assertion. Assertion ids start at 1.
        draw_counter: The counter that, with `seed`, determines the next random draw.
    """

    def __init__(self, seed: int) -> None:
        self.assertions: list[str] = []
        self._seed = seed
        self._graphs: weakref.WeakSet[tf.Graph] = weakref.WeakSet()
        self._failed_assertion = tf.Variable(0.0, trainable=False)
        self.draw_counter = tf.Variable(0, trainable=False, dtype=tf.int64)

    def reset_draws(self, step: tf.Tensor) -> None:
        """Makes the following draws a function of the seed and `step`."""
        self.draw_counter.assign(tf.cast(step, tf.int64) * _DRAWS_PER_STEP)

    def pop_failed_assertion_id(self) -> tf.Tensor:
        """Returns the id of the first assertion that failed since the last call, or 0."""
        assertion_id = self._failed_assertion.read_value()
        self._failed_assertion.assign(0.0)
        return assertion_id

    def rewrite_stateful_ops(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context that rewrites traced ops, and adds range checks to table lookups."""
        return observe_ops(self._rewrite_op)

    def is_unchecked_assertion(self, op: tf.Operation) -> bool:
        """Returns whether `op` is an assertion or a table lookup that was not rewritten."""
        is_rewritten = op.graph in self._graphs and _VECTORIZED_SCOPE not in op.name
        return not is_rewritten and (op.type in _ASSERTION_OPS or _is_table_lookup(op))

    def _rewrite_op(
        self, op_type: str, inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor]
    ) -> list[tf.Tensor] | None:
        """Returns replacements for `outputs`, or None to keep them."""
        if op_type not in _REWRITTEN_OPS or tf.executing_eagerly():
            return None
        if _VECTORIZED_SCOPE in tf.get_current_name_scope():
            return None
        self._graphs.add(tf.compat.v1.get_default_graph())
        if op_type == "Assert":
            self._record_assertion(inputs[0], _format_assertion_message(inputs[1:]))
            return None
        op = outputs[0].op
        if op_type in _LOOKUP_OPS:
            self._check_lookup(op)
            return None
        if op_type == "CheckNumerics":
            is_finite = tf.reduce_all(tf.math.is_finite(inputs[0]))
            self._record_assertion(is_finite, tf.compat.as_str(op.get_attr("message")))
            return [tf.identity(inputs[0])]
        arguments = dict(zip((arg.name for arg in op.op_def.input_arg), inputs, strict=True))
        for name in {"dtype", "output_dtype"}.intersection(op.node_def.attr):
            arguments[name] = op.get_attr(name)
        seed = tf.stack([tf.constant(self._seed, tf.int64), self.draw_counter.assign_add(1)])
        return [_STATELESS_OPS[op_type](seed=_convert_to_int32_seed(seed), **arguments)]

    def _check_lookup(self, op: tf.Operation) -> None:
        """Asserts that the indices are in range. TensorFlow would raise, but XLA clamps them."""
        if _is_table_lookup(op):
            table, indices, *axis = op.inputs
            shape = tf.shape(table) if axis else tf.raw_ops.VariableShape(input=table)
            indices = tf.cast(indices, tf.int64)
            is_valid = tf.reduce_all((indices >= 0) & (indices < tf.cast(shape[0], tf.int64)))
            self._record_assertion(is_valid, "An index is out of range for an embedding or gather.")

    def _record_assertion(self, condition: tf.Tensor, message: str) -> None:
        line = find_model_line()
        message = message.strip("<>") or "no message"
        self.assertions.append(f"{line}: {message}" if line else message)
        assertion_id = tf.where(condition, 0.0, float(len(self.assertions)))
        previous_id = self._failed_assertion.read_value()
        self._failed_assertion.assign(tf.where(previous_id > 0, previous_id, assertion_id))


def _format_assertion_message(data: Sequence[tf.Tensor]) -> str:
    """Joins the first two constant strings in the `data` of an Assert op."""
    constants = (tf.get_static_value(tensor) for tensor in data if tensor.dtype == tf.string)
    strings = [np.ravel(value)[0] for value in constants if value is not None and np.size(value)]
    return " ".join(map(tf.compat.as_str, strings[:2]))


def _is_table_lookup(op: tf.Operation) -> bool:
    """Returns whether `op` gathers float rows in the forward pass, with non-constant indices."""
    if op.type not in _LOOKUP_OPS or "gradient_tape" in op.name:
        return False
    _, indices, *axis = op.inputs
    gathers_rows = not (op.get_attr("batch_dims") or (axis and tf.get_static_value(axis[0])))
    return gathers_rows and op.outputs[0].dtype.is_floating and tf.get_static_value(indices) is None


def _convert_to_int32_seed(seed: tf.Tensor) -> tf.Tensor:
    """Returns the int32 pair that XLA requires. The counter's high half is mixed into the first."""
    return tf.cast(tf.stack([seed[0] + seed[1] // 2**32 * 0x9E3779B9, seed[1]]), tf.int32)


def retrace_nested_functions() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which each called tf.function is traced again.

    A cached trace would not be rewritten, and an export must not reuse a rewritten trace.
    """
    create_context = function_context.make_function_context
    token = object()

    def create_unique_context(*arguments: object) -> object:
        context = create_context(*arguments)
        return context._replace(context=(context.context, token))

    return patch_attribute(function_context, "make_function_context", create_unique_context)
