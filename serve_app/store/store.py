"""An ingress's way to the store: transactions in threads, and a task that keeps it open and swept.

No failure of the store stops anything else. It is reported as StoreUnavailable, and the store is
tried again each second.
"""

import asyncio
import logging
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from sqlalchemy import Connection, delete, false
from sqlalchemy.exc import DataError, DBAPIError, IntegrityError

from serve_app.config import FleetConfig
from serve_app.store import schema
from serve_app.store.database import Database
from serve_app.store.errors import StoreUnavailable
from serve_app.store.location import Location
from serve_app.store.sqlite import Sqlite
from serve_app.store.tables import metadata

logger = logging.getLogger("ray.serve")

T = TypeVar("T")
Sweep = Callable[[Connection], int]

_READERS = 4
_TIMEOUT_S = 8  # a frozen server sets off none of the database's own
_RETRY_PERIOD_S = 1
_RETRIES_A_SWEEP = 5
_DEADLOCK, _DEADLOCK_TRIES = "40P01", 3


class Store:
    def __init__(self, location: Location, config: FleetConfig, fleet_id: str = "") -> None:
        self.config = config  # each deploy replaces it
        self.location = location
        self.problem: str | None = location.obstacle or "it is being opened"  # for a client
        # Each deletes a few expired rows and returns how many. It is called until that is 0.
        self.sweeps: list[Sweep] = []
        self._database = _database_at(location, fleet_id)
        self._readers = ThreadPoolExecutor(_READERS, "store-reader")
        writers = self._database.writers if self._database else 1
        self._writers = ThreadPoolExecutor(writers, "store-writer")
        self._is_open = False  # it has this release's format
        self._needs_scrub = True  # an earlier process may have died before its own
        self._keeping: asyncio.Task[None] | None = None

    def quota_bytes(self, client: str) -> int:
        limits = self.config.clients.get(client)
        return (limits and limits.store_quota) or self.config.store_quota

    async def open(self) -> None:
        """Try once, and go on trying in the background. It raises nothing."""
        if self._database is None:
            logger.warning("The fleet has no store: %s", self.problem)
            return
        with suppress(StoreUnavailable):
            await self._recover()
        self._keeping = asyncio.create_task(self._keep())

    async def close(self) -> None:
        self._is_open, self.problem = False, "the fleet is stopping"
        if self._keeping:
            self._keeping.cancel()
        for threads in (self._readers, self._writers):
            threads.shutdown(wait=False)
        if self._database:
            await asyncio.to_thread(self._database.close)

    async def read(self, work: Callable[..., T], *args: Any) -> T:
        """`work(connection, *args)`, in a transaction that waits for no writer."""
        self._require_open()
        return await self._in_thread(self._readers, self._transact, False, work, *args)

    async def write(self, work: Callable[..., T], *args: Any) -> T:
        """`work(connection, *args)`, committed unless it raises. After a deadlock it runs again.

        If the caller is cancelled, or the store stops answering, it may yet be committed.
        """
        self._require_open()
        return await self._in_thread(self._writers, self._transact, True, work, *args)

    async def scrub(self) -> None:
        """After deleting users' data: wipe its remains now, or failing that, soon."""
        assert self._database
        self._needs_scrub = True
        with suppress(StoreUnavailable):
            self._needs_scrub = not await self._in_thread(self._writers, self._database.scrub)

    async def sweep(self) -> None:
        for sweep in self.sweeps:
            while await self.write(sweep):
                self._needs_scrub = True
        if self._needs_scrub:
            await self.scrub()

    def report(self, cause: str, detail: object = "") -> StoreUnavailable:
        """Note a failure. Requests that can do without the store then leave it alone."""
        if cause != self.problem:
            first_line = str(detail).partition("\n")[0]  # later ones may quote a row
            logger.warning("The store cannot be used: %s. %s", cause, first_line)
        self.problem = cause
        return StoreUnavailable(cause)

    def _require_open(self) -> None:
        if not self._is_open:
            raise StoreUnavailable(self.problem or "it is being opened")

    async def _keep(self) -> None:
        assert self._database
        while True:
            for _ in range(_RETRIES_A_SWEEP):
                await asyncio.sleep(_RETRY_PERIOD_S)
                if self.problem:
                    with suppress(StoreUnavailable):
                        await self._recover()
            try:
                if self._is_open:
                    await self._in_thread(self._readers, self._database.check)
                    await self.sweep()
            except StoreUnavailable as error:
                self.report(error.cause)
            except Exception:  # a bug in one sweep must not end the recovery too
                logger.exception("Expired rows could not be deleted")

    async def _recover(self) -> None:
        try:
            await self._in_thread(self._writers, self._open)
        except StoreUnavailable as error:
            raise self.report(error.cause) from error
        logger.info("The store is open: %s", self.location.folder or self.location.url)
        self.problem = None

    def _open(self) -> None:
        assert self._database
        try:
            self._database.prepare()
            if self._transact(False, schema.revision_of) != schema.REVISION:
                self._is_open = False
                self._transact(True, self._migrate)
        except StoreUnavailable:
            self._is_open = False
            raise
        self._is_open = True  # even if it is full or locked, it can be read
        self._transact(True, _try_every_table)

    def _migrate(self, connection: Connection) -> None:
        assert self._database
        self._database.lock_for_migration(connection)
        schema.upgrade(connection)

    def _transact(self, writes: bool, work: Callable[..., T], *args: Any) -> T:
        assert self._database
        tries = _DEADLOCK_TRIES
        while True:
            try:
                with self._database.transaction(writes) as connection:
                    return work(connection, *args)
            except DBAPIError as error:
                tries -= 1
                if not tries or getattr(error.orig, "sqlstate", None) != _DEADLOCK:
                    raise

    async def _in_thread(
        self, threads: ThreadPoolExecutor, function: Callable[..., T], *args: Any
    ) -> T:
        assert self._database
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                return await asyncio.wrap_future(threads.submit(function, *args))
        except TimeoutError:
            raise self.report("it does not answer") from None
        except (IntegrityError, DataError):  # the statement's fault
            raise
        except (DBAPIError, sqlite3.Error, OSError) as error:
            cause = getattr(error, "orig", error)
            raise self.report(self._database.cause_of(cause), cause) from error


def _database_at(location: Location, fleet_id: str) -> Database | None:
    if location.url:
        from serve_app.store.postgresql import Postgresql  # other fleets save its import

        return Postgresql(location.url)
    return Sqlite(location.folder, fleet_id) if location.folder else None


def _try_every_table(connection: Connection) -> None:
    """It changes nothing, and fails where a write would find a lock or no permission."""
    for table in metadata.tables.values():
        connection.execute(delete(table).where(false()))
