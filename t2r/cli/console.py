"""Controls what stderr shows: plain log lines, and errors without tracebacks."""

import contextlib
import gc
import logging
import os
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn, override

from absl import logging as absl_logging

from t2r.errors import PACKAGE_DIRECTORY, MissingKeyError, T2RError, is_user_file
from t2r.progress import write_status

_MAX_ERROR_LINES = 12  # Applies to errors other than T2RError.
# What gin and TensorFlow add to an error message, and ANSI color codes.
_ERROR_DECORATION = re.compile(
    r"\n *In call to configurable .*|\{\{function_node \S+}} ?|\x1b\[\d+m"
)
_GRAPH_STACK_LINE = re.compile(
    r"(?m)^(Graph execution error|Detected at|  File |<stack|\s*\[\[).*\n?"
)


def configure_logging(debug: bool) -> None:
    """Sends log records to stderr as plain lines. Without `debug`, libraries log only warnings."""
    handler = _LineHandler()
    if not debug:
        handler.addFilter(_is_relevant_to_user)
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.root.handlers = [handler]
    absl_logging.set_verbosity(absl_logging.INFO)
    logging.getLogger("tensorflow").setLevel(logging.INFO if debug else logging.ERROR)
    os.environ["KERAS_BACKEND"] = "tensorflow"


def import_tensorflow(debug: bool) -> None:
    """Imports and initializes TensorFlow. Its native messages are shown only with `debug`."""
    gc.disable()  # The import allocates a million objects, none of which are garbage.
    with hide_native_output(not debug), _block_jax_import():
        import tensorflow as tf

        tf.config.list_physical_devices()
    gc.freeze()
    gc.enable()


@contextlib.contextmanager
def report_errors(debug: bool) -> Iterator[None]:
    """Converts an exception to a short message and an exit status, unless `debug` is set."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if debug:
            raise
        exit_with_error(_format_error(error))


def exit_with_error(message: str, status: int = 1) -> NoReturn:
    """Prints `message` to stderr, and exits with `status`."""
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(status)


@contextlib.contextmanager
def hide_native_output(enabled: bool) -> Iterator[None]:
    """If `enabled`, discards all writes to stderr except those through `sys.stderr`.

    TensorFlow's and LiteRT's C++ code and Beam's workers write messages that no setting disables.
    """
    encoding = sys.stderr.encoding
    if not enabled or sys.stderr is not sys.__stderr__:
        yield
        return
    # The duplicate is never closed, since a library imported meanwhile may keep a reference to it.
    original_stderr = os.fdopen(os.dup(2), "w", 1, encoding, "backslashreplace", closefd=False)
    with open(os.devnull, "wb") as null_device, contextlib.redirect_stderr(original_stderr):
        os.dup2(null_device.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original_stderr.fileno(), 2)


@contextlib.contextmanager
def _block_jax_import() -> Iterator[None]:
    """Saves the 0.5 s in which TensorFlow imports JAX for a converter that t2r does not use."""
    if "jax" in sys.modules:
        yield
        return
    sys.modules["jax"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["jax"]


def _format_error(error: Exception) -> str:
    message = _ERROR_DECORATION.sub("", getattr(error, "message", None) or str(error)).strip()
    notes = getattr(error, "__notes__", [])
    if isinstance(error, T2RError):
        return "\n".join([message, *notes])
    if "Detected at node" in message:  # TensorFlow puts the graph's stack trace before the cause.
        message = _GRAPH_STACK_LINE.sub("", message)
    lines = [line for line in message.splitlines() if line.strip()][:_MAX_ERROR_LINES]
    prefix = "" if isinstance(error, MissingKeyError) else f"{type(error).__name__}: "
    user_locations = [
        f"  at {frame.filename}:{frame.lineno}: {frame.line}"
        for frame in traceback.extract_tb(error.__traceback__)
        if is_user_file(frame.filename)
    ]
    # A NumpyPreprocessor attaches the traceback of the user's function as a note.
    return prefix + "\n".join([*lines, *(notes or user_locations[-1:]), "Add --debug for more."])


def _is_relevant_to_user(record: logging.LogRecord) -> bool:
    """Filters by source file, because TensorFlow uses the same logger as t2r and user code."""
    path_parts = Path(record.pathname).parts
    if "apache_beam" in path_parts:
        # Cluster runners log their progress. A local worker's messages are part of the error.
        return "dataflow" in path_parts or path_parts[-1] == "portable_runner.py"
    return (
        record.levelno >= logging.WARNING
        or is_user_file(record.pathname)
        or record.pathname.startswith(PACKAGE_DIRECTORY)
    )


class _LineHandler(logging.Handler):
    """Writes each record as a plain line, without corrupting a progress bar."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        write_status(prefix + record.getMessage())
