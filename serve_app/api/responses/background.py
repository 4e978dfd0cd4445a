"""Runs `background` responses, apart from the request that made them.

All else goes through the store, so any ingress can follow or cancel one. Its ingress writes its
events there, and learns from each write whether to go on. If that ingress dies, another fails it.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from sqlalchemy import Connection

from serve_app.api.responses.saving import Saving
from serve_app.http.blocks import Event
from serve_app.http.dialect import with_fallback
from serve_app.http.errors import to_problem
from serve_app.http.image_memory import Hold
from serve_app.routing.clients import current_caller
from serve_app.store import quota, responses
from serve_app.store.errors import StoreUnavailable
from serve_app.store.responses import Owner
from serve_app.store.store import Store

_WRITE_PERIOD_S = 0.2
SILENCE_S = 20.0
_QUIET_PERIOD_S = 1.0  # between writes with no event
_REFUSAL_WAIT_S = 0.25  # a request that is refused so soon gets its HTTP status
_GIVE_UP_S = 600  # on a store that stays away after the reply has ended
_LOST = {"code": "server_error", "message": "the server stopped during this response; ask again"}

Emit = Callable[[list[Event]], None]
Reply = Callable[[Emit], Awaitable[None]]


class BackgroundResponses:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._writing: dict[str, asyncio.Task[None]] = {}  # by response id
        store.sweeps.append(self._fail_lost)

    async def start(self, saving: Saving, reply: Reply, images: Hold) -> responses.Response:
        """The queued response. Until then, an error leaves nothing running and nothing stored."""
        run = _Run(saving, reply)
        with ExitStack() as held:
            held.callback(run.generating.cancel)
            with suppress(TimeoutError):
                await asyncio.wait_for(run.accepted, _REFUSAL_WAIT_S)
            await saving.save(run.queued)
            with suppress(StoreUnavailable):  # its first events, before it can be cancelled
                await run.write()
            held.enter_context(images.extended())
            closing = held.pop_all()
        current_caller().goes_on = run.generating
        closing.callback(self._writing.pop, saving.output.id)
        self._writing[saving.output.id] = writing = asyncio.create_task(run.keep_writing())
        writing.add_done_callback(lambda _: closing.close())
        return run.queued

    def stop(self, response_id: str) -> None:
        """It was cancelled or deleted here. Another ingress finds that out at its next write."""
        if writing := self._writing.get(response_id):
            writing.cancel()

    async def drain(self, timeout_s: float) -> None:
        if self._writing:
            await asyncio.wait(self._writing.values(), timeout=timeout_s)

    def _fail_lost(self, connection: Connection) -> int:
        lost = responses.silent(connection, SILENCE_S, but=list(self._writing))
        for row in lost:
            owner = Owner(row.client, self._store.config.keep_responses_s)
            end_early(connection, owner, row.id, {"status": "failed", "error": _LOST})
        return len(lost)


def end_early(
    connection: Connection, owner: Owner, response_id: str, changes: dict[str, Any]
) -> responses.Response | None:
    """The response, with `changes` if it was running. There is no event for a cancellation."""
    quota.lock(connection, owner.client)
    row = responses.find(connection, owner, response_id)
    response = responses.read(connection, owner, response_id)
    if not (row and response and row.is_running):
        return response
    response = {**response, **changes}
    failure = {"type": "response.failed", "sequence_number": row.event_count, "response": response}
    events = [failure] if response["status"] == "failed" else []
    responses.advance(connection, owner, response_id, response, events)
    return response


class _Run:
    def __init__(self, saving: Saving, reply: Reply) -> None:
        self._saving = saving
        self._unwritten = list(saving.output.queue())
        self.queued = self._unwritten[0]["response"]
        self.accepted = asyncio.get_running_loop().create_future()
        self.generating = asyncio.create_task(self._generate(reply))

    async def keep_writing(self) -> None:
        written_s = 0.0
        while not self.generating.done():
            if self._unwritten or time.monotonic() - written_s >= _QUIET_PERIOD_S:
                with suppress(StoreUnavailable):
                    if not await self.write():
                        return
                written_s = time.monotonic()
            await asyncio.wait([self.generating], timeout=_WRITE_PERIOD_S)
        give_up_s = time.monotonic() + _GIVE_UP_S
        while self._unwritten and time.monotonic() < give_up_s:
            try:
                if not await self.write():
                    return
            except StoreUnavailable:
                await asyncio.sleep(_QUIET_PERIOD_S)

    async def write(self) -> bool:
        events, saving = self._unwritten[:], self._saving
        latest = next((each["response"] for each in reversed(events) if "response" in each), None)
        given = saving.owner, saving.output.id, latest, events
        is_wanted = await saving.store.write(responses.advance, *given)
        del self._unwritten[: len(events)]
        return is_wanted

    def _emit(self, events: list[Event]) -> None:
        self._unwritten += events
        if not self.accepted.done():
            self.accepted.set_result(None)

    async def _generate(self, reply: Reply) -> None:
        try:
            await with_fallback(partial(reply, self._emit))
        except Exception as error:
            if self.accepted.done():  # or nobody waits for it any more
                self._unwritten += self._saving.output.fail(to_problem(error))
            else:
                self.accepted.set_exception(error)
