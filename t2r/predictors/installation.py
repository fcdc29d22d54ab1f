"""Distinguishes the full installation from the robot installation."""

import importlib.util

from t2r.errors import T2RError


def has_full_installation() -> bool:
    """Returns whether TensorFlow and `t2r.specs` exist. The robot installation has neither."""
    return all(map(importlib.util.find_spec, ("tensorflow", "t2r.specs")))


def require_full_installation(purpose: str) -> None:
    """Raises a T2RError that starts with `purpose`, unless this is the full installation."""
    if not has_full_installation():
        raise T2RError(
            f"{purpose} requires TensorFlow and the full installation of t2r. The robot "
            "installation runs LiteRT models only."
        )
