"""glibc gives an image's buffers back to the system when they are freed, and faults them in again for the next."""

import ctypes
import platform

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # from malloc.h


def keep_freed_memory() -> None:
    """Up to 64 MB for each thread. On a virtual machine, the faults can be a third of the time to decode."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for option, megabytes in ((_TRIM_THRESHOLD, 64), (_TOP_PAD, 16), (_MMAP_THRESHOLD, 32)):
            mallopt(option, megabytes << 20)
