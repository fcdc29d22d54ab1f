"""Connects the processes of a multi-host run, and exchanges values between them."""

import contextlib
import functools
from collections.abc import Sequence

import jax
import jax.extend.backend
import numpy as np
from jax.experimental import multihost_utils

_HEARTBEAT_TIMEOUT_SECONDS = 30
_SHUTDOWN_TIMEOUT_SECONDS = 24 * 3600  # Host 0 may run more of the user's program than the others.


@functools.cache
def join_cluster(addresses: tuple[str, ...], host_index: int) -> None:
    """Connects to all hosts, and blocks until they have joined.

    Call it before any other use of JAX devices in the process.

    Args:
        addresses: 'host:port' for each host. The coordinator listens only on the first address.
        host_index: The index of this process in `addresses`.
    """
    jax.config.update("jax_enable_preemption_service", False)  # The trainer handles SIGTERM.
    jax.distributed.initialize(
        addresses[0],
        len(addresses),
        host_index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=addresses[0],
        heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
        shutdown_timeout_seconds=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    _bind_cpu_collectives(addresses[host_index].rpartition(":")[0].strip("[]"))


def _bind_cpu_collectives(hostname: str) -> None:
    """Binds Gloo to `hostname` instead of the machine's name, through private JAX APIs."""
    from jax._src import distributed, xla_bridge
    from jaxlib import _jax

    def create_client() -> object:
        client = distributed.global_state.client
        assert client
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname))

    jax.extend.backend.register_backend_factory("cpu", create_client, fail_quietly=False)


def request_cpu_devices(device_count: int) -> None:
    """Requests at least `device_count` virtual CPU devices, unless JAX is already initialized."""
    if jax.config.values["jax_num_cpu_devices"] < device_count:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", device_count)


def all_gather(values: Sequence[int]) -> np.ndarray:
    """Returns the `values` of all hosts, as an int64 array with one row per host."""
    words = np.array(values, np.int64).view(np.uint32)
    return np.array(multihost_utils.process_allgather(words)).view(np.int64)


def broadcast_array(array: np.ndarray) -> np.ndarray:
    """Returns a bitwise copy of the `array` of host 0."""
    local_bytes = np.frombuffer(array.tobytes(), np.uint8)
    received_bytes = np.asarray(multihost_utils.broadcast_one_to_all(local_bytes), np.uint8)
    return received_bytes.view(array.dtype).reshape(array.shape)
