"""Decides which benchmark subjects this machine can run."""

import functools
import importlib.util
import os
import subprocess
from pathlib import Path

_PEER_PACKAGES = ("torch", "jax", "onnxruntime")
_MODULE_PACKAGES = {"devices.train_flax": ("jax", "flax", "optax"), "devices.train_t2r": ("jax",)}
_BFLOAT16_CPU_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}  # The last is Arm's.


def get_skip_reason(name: str, module: str, requires_gpu: bool = False) -> str | None:
    """Returns why the subject `name`, which `module` implements, cannot run here, or None."""
    if requires_gpu and not has_gpu():
        return "no NVIDIA GPU is visible."
    suffix = module.rpartition("_")[2]
    for package in _MODULE_PACKAGES.get(module, (suffix,) if suffix in _PEER_PACKAGES else ()):
        if not importlib.util.find_spec(package):
            return f"{package} is not installed. Run `make peers`."
    if name.endswith("_bfloat16") and not _has_native_bfloat16():
        return "the processor has no bfloat16 instructions, and emulating them takes minutes."
    return None


@functools.cache
def has_gpu() -> bool:
    """Returns whether `nvidia-smi` lists a GPU, unless CUDA_VISIBLE_DEVICES hides all of them."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        result = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True)
    except OSError:
        return False
    return any(line.startswith("GPU ") for line in result.stdout.splitlines())


def _has_native_bfloat16() -> bool:
    cpu_info = Path("/proc/cpuinfo")
    return cpu_info.exists() and not _BFLOAT16_CPU_FLAGS.isdisjoint(cpu_info.read_text().split())
