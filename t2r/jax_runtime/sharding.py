"""Defines the shardings of batches and state, and transfers arrays to and from the devices."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_AXIS_NAME = "batch"
_MIN_SHARDED_ELEMENTS = 4096  # For a smaller array, the all-gather outweighs the saved memory.


@dataclasses.dataclass(frozen=True)
class Layout:
    """The shardings of a run.

    Attributes:
        mesh: One axis of devices, ordered by host.
        shards_state: Whether large state arrays are sharded too (FSDP). Otherwise all are
            replicated.
    """

    mesh: Mesh
    shards_state: bool = False

    @classmethod
    def create(cls, devices: Sequence[jax.Device], shards_state: bool = False) -> "Layout":
        """Returns a layout whose mesh contains `devices`, sorted by host and device id."""
        sorted_devices = sorted(devices, key=lambda device: (device.process_index, device.id))
        return cls(Mesh(np.array(sorted_devices), (_AXIS_NAME,)), shards_state)

    @property
    def replicated_sharding(self) -> NamedSharding:
        """The sharding that stores a full copy of an array on each device."""
        return NamedSharding(self.mesh, PartitionSpec())

    def shard_axis(self, axis: int) -> NamedSharding:
        """Returns the sharding that splits an array along `axis`."""
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, _AXIS_NAME))

    def get_state_sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        """Replicates a state array, or with FSDP shards its largest evenly divisible axis."""
        axes = [axis for axis, size in enumerate(shape) if size % self.mesh.size == 0]
        if not (self.shards_state and axes and math.prod(shape) >= _MIN_SHARDED_ELEMENTS):
            return self.replicated_sharding
        return self.shard_axis(max(axes, key=shape.__getitem__))

    def put_state(self, array: np.ndarray) -> jax.Array:
        """Copies an array, which must be equal on all hosts, to the devices."""
        return _put_global(array, self.get_state_sharding(array.shape))

    def put_batch(self, array: np.ndarray) -> jax.Array:
        """Shards a global batch, padded to a multiple of the device count."""
        if padding := -len(array) % self.mesh.size:
            array = np.concatenate([array, np.zeros((padding, *array.shape[1:]), array.dtype)])
        return _put_global(array, self.shard_axis(0))

    def put_stack(self, array: np.ndarray) -> jax.Array:
        """Shards this host's rows of several batches, which have the shape (steps, rows, ...)."""
        with jax.enable_x64():
            return jax.make_array_from_process_local_data(self.shard_axis(1), array)

    def fetch_array(self, array: jax.Array) -> np.ndarray:
        """Copies an entire array to the host. If it spans hosts, all hosts must call this."""
        if not (array.is_fully_addressable or array.is_fully_replicated):
            with jax.enable_x64():
                array = jax.device_put(array, self.replicated_sharding)
        return np.array(array)  # A view of a CPU buffer would prevent its donation.


def _put_global(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    with jax.enable_x64():  # Copies, since the CPU client may alias a buffer that a step donates.
        return jax.make_array_from_callback(
            array.shape, sharding, lambda index: np.array(array[index])
        )
