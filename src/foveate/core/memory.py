"""glibc allocator settings that speed up forward and backward passes on a CPU."""

import ctypes
import platform
import sys

_IS_GLIBC = sys.platform == "linux" and platform.libc_ver()[0] == "glibc"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def retain_freed_memory() -> None:
    """Let glibc retain up to 1 GiB of freed memory, for the rest of the process.

    By default it returns each pass's activations to the kernel, and the page faults of the next
    pass can take a quarter of the time.
    """
    if _IS_GLIBC:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)


def release_freed_memory() -> None:
    """Return freed memory to the kernel. A long run must call this periodically.

    oneDNN caches a primitive for each layer and batch size, which fragments and grows the heap.
    """
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
