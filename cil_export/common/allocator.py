"""A process-wide setting that speeds up torch on Linux CPUs."""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """glibc hands each step's activations back to the kernel, then faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the highest that it accepts
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
