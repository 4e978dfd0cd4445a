"""The CPU time of other processes. Linux only."""

import time
from collections.abc import Iterable
from contextlib import suppress


def cpu_s(pids: Iterable[int]) -> float:
    """From the scheduler, to the nanosecond: psutil's times count in hundredths of a second."""
    total_s = 0.0
    for pid in pids:
        with suppress(OSError):
            total_s += time.clock_gettime((~pid << 3) | 2)  # Linux's clock of a process's CPU time
    return total_s
