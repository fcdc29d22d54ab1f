"""Detects elementwise ops that combine different examples through implicit broadcasting.

An op such as `(batch, 1) - (batch,)` gives `(batch, batch)`, which a later reduction hides. It is
identified by three properties: its operands differ in rank, each contributes its own axis of the
result, and the size of those axes is proportional to the batch size. Operands of equal rank, as in
`a[:, None] - b[None]`, and matrix products indicate that all pairs are intended.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import tensorflow as tf

from t2r.errors import T2RError
from t2r.models.abstract_model import Tensors
from t2r.models.core.op_observer import OpObserver, find_model_line, observe_ops
from t2r.modes import ModeKeys

_BROADCASTING_OPS = {
    *("Add", "AddV2", "Sub", "Mul", "MulNoNan", "Div", "DivNoNan", "RealDiv", "FloorDiv"),
    *("FloorMod", "Mod", "TruncateDiv", "TruncateMod", "Pow", "SquaredDifference", "Atan2"),
    *("Maximum", "Minimum", "Xlogy", "Xlog1py", "Xdivy", "Igamma", "Igammac", "SelectV2"),
    *("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"),
    *("LogicalAnd", "LogicalOr", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
}
_SHAPE_OPS = {"Shape", "ShapeN", "Size", "Rank"}
_TRAIN_BATCH_SIZE = 2
_EVAL_BATCH_SIZE = 3

type _Shape = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class _OuterBroadcast:
    """An op whose result has two axes of `axis_size`, each from a different operand."""

    op_type: str
    location: str | None
    axis_size: int
    shapes: tuple[_Shape, _Shape] = dataclasses.field(compare=False)

    def format_error(self) -> str:
        """Returns the error message, for a broadcast that was recorded in the training batch."""
        prefix = f"{self.location}: " if self.location else ""
        return (
            f"{prefix}For a batch of {_TRAIN_BATCH_SIZE}, the op {self.op_type} broadcasts the "
            f"shape {self.shapes[0]} with {self.shapes[1]}, so it compares each example against "
            "every other. Give both operands the same shape, as with output[:, 0]. If all pairs "
            "are intended, as in a contrastive loss, give them the same rank: a[:, None] - b[None]."
        )


def validate_example_independence[BatchT](
    create_batch: Callable[[ModeKeys, int], BatchT],
    compute_losses: Callable[[BatchT, ModeKeys], Tensors],
) -> Tensors:
    """Runs a model at two batch sizes, and compares its broadcasts and the shapes of its losses.

    Args:
        create_batch: Takes a mode and a batch size, and returns a structure of eager tensors.
        compute_losses: Runs the model on a batch, and returns its unreduced losses by name.

    Returns:
        The losses of the training batch.

    Raises:
        T2RError: An op or a loss has two axes that scale with the batch size.
    """
    broadcasts: dict[int, list[_OuterBroadcast]] = {_TRAIN_BATCH_SIZE: [], _EVAL_BATCH_SIZE: []}

    def record_broadcasts(mode: ModeKeys, batch_size: int) -> Tensors:
        batch = create_batch(mode, batch_size)
        with observe_ops(_create_observer(batch, broadcasts[batch_size])):
            losses = compute_losses(batch, mode)
        for broadcast in find_candidates(_TRAIN_BATCH_SIZE):
            scaled_size = broadcast.axis_size // _TRAIN_BATCH_SIZE * _EVAL_BATCH_SIZE
            scaled_broadcast = dataclasses.replace(broadcast, axis_size=scaled_size)
            if scaled_broadcast in find_candidates(_EVAL_BATCH_SIZE):
                raise T2RError(broadcast.format_error())
        return losses

    def find_candidates(batch_size: int) -> list[_OuterBroadcast]:
        """Returns the broadcasts along multiples of `batch_size` that occur only at that size."""
        common_broadcasts = set.intersection(*map(set, broadcasts.values()))
        return [
            broadcast
            for broadcast in broadcasts[batch_size]
            if broadcast not in common_broadcasts and broadcast.axis_size % batch_size == 0
        ]

    train_losses = record_broadcasts(ModeKeys.TRAIN, _TRAIN_BATCH_SIZE)
    eval_losses = record_broadcasts(ModeKeys.EVAL, _EVAL_BATCH_SIZE)
    # A candidate may run in only one mode, so that mode is repeated at the other batch size.
    if find_candidates(_TRAIN_BATCH_SIZE):
        record_broadcasts(ModeKeys.TRAIN, _EVAL_BATCH_SIZE)
    if find_candidates(_EVAL_BATCH_SIZE):
        record_broadcasts(ModeKeys.EVAL, _TRAIN_BATCH_SIZE)

    for name, loss in train_losses.items():
        eval_shape = eval_losses.get(name, loss).shape
        if _TRAIN_BATCH_SIZE in loss.shape[1:] and _EVAL_BATCH_SIZE in eval_shape[1:]:
            raise T2RError(
                f"For a batch of {_TRAIN_BATCH_SIZE} the {name} has the shape {loss.shape}, so it "
                "compares each example against every other. If that is intended, reduce it to one "
                "value per example."
            )
    return train_losses


def _create_observer(batch: object, broadcasts: list[_OuterBroadcast]) -> OpObserver:
    """Returns an observer that appends each outer broadcast that depends on `batch` to a list."""
    # Unlike `id`, the `_id` of a tensor is never reused, so no activation has to stay alive.
    dependent_ids = {tensor._id for tensor in tf.nest.flatten(batch)}

    def is_dependent(operand: object) -> bool:
        return tf.is_symbolic_tensor(operand) or getattr(operand, "_id", None) in dependent_ids

    def observe_op(op_type: str, inputs: Sequence[object], outputs: Sequence[tf.Tensor]) -> None:
        if op_type in _SHAPE_OPS or not any(map(is_dependent, inputs)):
            return
        dependent_ids.update(x._id for x in outputs if not tf.is_symbolic_tensor(x))
        if op_type in _BROADCASTING_OPS:
            for shapes in itertools.combinations(map(_get_shape, inputs), 2):
                for size in _get_outer_sizes(*shapes):
                    broadcasts.append(_OuterBroadcast(op_type, find_model_line(), size, shapes))

    return observe_op


def _get_shape(operand: object) -> _Shape:
    return tuple(tf.TensorShape(getattr(operand, "shape", ())) or ())


def _get_outer_sizes(first_shape: _Shape, second_shape: _Shape) -> set[int]:
    """Returns the axis sizes along which both operands are broadcast, if their ranks differ."""
    if len(first_shape) == len(second_shape):
        return set()
    size_pairs = list(itertools.zip_longest(first_shape[::-1], second_shape[::-1], fillvalue=1))
    first_sizes = {size for size, other_size in size_pairs if other_size == 1}
    second_sizes = {size for other_size, size in size_pairs if other_size == 1}
    return {size for size in first_sizes & second_sizes if size and size > 1}
