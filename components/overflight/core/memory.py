"""Allocator and garbage collector tuning for the pipeline's processes."""

import atexit
import ctypes
import gc
import platform


def disable_malloc_trim() -> None:
    """Stop glibc from returning freed arrays to the kernel, which causes page faults at every training step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold = -1
        mmap_max = -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)


def raise_gc_threshold() -> None:
    """Raise the garbage collection thresholds. Collections take a quarter of the time to import PyTorch."""
    gc.set_threshold(50_000, 20, 100)
    atexit.register(gc.freeze)
