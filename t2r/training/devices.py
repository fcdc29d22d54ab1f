"""Selects the devices of a run, and the framework that executes steps on them."""

import atexit
import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import tensorflow as tf

from t2r.errors import T2RError, require_positive
from t2r.training.cluster import Cluster, read_cluster

if TYPE_CHECKING:
    import jax

DEVICE_TYPES = ("cpu", "gpu", "tpu")
EXECUTORS = ("tensorflow", "jax")

_DEFAULT_CPU_DEVICE_COUNT = 8


@dataclasses.dataclass(frozen=True)
class Devices:
    """The devices of a run, and the index of this process among its hosts.

    Attributes:
        kind: One of DEVICE_TYPES.
        jax_devices: The devices of all hosts. Empty if TensorFlow executes the steps.
        host_index: The index of this process.
        host_count: The number of processes that train together.
    """

    kind: str
    jax_devices: tuple[jax.Device, ...] = ()
    host_index: int = 0
    host_count: int = 1

    @property
    def num_replicas(self) -> int:
        """The number of devices among which each batch is sharded."""
        return len(self.jax_devices) or 1

    @property
    def is_chief(self) -> bool:
        """Whether this process writes the run's files and calls its hooks."""
        return self.host_index == 0

    def reduce_max(self, *values: int) -> list[int]:
        """Returns each value's maximum over the hosts, all of which must call this."""
        if self.host_count == 1:
            return list(values)
        from t2r.jax_runtime.hosts import all_gather

        return all_gather(values).max(0).tolist()

    @contextlib.contextmanager
    def skip_shutdown_on_error(
        self, error_type: type[BaseException] = BaseException
    ) -> Iterator[None]:
        """After an exception, makes the process exit without waiting for the other hosts.

        They are blocked in a collective, and fail only after this process has exited.
        """
        try:
            yield
        except error_type:
            if self.host_count > 1:
                atexit.register(_exit_immediately)  # It runs before JAX's shutdown barrier.
            raise

    def __str__(self) -> str:
        kind = self.kind.upper()
        text = f"the {kind}" if self.num_replicas == 1 else f"{self.num_replicas} {kind} devices"
        if self.host_count > 1:
            text += f" on {self.host_count} hosts"
        return f"{text} through JAX" if self.jax_devices else text


def find_devices(
    device_type: str | None = None,
    num_replicas: int | None = None,
    tpu: str | None = None,
    executor: str | None = None,
) -> Devices:
    """Returns the devices that the arguments and TF_CONFIG select, and joins that cluster.

    Args:
        device_type: 'cpu', 'gpu' or 'tpu'. None selects the local GPUs, or else the CPU.
        num_replicas: The number of devices over all hosts. The default is all GPUs or TPU cores,
            or one CPU device per host.
        tpu: 'local' or None. Both select the TPU of this machine.
        executor: 'tensorflow' or 'jax'. The default is TensorFlow for one CPU device, and else JAX.

    Raises:
        T2RError: The devices are not available, or `executor` does not support them.
    """
    require_positive(num_replicas=num_replicas)
    if executor not in (None, *EXECUTORS):
        raise T2RError(f"executor must be one of {EXECUTORS}, got {executor!r}.")
    if device_type:
        require_device_type(device_type)
    if device_type == "tpu":
        _require_local_tpu(tpu)
    cluster = read_cluster()
    num_replicas = None if cluster.is_evaluator else num_replicas  # It applies to the trainers.
    requires_jax = device_type == "tpu" or bool(cluster.addresses) or (num_replicas or 1) > 1
    if requires_jax and executor == "tensorflow":
        raise T2RError(
            "executor='tensorflow' supports only one CPU or GPU on one host. Remove it, or remove "
            "num_replicas, TF_CONFIG and device_type='tpu'."
        )
    if cluster.addresses:
        _join_cluster(cluster, num_replicas)
    may_use_gpu = device_type in (None, "gpu")
    if may_use_gpu and executor != "tensorflow" and _has_jax_gpu(num_replicas):
        return _find_jax_devices("gpu", num_replicas)
    has_tensorflow_gpu = may_use_gpu and bool(tf.config.get_visible_devices("GPU"))
    uses_jax = requires_jax or executor == "jax"
    if has_tensorflow_gpu and not uses_jax:
        return Devices("gpu")
    if has_tensorflow_gpu or device_type == "gpu":
        framework, package = "JAX", "t2r[cuda]"
        if executor == "tensorflow":
            framework, package = "TensorFlow", "tensorflow[and-cuda]"
        raise T2RError(
            f"{framework} found no GPU. On Linux, run pip install '{package}', or bind "
            "device_type = 'cpu'."
        )
    if uses_jax:
        return _find_jax_devices(device_type or "cpu", num_replicas)
    if not _hide_gpus_from_tensorflow():
        raise T2RError(
            "TensorFlow has already initialized the GPU. To use device_type='cpu', call "
            "t2r.training.find_devices('cpu') before creating any tensor or model."
        )
    return Devices("cpu")


def require_device_type(device_type: str) -> None:
    """Raises a T2RError unless `device_type` is one of DEVICE_TYPES."""
    if device_type not in DEVICE_TYPES:
        raise T2RError(f"device_type must be one of {DEVICE_TYPES}, got {device_type!r}.")


def reserve_logical_cpus(count: int = _DEFAULT_CPU_DEVICE_COUNT) -> None:
    """Splits the CPU into `count` devices, which JAX allows only before its first computation.

    The first run with CPU replicas does this itself, for at least 8. Call it before that run if a
    later run in the same process needs more.

    Args:
        count: The number of virtual CPU devices.
    """
    from t2r.jax_runtime.hosts import request_cpu_devices

    request_cpu_devices(count)


def find_virtual_cpus(device_count: int) -> tuple[jax.Device, ...]:
    """Returns `device_count` CPU devices of this process.

    Raises:
        T2RError: JAX was initialized with fewer devices.
    """
    import jax

    reserve_logical_cpus(max(device_count, _DEFAULT_CPU_DEVICE_COUNT))
    devices = jax.local_devices(backend="cpu")
    if len(devices) < device_count:
        raise T2RError(
            f"num_replicas is {device_count}, but JAX was initialized with {len(devices)} CPU "
            f"devices. Call t2r.training.reserve_logical_cpus({device_count}) at the start of the "
            "program."
        )
    return tuple(devices[:device_count])


def _find_jax_devices(device_kind: str, replica_count: int | None) -> Devices:
    import jax

    _hide_gpus_from_tensorflow()
    if device_kind == "cpu" and not jax.distributed.is_initialized():
        return Devices(device_kind, find_virtual_cpus(replica_count or 1))
    try:
        jax_devices = tuple(jax.devices(device_kind))
    except RuntimeError as error:
        raise T2RError(f"JAX cannot use the {device_kind.upper()}: {error}") from error
    if jax.process_count(device_kind) == 1:
        jax_devices = jax_devices[:replica_count]
    devices = Devices(
        device_kind, jax_devices, jax.process_index(device_kind), jax.process_count(device_kind)
    )
    if replica_count not in (None, devices.num_replicas):
        raise T2RError(f"num_replicas is {replica_count}, but the run has {devices}.")
    return devices


def _join_cluster(cluster: Cluster, replica_count: int | None) -> None:
    from t2r.jax_runtime.hosts import join_cluster

    reserve_logical_cpus(max((replica_count or 1) // len(cluster.addresses), 1))
    try:
        join_cluster(cluster.addresses, cluster.host_index)
    except RuntimeError as error:
        raise T2RError(f"This host cannot join the cluster in TF_CONFIG: {error}") from error
    atexit.register(_exit_after_uncaught_exception)


def _require_local_tpu(address: str | None) -> None:
    if address not in (None, "", "local"):
        raise T2RError(
            f"tpu is {address!r}, but only 'local' is supported. Run the command on each host of "
            "the TPU VM."
        )
    if not importlib.util.find_spec("libtpu"):
        raise T2RError(
            "device_type 'tpu' requires libtpu: on a TPU VM, run pip install 't2r[tpu]'. Without a "
            "TPU, run `t2r check`, or bind device_type = 'cpu'."
        )


def _has_jax_gpu(replica_count: int | None) -> bool:
    if not importlib.metadata.entry_points(group="jax_plugins"):
        return False  # JAX's backends stay uninitialized.
    import jax

    if not jax.distributed.is_initialized():
        reserve_logical_cpus(max(replica_count or 1, _DEFAULT_CPU_DEVICE_COUNT))
    with contextlib.suppress(RuntimeError):
        return bool(jax.devices("gpu"))
    return False


def _hide_gpus_from_tensorflow() -> bool:
    """Returns whether the GPUs are hidden. That fails after TensorFlow has created a tensor."""
    if tf.config.get_visible_devices("GPU"):
        with contextlib.suppress(RuntimeError):
            tf.config.set_visible_devices([], "GPU")
    return not tf.config.get_visible_devices("GPU")


def _exit_after_uncaught_exception() -> None:
    if hasattr(sys, "last_exc"):
        _exit_immediately()


def _exit_immediately() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
