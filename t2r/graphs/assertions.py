"""Graph assertions whose failures become T2RErrors."""

import contextlib
import re
from collections.abc import Iterator

import tensorflow as tf

from t2r.errors import T2RError
from t2r.graphs.error_tags import create_tag, extract_tag

# What running a graph can raise. A failing op may quote a record's bytes in its message, which
# Python then fails to decode.
GRAPH_ERRORS = (tf.errors.OpError, UnicodeDecodeError)

# The messages of `tf.debugging`, which user code calls and which therefore have no tag.
_DEBUGGING_MESSAGE = re.compile(r"(?m)assertion failed: (.*)|^(.* : Tensor had .* values)$")


def assert_in_graph(condition: tf.Tensor, reason: str) -> tf.Operation:
    """Returns an op that fails with the tag `reason` unless all of `condition` is true."""
    return tf.raw_ops.Assert(condition=tf.reduce_all(condition), data=[create_tag(reason)])


@contextlib.contextmanager
def translate_tagged_errors() -> Iterator[None]:
    """Converts the failure of an `assert_in_graph` to a T2RError that contains only its reason."""
    try:
        yield
    except GRAPH_ERRORS as error:
        if reason := extract_tag(error):
            raise T2RError(reason) from None
        raise


@contextlib.contextmanager
def translate_assertion_errors() -> Iterator[None]:
    """Converts the failure of an `assert_in_graph` or a `tf.debugging` check to a T2RError."""
    try:
        with translate_tagged_errors():
            yield
    except tf.errors.InvalidArgumentError as error:
        if matches := _DEBUGGING_MESSAGE.findall(error.message):
            raise T2RError(f"An assertion failed: {''.join(matches[-1]).strip()}") from error
        raise
