"""Custom gradients for speed, which can be disabled where autodiff is required."""

import contextlib
import contextvars
from collections.abc import Callable

import tensorflow as tf

_is_enabled = contextvars.ContextVar("custom_gradients_enabled", default=True)


def disable_custom_gradients() -> contextlib.AbstractContextManager[object]:
    """Uses autodiff in the context. Its gradients can be vectorized and differentiated again."""
    return _is_enabled.set(False)


def call_with_custom_gradient(
    function: Callable[..., tuple[tf.Tensor, Callable[..., object]]], *inputs: tf.Tensor
) -> tf.Tensor:
    """Calls `function`, which returns its result and its gradient function."""
    return tf.custom_gradient(function)(*inputs) if _is_enabled.get() else function(*inputs)[0]


def stop_recording(tensor: tf.Tensor) -> tf.Tensor:
    """Stops gradients if custom gradients are enabled, so that no tape stores loop iterations."""
    return tf.stop_gradient(tensor) if _is_enabled.get() else tensor
