"""Tells a replica whether another on its GPU, or on the cores that it shares, has live requests.

Each device of a node has a file. A replica locks a byte of it while it has live requests, so the
mark goes when its process does, and looking for one takes a single system call.
"""

import asyncio
import fcntl
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from deployments.engine.pacer import LIVE_IS_ABOUT_S

_POLL_S, _QUIET_POLL_S = 0.004, 0.1  # while a neighbour has lately had live requests, and while not


class Neighbours:
    def __init__(self, paths: Sequence[Path], hold_background: Callable[[bool], None]) -> None:
        """`hold_background` is told, while there is any, whether background work must wait."""
        self._files = [os.open(path, os.O_RDWR | os.O_CREAT, 0o600) for path in paths]
        self._hold_background = hold_background
        self._live = self._background = 0  # calls
        self._watching: asyncio.Task[None] | None = None
        self._seen_live_s = -math.inf

    @contextmanager
    def serving(self, background: bool) -> Iterator[None]:
        """Around one call that has the replica awake."""
        count = self._count_background if background else self._count_live
        count(1)
        try:
            yield
        finally:
            count(-1)

    def _count_live(self, change: int) -> None:
        before, self._live = self._live, self._live + change
        if not (before and self._live):
            for file in self._files:
                fcntl.lockf(file, fcntl.LOCK_EX if self._live else fcntl.LOCK_UN, 1, os.getpid())

    def _count_background(self, change: int) -> None:
        self._background += change
        if self._background and self._files and not self._watching:
            self._watching = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        try:
            while self._background:
                if are_live := any(map(_is_locked_by_another, self._files)):
                    self._seen_live_s = time.monotonic()
                self._hold_background(are_live)
                is_about = time.monotonic() - self._seen_live_s < LIVE_IS_ABOUT_S
                await asyncio.sleep(_POLL_S if is_about else _QUIET_POLL_S)
        finally:
            self._watching = None
            self._hold_background(False)


def _is_locked_by_another(file: int) -> bool:
    try:
        os.lockf(file, os.F_TEST, 0)
    except (BlockingIOError, PermissionError):
        return True
    return False
