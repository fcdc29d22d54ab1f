"""Converts a policy's action to an element of an environment's action space."""

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from t2r.errors import T2RError
from t2r.schema.finite import require_finite

type Action = ArrayLike | Mapping[str, Action] | tuple[Action, ...]


def convert_action(action: Action, space: spaces.Space) -> Action:
    """Returns `action` with the dtype of `space`, clipped to its bounds.

    For a space of integers, floats are rounded to the nearest integer.

    Raises:
        T2RError: The action has the wrong shape, has a NaN or an infinity, or is an integer that
            a discrete space does not contain.
    """
    if isinstance(space, spaces.Dict) and isinstance(action, Mapping):
        return {key: convert_action(action[key], subspace) for key, subspace in space.items()}
    if isinstance(space, spaces.Tuple) and isinstance(action, tuple | list | np.ndarray):
        return tuple(convert_action(*pair) for pair in zip(action, space, strict=True))
    array = np.asarray(action)
    require_finite(array, "The action")
    if space.shape is not None and array.shape != space.shape:
        raise T2RError(f"The action has the shape {array.shape}, but the action space is {space}.")
    if (bounds := _get_bounds(space)) is None:
        return action
    is_float = array.dtype.kind == "f"
    if is_float and not np.issubdtype(space.dtype, np.floating):
        array = np.rint(array)
    clipped = np.clip(array, *bounds)
    if not is_float and not isinstance(space, spaces.Box) and (clipped != array).any():
        raise T2RError(f"The action is {array}, but the action space is {space}.")
    with np.errstate(over="ignore"):
        converted = clipped.astype(space.dtype)
    require_finite(converted, f"The action, as {space.dtype}")
    return converted


def _get_bounds(space: spaces.Space) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns the lower and upper bounds of a numeric space, or None for other spaces."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.Discrete):
        return np.asarray(space.start), np.asarray(space.start + space.n - 1)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + space.nvec - 1
    if isinstance(space, spaces.MultiBinary):
        return np.asarray(0), np.asarray(1)
    return None
