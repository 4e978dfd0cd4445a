"""Carries a job's deltas from the engine thread, which never waits, to an asyncio task."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress

from deployments.errors import FleetError
from deployments.protocol.messages import Delta, merge


class Outbox:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.ready = asyncio.Event()
        self.items: deque[Delta | FleetError] = deque()  # append, and then call `wake_readers`

    async def take(self) -> Delta:
        """All that has built up, as one delta."""
        while not self.items:
            await self.ready.wait()
            self.ready.clear()
        if isinstance(self.items[0], FleetError):
            raise self.items[0]
        deltas = []
        while self.items and isinstance(delta := self.items[0], Delta):
            deltas.append(delta)
            self.items.popleft()
        return merge(deltas)


def wake_readers(outboxes: Iterable[Outbox]) -> None:
    """With one call into each event loop, so that all its readers run in the same iteration."""
    events = defaultdict(list)
    for outbox in outboxes:
        events[outbox.loop].append(outbox.ready)
    for loop, ready in events.items():
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_set_all, ready)


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
