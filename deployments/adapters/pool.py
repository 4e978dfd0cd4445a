"""The adapters that a replica holds in memory: which stay, and which make room for a new one."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

Value = TypeVar("Value")

MOST_ADAPTERS = 256
HOT_S = 2.0
"""An adapter that was used more than once is spared this long after its last use."""
PATIENCE_S = 5.0
"""After a cold adapter has waited this long, the busy ones in its way take no new requests."""


@dataclass(eq=False)
class Entry(Generic[Value]):
    value: Value
    size_bytes: int
    users: int = 0
    uses: int = 0
    used_s: float = 0.0
    is_draining: bool = False


class Pool(Generic[Value]):
    """For one event loop. Its owner makes room for one adapter at a time, in order of arrival."""

    def __init__(self, capacity_bytes: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.capacity_bytes = capacity_bytes
        self.entries: dict[str, Entry[Value]] = {}  # by digest
        self._clock = clock
        self._released = asyncio.Event()

    @property
    def used_bytes(self) -> int:
        return sum(each.size_bytes for each in self.entries.values())

    def take(self, digest: str | None) -> Entry[Value] | None:
        """It stays until it is released."""
        entry = self.entries.get(digest or "")
        if entry is None or entry.is_draining:
            return None
        entry.users, entry.uses = entry.users + 1, entry.uses + 1
        return entry

    def release(self, entry: Entry[Value]) -> None:
        entry.users, entry.used_s = entry.users - 1, self._clock()
        self._released.set()

    def add(self, digest: str, value: Value, size_bytes: int) -> None:
        self.entries[digest] = Entry(value, self._charged(size_bytes), used_s=self._clock())

    def clear_idle(self) -> None:
        self.entries = {digest: each for digest, each in self.entries.items() if each.users}

    async def make_room(self, size_bytes: int) -> None:
        """Evicts the least recently used idle adapters, and waits for busy ones if it must."""
        started_s = self._clock()
        try:
            while True:
                victims = self._victims(self._charged(size_bytes))
                if not any(self.entries[digest].users for digest in victims):
                    break
                for digest in victims:
                    self.entries[digest].is_draining = self._clock() - started_s > PATIENCE_S
                self._released.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._released.wait(), HOT_S / 4)
            for digest in victims:
                del self.entries[digest]
        finally:
            for entry in self.entries.values():
                entry.is_draining = False

    def _victims(self, size_bytes: int) -> list[str]:
        """Hot adapters go last, or a flood of cold ones would evict each between two requests."""
        now_s, lacking_bytes = self._clock(), self.used_bytes + size_bytes - self.capacity_bytes

        def order(digest: str) -> tuple[bool, bool, bool, float]:
            entry = self.entries[digest]
            is_hot = entry.uses > 1 and (entry.users > 0 or now_s - entry.used_s < HOT_S)
            is_idle = not (entry.users or is_hot)
            return not is_idle, not entry.is_draining, is_hot, entry.used_s + now_s * entry.users

        victims = []
        for digest in sorted(self.entries, key=order):
            if lacking_bytes > 0:
                victims.append(digest)
                lacking_bytes -= self.entries[digest].size_bytes
        return victims

    def _charged(self, size_bytes: int) -> int:
        return max(size_bytes, self.capacity_bytes // MOST_ADAPTERS)
