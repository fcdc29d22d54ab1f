"""Builds, step by step, the windows that a model was trained on."""

import bisect
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from t2r.errors import T2RError


@dataclasses.dataclass(frozen=True)
class History:
    """The latest values of one feature. It is immutable, so a failed call cannot corrupt it.

    Attributes:
        key: The feature's key, for error messages.
        window: The step offsets that the model reads, relative to the current step.
        values: The values by step index. A negative index stores a placeholder for step 0.
    """

    key: str
    window: Sequence[int]
    values: Mapping[int, np.ndarray] = dataclasses.field(default_factory=dict)

    def add_value(self, step: int, value: np.ndarray) -> "History":
        """Returns a history that includes a copy of `value` and omits the expired steps.

        Raises:
            T2RError: The shape of `value` differs from that of the earlier values.
        """
        expected_shape = next(iter(self.values.values()), value).shape
        if value.shape != expected_shape:
            raise T2RError(
                f"{self.key}: expected the shape {expected_shape} of the episode's earlier steps, "
                f"found {value.shape}."
            )
        first_step = step + self.window[0]
        values = {index: array for index, array in self.values.items() if index >= first_step}
        # The copy is necessary because a camera driver may reuse its buffer.
        return History(self.key, self.window, values | {step: value.copy()})

    def build_window(self, current_step: int, time_axis: int) -> np.ndarray:
        """Stacks the window. As in training, step 0 replaces the steps before the episode.

        A step without a value repeats the nearest earlier value, or else the oldest.
        """
        steps = sorted(self.values)
        indices = (
            bisect.bisect(steps, max(current_step + offset, 0)) - 1 for offset in self.window
        )
        return np.stack([self.values[steps[max(index, 0)]] for index in indices], time_axis)

    def build_mask(self, current_step: int) -> np.ndarray:
        """Returns which steps of the window are in the episode."""
        return np.add(self.window, current_step) >= 0
