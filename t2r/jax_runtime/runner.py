"""Stores the state of a run on the devices, and runs lowered steps on it."""

import itertools
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np

from t2r.jax_runtime import hosts
from t2r.jax_runtime.compilation import lower_program, use_compilation_cache
from t2r.jax_runtime.programs import LoweredStep
from t2r.jax_runtime.sharding import Layout


class StepRunner:
    """Owns the state and the compiled programs. All hosts must make the same calls.

    Args:
        layout: The devices and shardings.
        cache_directory: The directory of the persistent compilation cache, or None for no cache.

    Attributes:
        state: The device arrays by key. Each step donates them, which invalidates references.
    """

    def __init__(self, layout: Layout, cache_directory: Path | None = None) -> None:
        self.layout = layout
        self._cache_directory = cache_directory
        self.state: dict[str, jax.Array] = {}
        self._programs: dict[tuple[LoweredStep, int | None], jax.stages.Compiled] = {}

    def run_stack(self, step: LoweredStep, stack: Sequence[jax.Array]) -> jax.Array:
        """Enqueues a scan over `stack` from `Layout.put_stack`. Returns the outputs by step."""
        return self._run_program(step, stack, len(stack[0]))

    def run_batch(self, step: LoweredStep, batch: Sequence[np.ndarray]) -> jax.Array:
        """Enqueues one step on a global batch of any size, and returns its outputs."""
        return self._run_program(step, [self.layout.put_batch(array) for array in batch], None)

    def read_state(self, keys: Iterable[str]) -> dict[str, np.ndarray]:
        """Copies the state arrays of `keys` to the host."""
        arrays = {key: self.state[key] for key in keys}
        for array in arrays.values():
            if array.is_fully_replicated:
                array.copy_to_host_async()
        return {key: self.layout.fetch_array(array) for key, array in arrays.items()}

    def write_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Replaces or adds state arrays. If the hosts' values differ, those of host 0 are used."""
        mismatched_keys: set[str] = set()
        if arrays and self.layout.mesh.is_multi_process:
            checksums = hosts.all_gather([zlib.crc32(array.tobytes()) for array in arrays.values()])
            mismatched_keys = set(itertools.compress(arrays, (checksums != checksums[0]).any(0)))
        for key, array in arrays.items():
            value = hosts.broadcast_array(array) if key in mismatched_keys else array
            self.state[key] = self.layout.put_state(value)

    def _run_program(
        self, step: LoweredStep, batch: Sequence[jax.Array], scan_length: int | None
    ) -> jax.Array:
        if (step, scan_length) not in self._programs:
            with use_compilation_cache(self._cache_directory):
                program = lower_program(step, self.layout, scan_length).compile()
            self._programs[step, scan_length] = program
        with jax.enable_x64():
            state, outputs = self._programs[step, scan_length](
                [self.state[key] for key in step.state_keys], list(batch)
            )
        self.state.update(zip(step.state_keys, state, strict=True))
        return outputs
