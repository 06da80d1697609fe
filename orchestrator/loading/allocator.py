"""glibc gives a freed image's or tensor's memory back to the system, and faults it in again for the next."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # from malloc.h


def keep_freed_memory() -> None:
    """Up to 64 MB for each thread. On a virtual machine, the faults can be a third of decoding or of a step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for option, megabytes in ((_TRIM_THRESHOLD, 64), (_TOP_PAD, 16), (_MMAP_THRESHOLD, 32)):
            mallopt(option, megabytes << 20)


def use_huge_pages() -> None:
    """Call before importing torch. Tensors too large to be kept then take 512 times fewer faults, on Linux."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
