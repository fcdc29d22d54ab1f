"""Maps the ops of a traced graph to lines of the user's code."""

import contextlib
import re
from collections.abc import Iterator, Sequence

import tensorflow as tf

from t2r.graphs.inspection import find_ancestor_ops
from t2r.models.core.op_observer import find_model_line, observe_ops

type LocatedOp = tuple[tf.Operation, str]


class SourceLines:
    """The source line of each op that was traced inside `record_lines`."""

    def __init__(self) -> None:
        self._lines: dict[tuple[tf.Graph, str], str] = {}

    def record_lines(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context that records the source line of each traced op."""

        def record_line(_: str, inputs: Sequence[object], outputs: Sequence[tf.Tensor]) -> None:
            if outputs and tf.is_symbolic_tensor(outputs[0]) and (line := find_model_line()):
                self._lines[outputs[0].op.graph, outputs[0].op.name] = line

        return observe_ops(record_line)

    def locate_ops(self, graph: tf.Graph, outer_line: str | None = None) -> Iterator[LocatedOp]:
        """Yields (op, source line) for each op that would run, also in called functions."""
        output_ops = [tensor.op for tensor in graph.outputs]
        live_ops = find_ancestor_ops([*output_ops, *graph.control_outputs])
        for op in (op for op in graph.get_operations() if op in live_ops):
            line = self._find_line(op) or outer_line
            if op.type != "Placeholder":
                yield op, line or f"in {op.name}"
            for body in self._iterate_called_graphs(op):
                yield from self.locate_ops(body, line)

    def _find_line(self, op: tf.Operation) -> str | None:
        if line := self._lines.get((op.graph, op.name)):
            return line
        # A gradient op or a vectorized op is named after the scope of the op that it comes from.
        scope = re.sub(r"^.*gradient_tape/|/pfor/.*", "", op.name)
        while self._lines and scope:
            for (graph, name), line in self._lines.items():
                if graph is op.graph and f"{name}/".startswith(f"{scope}/"):
                    return line
            scope = scope.rpartition("/")[0] if "gradient_tape/" in op.name else ""
        return None

    def _iterate_called_graphs(self, op: tf.Operation) -> Iterator[tf.Graph]:
        for value in op.node_def.attr.values():
            for name in (function.name for function in (value.func, *value.list.func)):
                if name and (function := op.graph._get_function(name)):
                    yield function.graph
