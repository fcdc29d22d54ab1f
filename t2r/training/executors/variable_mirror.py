"""Copies state between the devices and the TensorFlow variables that Python code sees."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from t2r.jax_runtime.runner import StepRunner
from t2r.training.devices import Devices


class VariableMirror:
    """Synchronizes the variables of a JaxExecutor, which are stale unless they are exposed.

    Args:
        runner: Owns the current state.
        variables: The variables by state key. The caller may add entries later.
        devices: Communicates to all hosts which variables a hook on the chief has assigned.
    """

    def __init__(
        self, runner: StepRunner, variables: Mapping[str, tf.Variable], devices: Devices
    ) -> None:
        self._runner = runner
        self._variables = variables
        self._devices = devices
        self._copies: dict[str, np.ndarray] = {}  # The values at the last transfer, by key.
        self._exposure_depth = 0

    def invalidate_copies(self) -> None:
        """Records that training has changed the state on the devices."""
        self._copies = {}

    def upload_values(self, keys: Iterable[str]) -> None:
        """Copies the variables of `keys` to the devices."""
        arrays = {key: np.asarray(self._variables[key].numpy()) for key in keys}
        self._runner.write_state(arrays)
        self._copies |= {key: array for key, array in arrays.items() if key in self._copies}

    def upload_missing_variables(self, keys: Iterable[str]) -> None:
        """Copies the variables of `keys` that are not on the devices yet."""
        missing_keys = [key for key in keys if key not in self._runner.state]
        self.upload_values(missing_keys)
        if self._exposure_depth:
            self.download_values(missing_keys)

    def upload_changes(self) -> None:
        """Copies the variables that were assigned while exposed to the devices."""
        if self._exposure_depth and self._copies:
            keys = list(self._copies)
            change_flags = self._devices.reduce_max(*map(self._is_assigned, keys))
            self.upload_values(itertools.compress(keys, change_flags))

    def read_values(self, keys: list[str]) -> dict[str, np.ndarray]:
        """Returns the device state of `keys`, and reuses host copies that are still valid."""
        arrays = self._runner.read_state(key for key in keys if key not in self._copies)
        return {key: (arrays if key in arrays else self._copies)[key] for key in keys}

    def download_values(self, keys: Iterable[str]) -> None:
        """Assigns the device state of `keys` to the variables."""
        for key, array in self._runner.read_state(keys).items():
            self._variables[key].assign(array)
            self._copies[key] = array

    @contextlib.contextmanager
    def expose_variables(self) -> Iterator[None]:
        """Downloads stale variables on entry, and uploads assigned variables on exit."""
        self.download_values(key for key in self._runner.state if key not in self._copies)
        self._exposure_depth += 1
        try:
            yield
            self.upload_changes()
        finally:
            self._exposure_depth -= 1

    def _is_assigned(self, key: str) -> bool:
        current_bytes = self._variables[key].numpy().reshape(-1).view(np.uint8)
        return not np.array_equal(current_bytes, self._copies[key].reshape(-1).view(np.uint8))
