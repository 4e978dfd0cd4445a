"""One batch in the ingress that has its lease: it is validated, its lines are answered, it ends.

Only the store says what is done. So a run may stop at any point, and the next goes on from there.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

from fastapi import FastAPI
from sqlalchemy import Row

from serve_app.batches import leases, lines, records
from serve_app.batches.answers import Answer, LineId
from serve_app.batches.endpoints import ENDPOINTS
from serve_app.batches.files import PIECE_BYTES
from serve_app.batches.jsonl import request_of
from serve_app.batches.leases import Lease, LeaseLost
from serve_app.batches.patient_store import RETRY_PERIOD_S, PatientStore
from serve_app.batches.places import Claim, Places, queue_for
from serve_app.batches.sending import caller_for, send_line
from serve_app.batches.validation import Validation
from serve_app.routing.clients import CALLER
from serve_app.store.errors import OverQuota, StoreUnavailable

SAVE_PERIOD_S = 0.25
_MAX_UNSAVED_BYTES = 16 * 2**20  # above this, no line starts
_NO_KEY = "its client has no valid API key"


class Run:
    def __init__(
        self, api: FastAPI, batch: Row[Any], places: Places, validating: asyncio.Lock
    ) -> None:
        self.lease = Lease(batch.id, batch.lease_token)
        self.is_cancelled = batch.cancelling_at is not None
        self._api, self._batch, self._places, self._validating = api, batch, places, validating
        self._endpoint = ENDPOINTS[batch.endpoint]
        self._store = PatientStore(api.state.store)
        self._unsaved: dict[int, Answer] = {}
        self._unsaved_bytes = 0
        self._may_start = asyncio.Event()
        self._obstacle: str | None = None  # to every line
        self._refusal: str | None = None  # of a line that waits, since the last answer

    @property
    def waiting_for(self) -> str | None:
        return self._obstacle or self._refusal

    async def run(self) -> None:
        """If it is cancelled, it saves the answers that it has and gives up its lease."""
        CALLER.set(caller_for(self._api, self._batch.client, self._batch.id))
        try:
            with suppress(LeaseLost):
                if self._batch.in_progress_at or await self._validate():
                    await self._end(await self._answer_lines())
        except asyncio.CancelledError:
            with suppress(LeaseLost, StoreUnavailable):
                await self._try_saving()
                await self._api.state.store.write(leases.release, self.lease)
            raise

    async def _validate(self) -> bool:
        def queue_of(model: str | None) -> str:
            return queue_for(self._api.state.fleet.deployments_of(model, self._endpoint.kinds))

        async with self._validating:
            return await Validation(self._store, self.lease, self._batch, queue_of).run()

    async def _answer_lines(self) -> str:
        """Returns the status to end with."""
        while not (status := self._early_end()):
            if not self._has_key():
                self._obstacle = _NO_KEY
                await asyncio.sleep(RETRY_PERIOD_S)
            elif await self._answer_while_allowed():
                return "completed"
        return status

    async def _answer_while_allowed(self) -> bool:
        """True once every line has its answer in the store."""
        await self._try_saving()
        answering = asyncio.create_task(self._answer_all())
        try:
            while not self._early_end() and self._has_key():
                await asyncio.wait([answering], timeout=SAVE_PERIOD_S)
                if not await self._try_saving():
                    await asyncio.sleep(RETRY_PERIOD_S)
                elif answering.done() and not self._unsaved:
                    answering.result()
                    return True
                self._places.grant()
            return False
        finally:
            answering.cancel()
            await asyncio.wait([answering])

    async def _answer_all(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for queue, numbers in (await self._store.read(lines.in_order, self._batch.id)).items():
                tasks.create_task(self._start_lines(queue, numbers, tasks))

    async def _start_lines(
        self, queue: str, numbers: Sequence[int], tasks: asyncio.TaskGroup
    ) -> None:
        client = self._api.state.clients[self._batch.client]
        async for number, text in self._read(numbers):
            await self._may_start.wait()
            await self._places.take(claim := Claim(queue, client, self._batch.id, len(text)))
            task = tasks.create_task(self._answer(number, text))
            task.add_done_callback(lambda _, claim=claim: self._places.release(claim))  # type: ignore[misc]

    async def _answer(self, number: int, text: bytes) -> None:
        def on_wait(refusal: str) -> None:
            self._refusal = refusal

        custom_id, body = await request_of(text)
        line, client = LineId(self._batch.id, number, custom_id), self._batch.client
        self._keep(await send_line(self._api, client, self._endpoint, line, body, on_wait))
        self._refusal = None

    async def _end(self, status: str) -> None:
        """Answers that were made are kept even beyond the quota. Other lines get an error."""
        while page := self._page_of_unsaved():
            await self._store.write(records.save, self.lease, page, None)
            self._forget(page)
        for numbers in (await self._store.read(lines.in_order, self._batch.id)).values():
            async for number, text in self._read(sorted(numbers)):
                custom_id, _ = await request_of(text)
                page.append(LineId(self._batch.id, number, custom_id).unanswered(status))
                if len(page) == lines.PAGE_LINES:
                    await self._store.write(records.save, self.lease, page, None)
                    page = []
                await asyncio.sleep(0)
        await self._store.write(records.save, self.lease, page, None)
        await self._store.write(records.end, self.lease, status)

    async def _read(self, numbers: Sequence[int]) -> AsyncIterator[tuple[int, bytes]]:
        batch, at = self._batch, 0
        while wanted := list(numbers[at : at + lines.PAGE_LINES]):
            page = await self._store.read(lines.read, batch.id, batch.input_file_id, wanted)
            at += len(page)
            for number, text in page.items():
                if text is not None and number not in self._unsaved:
                    yield number, text

    async def _try_saving(self) -> bool:
        """While answers cannot be saved, they stay in memory and no line starts."""
        store = self._api.state.store
        left = len(self._unsaved)  # not those that come meanwhile, which might never end
        try:
            while left > 0:
                page = self._page_of_unsaved()
                await store.write(
                    records.save, self.lease, page, store.quota_bytes(self._batch.client)
                )
                self._forget(page)
                left -= len(page)
        except (OverQuota, StoreUnavailable) as error:
            self._obstacle = str(error)
            self._may_start.clear()
            return False
        self._obstacle = None
        self._may_start.set()
        return True

    def _keep(self, answer: Answer) -> None:
        self._unsaved[answer.number] = answer
        self._unsaved_bytes += len(answer.text)
        if self._unsaved_bytes > _MAX_UNSAVED_BYTES:
            self._may_start.clear()

    def _page_of_unsaved(self) -> list[Answer]:
        page, size_bytes = [], 0
        for answer in self._unsaved.values():
            page.append(answer)
            size_bytes += len(answer.text)
            if size_bytes >= PIECE_BYTES or len(page) == lines.PAGE_LINES:
                break
        return page

    def _forget(self, saved: Sequence[Answer]) -> None:
        for answer in saved:
            self._unsaved_bytes -= len(self._unsaved.pop(answer.number).text)

    def _early_end(self) -> str | None:
        if self.is_cancelled:
            return "cancelled"
        return "expired" if time.time() >= self._batch.expires_at else None

    def _has_key(self) -> bool:
        return self._api.state.keys.lets_in(self._batch.client)
