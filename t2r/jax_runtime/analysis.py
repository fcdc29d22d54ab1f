"""Reports the collectives, memory use and custom calls of a step, without its target devices."""

import dataclasses
import math
import re

from t2r.errors import T2RError
from t2r.jax_runtime.compilation import lower_program
from t2r.jax_runtime.programs import LoweredStep
from t2r.jax_runtime.sharding import Layout

_COLLECTIVE = re.compile(
    r"= (.+?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)
_ARRAY_TYPE = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_PORTABLE_CUSTOM_CALLS = {"Eigh", "ProductOfElementaryHouseholderReflectors", "Qr", "mhlo.topk"}
_CUSTOM_CALL = re.compile(r'stablehlo\.custom_call @"?([\w.]+)')


@dataclasses.dataclass(frozen=True)
class StepAnalysis:
    """The static properties of one step.

    Attributes:
        custom_calls: The custom call targets that the platform's compiler must implement.
        collectives: For each kind, the `count` of ops and the `bytes` of their results per device.
        bytes_per_device: The sizes of the `state`, the `batch` and the `temporary` buffers (an
            estimate), and their `total`.
    """

    custom_calls: list[str]
    collectives: dict[str, dict[str, int]]
    bytes_per_device: dict[str, int]


def analyze_step(step: LoweredStep, layout: Layout, platform: str) -> StepAnalysis:
    """Lowers `step` for `platform`, and partitions it for the virtual CPU devices of `layout`.

    Raises:
        T2RError: The step has a custom call that XLA does not implement on every platform.
    """
    module = lower_program(step, layout, None, platform).as_text()
    custom_calls = set(_CUSTOM_CALL.findall(module))
    if unsupported_calls := custom_calls - _PORTABLE_CUSTOM_CALLS:
        raise T2RError(
            f"The step has the custom call {min(unsupported_calls)}, which XLA does not implement."
        )
    # Only partitioning and buffer assignment are needed, so the machine code is not optimized.
    executable = lower_program(step, layout, None).compile({"xla_backend_optimization_level": 0})
    memory = executable.memory_analysis()
    assert memory
    byte_counts = {
        "state": sum(
            math.prod(layout.get_state_sharding(shape).shard_shape(shape)) * dtype.itemsize
            for shape, dtype in step.state_specs.values()
        ),
        "batch": sum(spec.byte_count for spec in step.batch_specs) // layout.mesh.size,
        "temporary": memory.temp_size_in_bytes,
    }
    byte_counts["total"] = sum(byte_counts.values())
    collectives = _count_collectives(executable.as_text() or "")
    return StepAnalysis(sorted(custom_calls), collectives, byte_counts)


def _count_collectives(hlo_text: str) -> dict[str, dict[str, int]]:
    collectives: dict[str, dict[str, int]] = {}
    for result_types, kind in _COLLECTIVE.findall(hlo_text):
        totals = collectives.setdefault(kind, {"count": 0, "bytes": 0})
        totals["count"] += 1
        for bit_width, shape in _ARRAY_TYPE.findall(result_types):
            element_count = math.prod(int(size) for size in shape.split(",") if size)
            totals["bytes"] += element_count * int(bit_width or 8) // 8
    return collectives
