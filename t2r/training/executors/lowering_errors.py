"""Explains why a step cannot be lowered, with the op and the line of the user's code."""

import functools
import re
from collections.abc import Sequence

import tensorflow as tf
from tensorflow.python.framework import kernels

from t2r.errors import T2RError
from t2r.graphs.inspection import has_stateful_random_ops
from t2r.modes import ModeKeys
from t2r.preprocessors.abstract_preprocessor import Batch
from t2r.specs import flatten_spec_structure
from t2r.training.executors.function_lowering import CompilerError
from t2r.training.executors.source_lines import LocatedOp

_DYNAMIC_SHAPE_OPS = ("Where", "Unique", "UniqueV2", "DynamicPartition", "ListDiff")


class LoweringError(T2RError):
    """A step cannot run through JAX.

    Attributes:
        problems: One sentence for each cause.
    """

    def __init__(self, mode: ModeKeys, problems: list[str]) -> None:
        self.problems = problems
        heading = f"The {mode} step cannot be compiled for these devices:"
        hint = (
            "Replace these ops, move them to a preprocessor, or bind executor = 'tensorflow' to "
            "run on one CPU or GPU without XLA."
        )
        super().__init__("\n".join([heading, *(f"  {problem}" for problem in problems), hint]))


def find_invalid_inputs(batch_spec: Batch) -> list[str]:
    """Returns a message for each tensor of a batch that cannot be transferred to a device."""
    specs = flatten_spec_structure(dict(zip(("features", "labels"), batch_spec, strict=True)))
    return [describe_string_input(path) for path, spec in specs.items() if spec.dtype == tf.string]


def describe_string_input(path: str) -> str:
    """Returns the error message for a string tensor at `path` in a batch."""
    return f"{path} is a string, which XLA does not support. Encode or drop it in a preprocessor."


def explain_failure(error: CompilerError, ops: Sequence[LocatedOp]) -> list[str]:
    """Returns a message for each op that XLA cannot run, or else a summary of `error`."""
    problems = dict.fromkeys(
        f"{line}: the op {op.type} {reason}."
        for op, line in ops
        if (reason := _explain_unsupported_op(op))
    )
    return list(problems) or [_summarize_compiler_error(error, ops)]


def _summarize_compiler_error(error: CompilerError, ops: Sequence[LocatedOp]) -> str:
    """Returns the first line of the compiler's message, with the location of the op it names."""
    message = str(error).removeprefix("Failed getting HLO text: ").strip("'")
    reason = message.splitlines()[0]
    node_names = re.findall(r"{{node (\S+?)}}", message)
    for op, line in ops:
        if op.name in node_names[:1]:
            if op.type == "EmptyTensorList":  # It accumulates a loop's values for the gradient.
                reason = "A loop that is differentiated needs `maximum_iterations`."
            return f"{line}: XLA cannot compile the op {op.type}: {reason}"
    return f"XLA cannot compile the step: {reason}"


def is_stateful_draw(op: tf.Operation) -> bool:
    """Returns whether `op` is a stateful random op that OpRewriter has not replaced."""
    return (
        op.op_def.is_stateful
        and has_stateful_random_ops({op.type})
        and any(output.consumers() for output in op.outputs)
    )


def _explain_unsupported_op(op: tf.Operation) -> str | None:
    if op.type in _DYNAMIC_SHAPE_OPS:
        return "has a dynamic shape, but sharding requires static shapes"
    if is_stateful_draw(op):
        return "has a random state that XLA would not seed. Use keras.random with a SeedGenerator"
    if op.type in ("Const", "Identity", "Assert"):
        return None  # An assertion's message is a string, which XLA discards.
    attributes = op.node_def.attr
    unsupported_dtypes = []
    for kernel in _get_xla_kernels(op.type):
        unsupported_dtypes = [
            tf.as_dtype(dtype).name
            for constraint in kernel.constraint
            if constraint.name in attributes
            for dtype in attributes[constraint.name].list.type or [attributes[constraint.name].type]
            if dtype and dtype not in constraint.allowed_values.list.type
        ]
        if not unsupported_dtypes:
            return None
    return "has no XLA kernel" + (f" for {unsupported_dtypes[0]}" if unsupported_dtypes else "")


@functools.cache
def _get_xla_kernels(op_type: str) -> list[kernels.kernel_def_pb2.KernelDef]:
    """Returns the XLA kernels of `op_type`. TensorFlow registers them in its first lowering."""
    all_kernels = kernels.get_registered_kernels_for_op(op_type).kernel
    return [kernel for kernel in all_kernels if kernel.device_type == "XLA_CPU_JIT"]
