"""The task in each ingress that takes batches nobody runs, and keeps the leases of its own."""

import asyncio
import logging
import secrets
from collections import defaultdict
from contextlib import suppress

from fastapi import FastAPI

from serve_app.batches import files, leases, records
from serve_app.batches.places import Places, capacity_of
from serve_app.batches.run import Run
from serve_app.store.errors import StoreUnavailable

logger = logging.getLogger("ray.serve")

POLL_PERIOD_S = 1.0


class BatchWorker:
    """`api.state` has the store, the fleet, the keys and the clients."""

    def __init__(self, api: FastAPI) -> None:
        self._api, self._store = api, api.state.store
        self._store.sweeps += [files.sweep, records.sweep]
        self._id = secrets.token_hex(8)
        self._places = Places(lambda queue: capacity_of(api.state.fleet, queue))
        self._runs: dict[Run, asyncio.Task[None]] = {}
        self._validating: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by client
        self._has_news = asyncio.Event()
        self._is_closed = False
        self._working = asyncio.create_task(self._work())

    def wake(self) -> None:
        """A batch was made or cancelled here. Other ingresses see that at their next poll."""
        self._has_news.set()

    async def close(self) -> None:
        """Give way. Lines that are running are dropped, and answered by the next to take them."""
        self._is_closed = True
        self.wake()
        await asyncio.shield(self._working)

    @property
    def _is_stopping(self) -> bool:
        return self._is_closed or self._api.state.fleet.is_stopping

    async def _work(self) -> None:
        while not self._is_stopping:
            self._has_news.clear()
            try:
                if not self._store.problem:
                    await self._renew()
                    await self._take_more()
            except StoreUnavailable:
                pass  # the store logs it
            except Exception:
                logger.exception("Batches could not be looked for")
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), POLL_PERIOD_S)
        for task in (tasks := list(self._runs.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _renew(self) -> None:
        if not (runs := dict(self._runs)):
            return
        statuses = await self._store.write(leases.renew, {r.lease: r.waiting_for for r in runs})
        for run, task in runs.items():
            run.is_cancelled |= statuses[run.lease] == "cancelling"
            if statuses[run.lease] is None:
                task.cancel()

    async def _take_more(self) -> None:
        own = {run.lease.batch_id for run in self._runs}
        for batch_id in await self._store.read(leases.find_free, self._id, own):
            if batch := await self._store.write(leases.take, self._id, batch_id):
                run = Run(self._api, batch, self._places, self._validating[batch.client])
                self._runs[run] = asyncio.create_task(self._see_through(run))

    async def _see_through(self, run: Run) -> None:
        try:
            await run.run()
            self.wake()  # its client may have another waiting
        except Exception:
            logger.exception("%s stopped, and goes on when its lease ends", run.lease.batch_id)
        finally:
            del self._runs[run]
