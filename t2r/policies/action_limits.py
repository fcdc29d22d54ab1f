"""Bounds an action to the range of the training data, and limits its change per step."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from t2r.errors import T2RError

DEFAULT_ACTION_MARGIN = 0.1


class ActionLimits:
    """Clips actions. It stores no episode state.

    Args:
        action_shape: The shape of one step's action, or None if it is unknown.
        action_range: The `low` and `high` of each dimension in the training data, or None.
        margin: Widens the range on each side, as a fraction of its width. None disables the bounds.
        max_change: The largest absolute difference between consecutive actions, as a scalar or per
            dimension. None disables the limit.

    Raises:
        T2RError: An argument is negative, is NaN, or does not match `action_shape`.
    """

    def __init__(
        self,
        action_shape: Sequence[int | None] | None,
        action_range: Mapping[str, Sequence[float]] | None,
        margin: float | None,
        max_change: ArrayLike | None,
    ) -> None:
        self._bounds = None
        self._max_change = None
        if margin is not None and not margin >= 0:
            raise T2RError(f"action_margin must be at least 0, or None, not {margin}.")
        if action_range is not None and margin is not None:
            low, high = _read_range(action_range, action_shape)
            # A constant dimension gets no margin, not even an infinite one.
            extension = np.where(high > low, margin, 0) * (high - low)
            self._bounds = low - extension, high + extension
        if max_change is not None:
            self._max_change = _match_action_shape(max_change, action_shape, "max_action_change")
            if not (self._max_change >= 0).all():
                raise T2RError(f"max_action_change must be at least 0, not {max_change}.")

    def clip_action(self, action: np.ndarray, previous_action: np.ndarray | None) -> np.ndarray:
        """Returns a copy of `action` within the limits, with the same dtype."""
        action = np.array(action)
        if self._bounds is not None:
            action = _clip_to_bounds(action, *self._bounds)
        if self._max_change is not None and previous_action is not None:
            change = self._max_change
            action = _clip_to_bounds(action, previous_action - change, previous_action + change)
        return action


def _clip_to_bounds(action: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    if action.dtype.kind in "biu":
        low, high = np.ceil(low), np.floor(high)
    return np.asarray(np.minimum(np.maximum(action, low), high), action.dtype)


def _read_range(
    action_range: Mapping[str, Sequence[float]], action_shape: Sequence[int | None] | None
) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(action_range, Mapping) or not {"low", "high"} <= action_range.keys():
        raise T2RError(f"action_range must have 'low' and 'high', but it is {action_range}.")
    low, high = (
        _match_action_shape(action_range[key], action_shape, f"action_range['{key}']")
        for key in ("low", "high")
    )
    if low.shape != high.shape or not (np.isfinite([low, high]).all() and (low <= high).all()):
        raise T2RError(f"action_range must be finite with low <= high, but it is {action_range}.")
    return low, high


def _match_action_shape(
    value: ArrayLike, action_shape: Sequence[int | None] | None, name: str
) -> np.ndarray:
    """Returns `value` as float64, in a shape that broadcasts to an action and adds no axis."""
    try:
        array = np.asarray(value, np.float64)
        if array.size == 1:
            return array.reshape(())
        if action_shape is None or list(array.shape) == list(action_shape[-array.ndim :]):
            return array
        return array.reshape([size or 0 for size in action_shape])
    except (ValueError, TypeError, OverflowError) as error:
        raise T2RError(
            f"{name} must be a number, or one for each dimension of an action of the shape "
            f"{action_shape}, not {value!r}."
        ) from error
