"""Propagates the exceptions of Python callbacks in graphs, and waits for callbacks at exit."""

import atexit
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator

import tensorflow as tf

from t2r.graphs.error_tags import create_tag, extract_tag

_MAX_STORED_ERRORS = 100
_EXIT_POLL_SECONDS = 0.1
_EXIT_TIMEOUT_SECONDS = 30

_errors_by_tag: dict[str, Exception] = {}
_error_ids = itertools.count()
_active_calls: set[object] = set()
_call_finished = threading.Event()
_is_exiting = threading.Event()


def create_python_dataset(
    create_elements: Callable[[], Iterable[object]], signature: object
) -> tf.data.Dataset:
    """Returns `Dataset.from_generator(create_elements)`, run inside `track_graph_callback`."""

    def generate_elements() -> Iterator[object]:
        with track_graph_callback():
            iterator = iter(create_elements())
        while not _is_exiting.is_set():
            with track_graph_callback():
                element = next(iterator, None)
            if element is None:
                return
            yield element

    return tf.data.Dataset.from_generator(generate_elements, output_signature=signature)


@contextlib.contextmanager
def track_graph_callback() -> Iterator[None]:
    """Wraps Python that a graph calls, and stores its exception for `reraise_callback_errors`."""
    call_token = object()
    _active_calls.add(call_token)
    try:
        yield
    except Exception as error:
        error_id = f"Python callback error {next(_error_ids) % _MAX_STORED_ERRORS}"
        _errors_by_tag[error_id] = error
        # The tag is first, since the original message can contain tags of a nested graph.
        raise ValueError(f"{create_tag(error_id)} {error}") from error
    finally:
        _call_finished.set()
        _active_calls.remove(call_token)


@contextlib.contextmanager
def reraise_callback_errors() -> Iterator[None]:
    """Replaces a TensorFlow error with the exception of the callback that caused it, if any."""
    try:
        yield
    except (tf.errors.OpError, ValueError) as error:
        original_error = _errors_by_tag.get(extract_tag(error) or "")
        if original_error is None:
            raise
        raise original_error from original_error.__cause__


@atexit.register
def _wait_for_callbacks() -> None:
    """Waits for prefetching: a callback that runs during shutdown aborts or hangs the process."""
    _is_exiting.set()
    deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
    while (_active_calls or _call_finished.is_set()) and time.monotonic() < deadline:
        _call_finished.clear()
        time.sleep(_EXIT_POLL_SECONDS)
