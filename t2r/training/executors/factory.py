"""Creates the executor for a run's devices."""

from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf
from absl import logging

from t2r.models import BuiltModel
from t2r.training.devices import Devices
from t2r.training.executors.protocol import Executor
from t2r.training.executors.tensorflow_executor import TensorFlowExecutor


def create_executor(
    devices: Devices,
    built_model: BuiltModel,
    variables: Mapping[str, tf.Variable] | None = None,
    *,
    jit_compile: bool | None = None,
    fsdp: bool = False,
    cache_directory: Path | None = None,
) -> Executor:
    """Creates the executor for `devices`, with the current variable values as its state.

    Args:
        devices: The result of `find_devices`, which selects the TensorFlow or the JAX executor.
        built_model: The model to train or evaluate.
        variables: The state variables by checkpoint key. The default is `built_model.get_state()`.
        jit_compile: Whether the TensorFlow executor uses XLA. None decides from the step's ops. The
            JAX executor always uses XLA.
        fsdp: Whether the JAX executor shards large state arrays across the devices.
        cache_directory: The directory of JAX's persistent compilation cache, or None for no cache.
    """
    variables = built_model.get_state() if variables is None else variables
    if not devices.jax_devices:
        return TensorFlowExecutor(built_model, variables, devices.kind, jit_compile)
    from t2r.training.executors.jax_executor import JaxExecutor

    if jit_compile is False:
        logging.warning(
            f"jit_compile=False has no effect on {devices}. To train without XLA on one device, "
            "bind executor = 'tensorflow'."
        )
    return JaxExecutor(built_model, variables, devices, fsdp, cache_directory)
