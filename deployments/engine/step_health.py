"""Judges whether an engine or a scorer is still fit to serve, from how its steps go.

One failed step is a request's problem. Several in a row, a broken CUDA context or a step that
never ends are the replica's: its health check then fails, and it is replaced.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from deployments.errors import EngineFailure

STALL_S = 300
MOST_FAILED_STEPS = 5
_LONGEST_CPU_STEP_S = 3600  # even while the process computes
_COMPUTING_CORES = 0.2  # a process that uses less is waiting, not computing


class StepHealth:
    """Steps may overlap, on several threads. `check` may be called from any thread."""

    def __init__(self, device: str = "cpu") -> None:
        self._on_cpu = device == "cpu"  # a wait for a GPU spins, so there CPU time shows nothing
        self._started_s: dict[object, tuple[float, float]] = {}  # by step: wall and CPU clocks
        self._failed_steps = 0
        self._context_lost = False

    @contextmanager
    def step(self) -> Iterator[None]:
        self._started_s[key := object()] = time.monotonic(), time.process_time()
        try:
            yield
        except Exception as error:
            self._failed_steps += 1
            self._context_lost |= _is_sticky_cuda_error(error)
            raise
        else:
            self._failed_steps = 0
        finally:
            del self._started_s[key]

    def check(self) -> None:
        """Raise EngineFailure if the replica should be replaced."""
        if self._context_lost:
            raise EngineFailure("a CUDA error has made the GPU unusable to this process")
        if (failed := self._failed_steps) >= MOST_FAILED_STEPS:
            raise EngineFailure(f"the model has failed {failed} steps in a row")
        for wall_s, cpu_s in list(self._started_s.values()):
            elapsed_s = time.monotonic() - wall_s
            computing = self._on_cpu and time.process_time() - cpu_s > _COMPUTING_CORES * elapsed_s
            if elapsed_s > (_LONGEST_CPU_STEP_S if computing else STALL_S):
                raise EngineFailure(f"the model has been in one step for {elapsed_s:.0f} s")


def _is_sticky_cuda_error(error: Exception) -> bool:
    """After an illegal access or a device-side assert, every CUDA call of the process fails."""
    text = str(error).lower()
    from_cuda = any(mark in text for mark in ("cuda error", "cuda failure", "error [cuda]"))
    return from_cuda and "out of memory" not in text and "alloc_failed" not in text
