"""Converts the assertions of a graph to an output, because the LiteRT converter removes them."""

from collections.abc import Iterable, Iterator, Mapping

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from t2r.errors import T2RError

ASSERTION_OPS = frozenset({"Assert", "CheckNumerics", "CheckNumericsV2"})

type _FunctionLibrary = Mapping[str, FunctionDef]


class NestedAssertionError(T2RError):
    """An assertion is in a loop, a branch or a nested function, so it cannot become an output."""


def collect_assertions(graph: tf.Graph) -> tuple[list[tf.Tensor], list[str]]:
    """Returns the scalar condition and the message of each assertion of the graph being traced.

    Raises:
        NestedAssertionError: The condition of an assertion is not a tensor of `graph`.
    """
    library = {body.signature.name: body for body in graph.as_graph_def().library.function}
    conditions, messages = [], []
    for op in graph.get_operations():
        nested_nodes = list(_iterate_nested_nodes(op.node_def, library))
        if op.type == "Assert":
            condition = op.inputs[0]
            message = _join_strings(tensor.op.node_def for tensor in op.inputs[1:])
        elif op.type in ASSERTION_OPS:
            # Some LiteRT kernels saturate at the largest finite value instead of overflowing.
            condition = tf.reduce_all(tf.abs(op.inputs[0]) < op.inputs[0].dtype.max)
            message = op.get_attr("message").decode(errors="replace")
        elif not any(node.op in ASSERTION_OPS for node in nested_nodes):
            continue
        elif op.type == "If" and op.name.rpartition("/")[2].startswith("AssertGuard"):
            # tf.Assert wraps itself in a branch on its condition if it prints float tensors.
            condition = op.inputs[0]
            message = _join_strings(nested_nodes)
        else:
            raise NestedAssertionError(
                f"LiteRT would drop an assertion inside the {op.type} op '{op.name}'. Move it out "
                "of the loop, branch or tf.function."
            )
        conditions.append(tf.reshape(condition, []))
        messages.append(message or op.name)
    return conditions, messages


def _iterate_nested_nodes(node: NodeDef, library: _FunctionLibrary) -> Iterator[NodeDef]:
    """Yields the nodes of all functions that `node` calls, directly or indirectly."""
    names = [node.op]
    for attribute in node.attr.values():
        names += [attribute.func.name, *(function.name for function in attribute.list.func)]
    for name in (name for name in names if name in library):
        for child in library[name].node_def:
            yield child
            yield from _iterate_nested_nodes(child, library)


def _join_strings(nodes: Iterable[NodeDef]) -> str:
    """Joins the string constants among `nodes`, without the labels of printed tensors."""
    strings = (
        value.decode(errors="replace").strip()
        for node in nodes
        if node.op == "Const"
        for value in node.attr["value"].tensor.string_val
    )
    text = " ".join(string for string in strings if string and not string.endswith("="))
    return text.removeprefix("<<").removesuffix(">>").rstrip(":")
