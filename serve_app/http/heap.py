"""Gives back the memory that large messages leave behind in a process that runs no model.

Once glibc has freed a large block, it serves such blocks from its heaps, and lets each thread's
heap keep twice that size unused. Small, lasting objects between freed blocks hold more. So the
process would ratchet up by megabytes at a time.
"""

import ctypes
import threading
import time
from functools import cache

from deployments.sizing.hardware import trim_heap

_PERIOD_S = 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's malloc.h
_LARGE_BLOCK_BYTES = 1 << 20  # above the sockets' buffers, so that a usual request maps nothing


@cache
def keep_heap_trimmed() -> None:
    """Starts one thread for the process, however often it is called."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallopt"):  # another C library
        return
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BLOCK_BYTES)

    def run() -> None:
        while True:
            time.sleep(_PERIOD_S)
            trim_heap()

    threading.Thread(target=run, name="heap-trim", daemon=True).start()
