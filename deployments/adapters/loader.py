"""Gives each request on a replica the weights of its adapter, and loads them when they are cold.

A request gets what the adapter's folder holds as it arrives. While the folder is half copied, it
gets the last whole version. A resumed reply names the content that it began with.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from cachetools import LRUCache

from deployments.adapters.base import AdapterBase
from deployments.adapters.copies import Copies, Copy
from deployments.adapters.folders import Stamp, fetch_adapter, read_whole, stamp_of, unchanged_for_s
from deployments.adapters.lora import Lora
from deployments.adapters.pool import MOST_ADAPTERS, Entry, Pool
from deployments.engine.sequence_input import SequenceInput
from deployments.errors import AdapterRefused, FleetError, LoadError, Unavailable
from deployments.protocol.budgets import MIB
from deployments.protocol.messages import AdapterRef
from deployments.protocol.specs import GenerativeSpec

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

SETTLE_S = 0.5
"""Files that changed more lately may be the first of several."""
COPY_WAIT_S = 10.0
"""With no earlier version at hand, a request waits while the files changed within this long."""
WATCH_PERIOD_S = 2.0


@dataclass(frozen=True)
class AdapterHost:
    """A backend's side. Its functions block, beside the engine, and raise LoadError."""

    base: AdapterBase
    pool_bytes: int
    size_bytes: Callable[[Lora], int]  # what an adapter takes of the pool
    load: Callable[[Lora], object]  # its weights, for a SequenceInput


@dataclass(frozen=True)
class Adapter:
    lora: Lora
    weights: object
    copy: Copy

    @property
    def digest(self) -> str:
        return self.copy.digest

    def applied_to(self, sequence: SequenceInput) -> SequenceInput:
        """Its KV is then cached by this adapter's content."""
        namespace = f"{sequence.namespace} {self.digest}"  # a client's name has no space
        return replace(sequence, namespace=namespace, adapter=self.weights)


@dataclass
class _Seen:
    """What is known of an adapter's folder."""

    folder: Path
    digest: str | None = None  # of its last whole version
    stamp: Stamp | None = None  # as it was last read
    fault: LoadError | None = None  # which that reading found


class AdapterLoader:
    def __init__(self, host: AdapterHost, spec: GenerativeSpec) -> None:
        self.pool: Pool[Adapter] = Pool(host.pool_bytes)
        self._host, self._spec = host, spec
        self._copies = Copies()
        self._seen: LRUCache[AdapterRef, _Seen] = LRUCache(16 * MOST_ADAPTERS)
        self._turn = asyncio.Lock()  # cold adapters load one at a time, and warm ones wait for none
        self._thread = ThreadPoolExecutor(1, "adapters")
        self._watching: asyncio.Task[None] | None = None

    def held(self) -> frozenset[str]:
        """The names and the digests of those in the pool."""
        return frozenset({*(ref.name for ref in self._held()), *self.pool.entries})

    def close(self) -> None:
        """Any thread may call it."""
        if self._watching and not (loop := self._watching.get_loop()).is_closed():
            loop.call_soon_threadsafe(self._watching.cancel)
        self._copies.close()

    @asynccontextmanager
    async def lease(self, ref: AdapterRef, digest: str | None = None) -> AsyncIterator[Adapter]:
        """With a digest, that very version."""
        try:
            entry = await (self._version(ref, digest) if digest else self._latest(ref))
        except LoadError as error:
            raise AdapterRefused.because(ref.name, str(error)) from None
        try:
            yield entry.value
        finally:
            self.pool.release(entry)

    async def _latest(self, ref: AdapterRef) -> Entry[Adapter]:
        seen, started_s = await self._find(ref), time.monotonic()
        while True:
            stamp = await asyncio.to_thread(self._look_at, seen.folder)
            age_s, waited_s = unchanged_for_s(stamp), time.monotonic() - started_s
            is_known = stamp == seen.stamp
            if is_known and not seen.fault and (entry := self.pool.take(seen.digest)):
                return entry
            if age_s >= SETTLE_S and not (is_known and seen.fault):
                if entry := await self._load_current(seen, stamp):
                    return entry
                continue
            if (is_known or waited_s > SETTLE_S) and seen.digest in self.pool.entries:
                return await self._version(ref, seen.digest)
            may_be_copying = (age_s if stamp else waited_s) < COPY_WAIT_S
            if is_known and seen.fault and not (seen.fault.transient and may_be_copying):
                fault, seen.stamp = seen.fault, None  # a full disk, say, may be gone next time
                raise fault
            await asyncio.sleep(SETTLE_S / 5)

    async def _load_current(self, seen: _Seen, stamp: Stamp) -> Entry[Adapter] | None:
        """None if the folder is at fault, or has changed since the stamp."""

        def copy_whole() -> Copy | None:
            if stamp != stamp_of(seen.folder):
                return None
            read_whole(seen.folder)  # before a large file is copied in vain
            copy = self._copies.make(seen.folder)
            return copy if stamp == stamp_of(seen.folder) else None

        async with self._turn:
            if stamp == seen.stamp and (seen.fault or seen.digest in self.pool.entries):
                return None if seen.fault else self.pool.take(seen.digest)
            try:
                if (copy := await self._in_thread(copy_whole)) is None:
                    return None
                entry = await self._load(copy)
            except LoadError as error:
                logger.warning("The adapter in %s is not loaded: %s", seen.folder, error)
                seen.stamp, seen.fault = stamp, LoadError(str(error), error.transient)
                return None
            seen.stamp, seen.digest, seen.fault = stamp, copy.digest, None
            return entry

    async def _version(self, ref: AdapterRef, digest: str) -> Entry[Adapter]:
        if entry := self.pool.take(digest):
            return entry
        held = self.pool.entries.get(digest)  # it is draining, and this keeps its copy
        kept, seen = held.value.copy if held else None, await self._find(ref)
        async with self._turn:
            if entry := self.pool.take(digest):
                return entry
            copy = kept or await self._in_thread(
                lambda: self._copies.make(self._copies.find(digest) or seen.folder)
            )
            if copy.digest != digest:
                raise Unavailable(f"adapter '{ref.name}' was replaced during this reply; ask again")
            return await self._load(copy)

    async def _load(self, copy: Copy) -> Entry[Adapter]:
        if copy.digest not in self.pool.entries:
            lora, size_bytes = await self._in_thread(lambda: self._read(copy))
            await self.pool.make_room(size_bytes)
            weights = await self._in_thread(lambda: self._host.load(lora))
            self.pool.add(copy.digest, Adapter(lora, weights, copy), size_bytes)
            if self._watching is None or self._watching.done():
                self._watching = asyncio.create_task(self._keep_current())
        entry = self.pool.take(copy.digest)
        assert entry, "only the holder of the turn drains"
        return entry

    async def _keep_current(self) -> None:
        """Or the version that stands in for a half-copied one might be long outdated."""

        def changed(held: dict[AdapterRef, _Seen]) -> list[AdapterRef]:
            return [ref for ref, seen in held.items() if stamp_of(seen.folder) != seen.stamp]

        while self.pool.entries:
            await asyncio.sleep(WATCH_PERIOD_S)
            for ref in await asyncio.to_thread(changed, self._held()):
                with suppress(FleetError):
                    self.pool.release(await self._latest(ref))

    def _held(self) -> dict[AdapterRef, _Seen]:
        return {ref: seen for ref, seen in self._seen.items() if seen.digest in self.pool.entries}

    def _read(self, copy: Copy) -> tuple[Lora, int]:
        lora = self._host.base.read(copy.as_safetensors())
        if (size_bytes := self._host.size_bytes(lora)) > self.pool.capacity_bytes:
            raise LoadError(
                f"it takes {size_bytes / MIB:.0f} MiB, and the pool has "
                f"{self.pool.capacity_bytes / MIB:.0f} MiB. Raise the model's `adapter_memory`"
            )
        return lora, size_bytes

    async def _find(self, ref: AdapterRef) -> _Seen:
        if ref not in self._seen:
            folder = await asyncio.to_thread(fetch_adapter, ref.source, ref.revision, self._spec)
            self._seen.setdefault(ref, _Seen(folder))
        return self._seen[ref]

    def _look_at(self, folder: Path) -> Stamp:
        self._copies.touch()
        return stamp_of(folder)

    async def _in_thread(self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)
