"""Chooses the number of training steps in one `jax.lax.scan`."""

import math

from t2r.jax_runtime.programs import LoweredStep
from t2r.jax_runtime.sharding import Layout

# A scan must amortize its dispatch, and end soon enough for a signal to be handled.
_DEFAULT_BYTES_PER_DEVICE = 2**24
_MAX_BYTES_PER_DEVICE = 2**28  # Applies if the user configures the scan length.
_CPU_FLOPS_PER_DEVICE = 2e10
_ACCELERATOR_FLOPS_PER_DEVICE = 2e12
_FLOPS_PER_WEIGHT_AND_EXAMPLE = 6


def choose_scan_length(
    step: LoweredStep, layout: Layout, period: int, is_requested: bool = False
) -> int:
    """Returns the largest divisor of `period` that is within the memory and FLOP limits.

    It measures no time, so a resumed run compiles the same program.

    Args:
        step: The training step.
        layout: The devices.
        period: The number of steps between the trainer's logging or checkpoint steps.
        is_requested: Whether the user configured scans of `period` steps, which raises the limits.
    """
    is_cpu = layout.mesh.devices.flat[0].platform == "cpu"
    if is_cpu and "stablehlo.convolution" in step.function.module:
        return 1  # Inside a loop, XLA's CPU backend computes convolution gradients slowly.
    batch_bytes = sum(spec.byte_count for spec in step.batch_specs)
    max_length = _MAX_BYTES_PER_DEVICE / batch_bytes
    if not is_requested:
        weight_specs = (spec for key, spec in step.state_specs.items() if key.startswith("model/"))
        weight_count = sum(math.prod(spec.shape) for spec in weight_specs)
        flops = _FLOPS_PER_WEIGHT_AND_EXAMPLE * weight_count * step.batch_specs[0].shape[0]
        max_flops = _CPU_FLOPS_PER_DEVICE if is_cpu else _ACCELERATOR_FLOPS_PER_DEVICE
        max_length = min(_DEFAULT_BYTES_PER_DEVICE / batch_bytes, max_flops / flops)
    lengths = range(1, int(min(period, max_length * layout.mesh.size)) + 1)
    return max((length for length in lengths if period % length == 0), default=1)
