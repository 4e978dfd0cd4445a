"""The store, for work that has nobody to tell of a failure: it waits until the store is back."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from serve_app.store.errors import StoreUnavailable
from serve_app.store.store import Store

T = TypeVar("T")

RETRY_PERIOD_S = 1.0


class PatientStore:
    """What it writes must be safe to write twice."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.quota_bytes = store.quota_bytes

    async def read(self, work: Callable[..., T], *args: Any) -> T:
        return await _persist(lambda: self._store.read(work, *args))

    async def write(self, work: Callable[..., T], *args: Any) -> T:
        return await _persist(lambda: self._store.write(work, *args))


async def _persist(attempt: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await attempt()
        except StoreUnavailable:
            await asyncio.sleep(RETRY_PERIOD_S)
