"""Gives back the memory that large bodies leave behind in a process that speaks HTTP.

glibc shrinks its heap only from the top. Small, lasting objects between freed bodies hold the rest,
so the process would ratchet up by megabytes at a time.
"""

import ctypes
import threading
import time
from functools import cache

_PERIOD_S = 20


@cache
def keep_heap_trimmed() -> None:
    """Starts one thread for the process, however often it is called."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # another C library has none

    def run() -> None:
        while trim:
            time.sleep(_PERIOD_S)
            trim(0)

    threading.Thread(target=run, name="heap-trim", daemon=True).start()
