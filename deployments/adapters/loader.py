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
from deployments.adapters.folders import Stamp, fetch_adapter, stamp_of, unchanged_for_s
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
    # Its weights, for a SequenceInput. The folder is for files that last as long as they do.
    load: Callable[[Lora, Path], object]


@dataclass(frozen=True)
class Adapter:
    digest: str
    lora: Lora
    weights: object
    copy: Copy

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
        self._threads = ThreadPoolExecutor(2, "adapters")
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
        async with self._turn:
            if stamp == seen.stamp and (seen.fault or seen.digest in self.pool.entries):
                return None if seen.fault else self.pool.take(seen.digest)
            try:
                entry = await self._load(seen.folder, stamp)
            except LoadError as error:
                logger.warning("The adapter in %s is not loaded: %s", seen.folder, error)
                seen.stamp, seen.fault = stamp, LoadError(str(error), error.transient)
                return None
            if entry:
                seen.stamp, seen.digest, seen.fault = stamp, entry.value.digest, None
            return entry

    async def _version(self, ref: AdapterRef, digest: str) -> Entry[Adapter]:
        if entry := self.pool.take(digest):
            return entry
        # If it is draining, this keeps its copy on the disk.
        _kept = self.pool.entries[digest].value.copy if digest in self.pool.entries else None
        seen = await self._find(ref)
        async with self._turn:
            if entry := self.pool.take(digest):
                return entry
            folder = await self._in_thread(lambda: self._copies.find(digest) or seen.folder)
            with suppress(LoadError):
                entry = await self._load(folder, await self._in_thread(stamp_of, folder), digest)
        if entry is None:
            raise Unavailable(f"adapter '{ref.name}' was replaced during this reply; ask again")
        return entry

    async def _load(
        self, folder: Path, stamp: Stamp, wanted: str | None = None
    ) -> Entry[Adapter] | None:
        """In the turn. None if the files differ from the stamp, or from the wanted digest."""
        copy = await self._in_thread(self._copies.make, folder)
        writing = self._threads.submit(copy.write)  # on another core, beside the rest
        lora, size_bytes = await self._in_thread(self._read, copy)
        digest = await self._in_thread(copy.read_digest)
        if wanted not in (None, digest):
            return None
        adapter = None
        if digest not in self.pool.entries:
            await self.pool.make_room(size_bytes)
            weights = await self._in_thread(self._host.load, lora, copy.folder)
            adapter = Adapter(digest, lora, weights, copy)
        if failure := await self._in_thread(writing.exception):
            logger.warning("No stream can resume on an adapter once it is replaced: %s", failure)
        if await self._in_thread(stamp_of, folder) != stamp:
            return None
        if adapter:
            if not failure:
                await self._in_thread(copy.publish, digest)
            self.pool.add(digest, adapter, size_bytes)
            if self._watching is None or self._watching.done():
                self._watching = asyncio.create_task(self._keep_current())
        return self.pool.take(digest)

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

    async def _in_thread(self, work: Callable[..., Result], *args: object) -> Result:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)
        except OSError as error:
            message = f"it cannot be read, or copied into the cache: {error.strerror}"
            raise LoadError(message, transient=isinstance(error, FileNotFoundError)) from None
