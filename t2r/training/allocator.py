"""Tunes glibc's memory allocator for training. With another C library, it does nothing."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_THRESHOLD_BYTES = 2**30


def disable_malloc_trim() -> None:
    """Stops glibc from releasing each step's tensors to the kernel, which causes page faults.

    Call it after creating the datasets: TensorFlow's first generator dataset resets the setting.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(_M_MMAP_THRESHOLD, _THRESHOLD_BYTES):
            mallopt(_M_TRIM_THRESHOLD, _THRESHOLD_BYTES)


def release_freed_memory() -> None:
    """Releases the allocator's free memory to the kernel."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
