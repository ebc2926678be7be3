"""Measures and limits the process's memory through the operating system and the C library."""

import contextlib
import ctypes
import resource
import sys

_PR_SET_THP_DISABLE = 41
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def bytes_touched_by_thread() -> int:
    """The memory that the calling thread has page-faulted in since it started.

    The difference between two readings measures a native library that does not report its use.
    """
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt * resource.getpagesize()


def disable_huge_pages() -> None:
    """One page fault could otherwise bring 2 MiB, which `bytes_touched_by_thread` would miss."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def limit_freed_memory() -> None:
    """Stops glibc from keeping up to 64 MiB a thread, which `return_freed_memory` cannot free."""
    with contextlib.suppress(AttributeError):
        for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, 3 << 20)


def return_freed_memory() -> None:
    """glibc keeps freed memory unless it is asked to give it back."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
