"""Remembers a check that killed its process, so that the replacement process does not repeat it.

A marker file exists while the check runs, under a lock. Whoever holds the lock and finds the marker
knows that the process which wrote it is dead.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock

from deployments.errors import LoadError
from deployments.files.artifacts import cached_on_machine

_MEMORY_S = 24 * 3600  # not for ever: the process may have been killed for another reason


class CrashedBefore(Exception):
    """The same check ended an earlier process."""


class DeviceLost(LoadError):
    """The check left CUDA unusable in this process, which counts as a crash."""


@contextmanager
def crash_guard(identity: object) -> Iterator[None]:
    """`identity` is what the check depends on, as JSON. Raises OSError if it cannot be recorded."""
    folder = cached_on_machine("gpu-checks", identity, lambda _: None)
    marker = folder / "running"
    with FileLock(folder / "lock"):
        if marker.exists() and time.time() - marker.stat().st_mtime < _MEMORY_S:
            raise CrashedBefore(
                "an earlier process ended during the check of the Triton kernels. They are tried "
                f"again after a day, or once {marker} is deleted"
            )
        marker.touch()
        is_lost = False
        try:
            yield
        except DeviceLost:
            is_lost = True
            raise
        finally:
            if not is_lost:
                marker.unlink(missing_ok=True)
