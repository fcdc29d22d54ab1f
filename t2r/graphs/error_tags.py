"""Passes a payload out of a TensorFlow graph, whose only error channel is the message text.

Exported graphs contain tags, so the format must not change.
"""

import re

_TAG = re.compile(r"<<(.*?)>>")


def create_tag(payload: str) -> str:
    """Returns the text to put in an error message, for a single-line `payload`."""
    return f"<<{payload}>>"


def extract_tag(error: Exception) -> str | None:
    """Returns the payload of the first tag in the message of `error`, or None if it has none."""
    match = _TAG.search(get_error_message(error))
    return match[1] if match else None


def get_error_message(error: Exception) -> str:
    """Returns the message of an error that running a graph has raised."""
    if isinstance(error, UnicodeDecodeError):
        return error.object.decode(errors="replace")
    return getattr(error, "message", None) or str(error)
