"""Temporarily replaces an attribute."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def patch_attribute(target: object, name: str, value: object) -> Iterator[None]:
    """Sets `target.name` to `value`, and restores the original value on exit."""
    original = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, original)
