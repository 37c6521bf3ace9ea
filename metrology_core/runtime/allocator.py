"""Tunes the C allocator for training on the CPU."""

import ctypes
import platform

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8

_MIB = 2**20


def retain_freed_memory() -> None:
    """Stops glibc, for the whole process, from returning each step's buffers to the kernel.

    XLA reallocates the buffers at every step, and the page faults take about a third of a small
    network's training time. Memory that was freed before this call is returned first.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(_M_MMAP_MAX, 0)  # otherwise every buffer above 32 MiB is a new mapping
        libc.mallopt(_M_TRIM_THRESHOLD, 256 * _MIB)
        libc.mallopt(_M_TOP_PAD, 64 * _MIB)
        libc.mallopt(_M_ARENA_MAX, 1)  # otherwise every thread's arena would retain memory
