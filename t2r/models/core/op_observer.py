"""Observes the TensorFlow ops that a model runs or traces."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from t2r.errors import is_user_file

OpObserver = Callable[[str, Sequence[object], Sequence[tf.Tensor]], list[tf.Tensor] | None]


@contextlib.contextmanager
def observe_ops(observer: OpObserver) -> Iterator[None]:
    """Calls `observer(op_type, inputs, outputs)` after each op of the current thread.

    While a graph is traced, the observer may return tensors that replace `outputs`.
    """

    def notify_observer(
        op_type: str | bytes,
        inputs: Sequence[object],
        attributes: object,
        outputs: Sequence[tf.Tensor],
        *_: object,
        **__: object,
    ) -> Sequence[tf.Tensor] | None:
        replacements = observer(tf.compat.as_str(op_type), inputs, outputs or ())
        # The next callback receives this result as its `outputs`, even if it is None.
        return None if tf.executing_eagerly() else replacements or outputs

    op_callbacks.add_op_callback(notify_observer)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(notify_observer)


def find_model_line() -> str | None:
    """Returns the innermost 'file:line' of the user's code, if a model's method is running."""
    location = None
    for frame, line_number in traceback.walk_stack(None):
        code = frame.f_code
        is_generated = "__autograph_generated" in code.co_filename
        if location is None and is_user_file(code.co_filename) and not is_generated:
            location = f"{code.co_filename}:{line_number}"
        if code.co_qualname.startswith("BuiltModel."):
            return location
    return None
