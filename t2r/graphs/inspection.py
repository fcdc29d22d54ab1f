"""Queries the ops of a traced graph."""

import itertools
import re
from collections.abc import Iterable

import tensorflow as tf

_RANDOM_OP_TYPES = re.compile(r"Random|(?!Stateless).*TruncatedNormal|Multinomial|SampleDistorted")


def get_op_types(function: tf.types.experimental.ConcreteFunction) -> set[str]:
    """Returns the types of all ops of `function`, including those of nested functions."""
    graph_def = function.graph.as_graph_def()
    nested_nodes = (body.node_def for body in graph_def.library.function)
    return {node.op for node in itertools.chain(graph_def.node, *nested_nodes)}


def find_ancestor_ops(ops: Iterable[tf.Operation]) -> set[tf.Operation]:
    """Returns `ops` and all ops that they depend on, through data or control edges."""
    ancestors = set()
    pending_ops = list(ops)
    while pending_ops:
        op = pending_ops.pop()
        if op not in ancestors:
            ancestors.add(op)
            pending_ops += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return ancestors


def has_stateful_random_ops(op_types: Iterable[str]) -> bool:
    """Returns whether any op type has its own random state, as that of `tf.random.uniform` has."""
    return any(map(_RANDOM_OP_TYPES.match, op_types))
