"""Describes lowered functions and steps. The JAX runtime needs nothing else from TensorFlow."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

ROW_MAP_TARGET = "t2r.map_rows"


class ShapeDtype(NamedTuple):
    """The static shape and dtype of an array."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def byte_count(self) -> int:
        """The size of the array in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


@dataclasses.dataclass(frozen=True, eq=False)
class LoweredFunction:
    """A pure function from arrays to arrays.

    Attributes:
        module: StableHLO text with the entry point `main`. `main` may have extra arguments, which
            repeat the leading `inputs`, and extra results. Both stand for the variables that
            TensorFlow captured, and have no effect.
        inputs: The type of each argument.
        outputs: The type of each result.
        row_maps: The custom calls to ROW_MAP_TARGET in `module`, indexed by their backend_config.
    """

    module: str
    inputs: tuple[ShapeDtype, ...]
    outputs: tuple[ShapeDtype, ...]
    row_maps: tuple["RowMap", ...] = ()


@dataclasses.dataclass(frozen=True)
class RowMap:
    """Applies a function to each row of a batch, on the device that stores the row.

    Attributes:
        function: Takes the shared arguments, and then one row of each other argument.
        shared_count: The number of leading arguments that all rows share.
        sums_rows: Whether the results are summed over the rows. Otherwise they are stacked.
    """

    function: LoweredFunction
    shared_count: int
    sums_rows: bool


@dataclasses.dataclass(frozen=True, eq=False)
class LoweredStep:
    """A function from (*state, *batch) to (*state, outputs).

    Attributes:
        function: The computation on one global batch.
        state_keys: The key of each state array.
        output_names: The name of each element of the float32 vector `outputs`.
    """

    function: LoweredFunction
    state_keys: tuple[str, ...]
    output_names: tuple[str, ...]

    @property
    def state_specs(self) -> dict[str, ShapeDtype]:
        """The type of each state array, by key."""
        return dict(zip(self.state_keys, self.function.inputs, strict=False))

    @property
    def batch_specs(self) -> tuple[ShapeDtype, ...]:
        """The type of each array of the flattened global batch."""
        return self.function.inputs[len(self.state_keys) :]
