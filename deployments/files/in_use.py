"""Keeps `fleetserve cache` from removing a folder that another process is serving from.

A process holds a shared lock on each folder that it uses. That writes nothing, and the kernel
releases it when the process ends, however it ends.
"""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_MOST_HELD = 128  # each takes a file descriptor; the one used longest ago is let go

_held: dict[Path, int] = {}
_guard = threading.Lock()


def hold(folder: Path) -> None:
    """From now on. Does nothing if it is missing, or its file system has no locks."""
    with _guard, suppress(OSError):
        earlier, _held[folder] = _held.pop(folder, None), os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(_held[folder], fcntl.LOCK_SH)
        finally:
            if earlier is not None:  # of this folder, or of one that had its name
                os.close(earlier)
            if len(_held) > _MOST_HELD:
                os.close(_held.pop(next(iter(_held))))


def release_all() -> None:
    with _guard:
        while _held:
            os.close(_held.popitem()[1])


@contextmanager
def alone_with(folder: Path) -> Iterator[bool]:
    """Whether no other process holds it. If so, none can begin to meanwhile."""
    with _guard:
        if (own := _held.pop(folder, None)) is not None:
            os.close(own)
    descriptor, is_alone = os.open(folder, os.O_RDONLY), True
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            is_alone = not isinstance(error, BlockingIOError)
        yield is_alone
    finally:
        os.close(descriptor)
