"""Streamed responses whose early errors keep their HTTP status.

A frame goes from its generator straight to the server: no queue, task or timer is made for it.
"""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from deployments.errors import FleetError
from serve_app.http.errors import Problem, to_problem

KEEP_ALIVE_S = 15.0
SEND_TIMEOUT_S = 120.0  # for a client that has stopped reading
_KEEP_ALIVE = ": keep-alive\n\n"
_HEADERS = {"Cache-Control": "no-cache, no-store, must-revalidate", "X-Accel-Buffering": "no"}


def data_frame(value: Any) -> str:
    return f"data: {json.dumps(value)}\n\n"


class EventStream(Response):
    """Sends `frames`. A failure after the first of them is sent as `error_frame(problem)`.

    The first frame, which may be empty, says that the request has been accepted. While a client is
    slow no frame is made: its deltas wait in the router, to be merged, and the engine never waits.

    Silence is filled with a comment, or after the first frame with `keep_alive()`: Codex gives up
    on a stream that has no events for minutes, as while a long call is written.
    """

    def __init__(
        self,
        frames: AsyncGenerator[str, None],
        error_frame: Callable[[Problem], str],
        media_type: str = "text/event-stream",
        keep_alive: Callable[[], str] = lambda: _KEEP_ALIVE,
    ) -> None:
        self.status_code, self.media_type, self.background = 200, media_type, None
        self.init_headers(_HEADERS)
        self._frames = frames
        self._error_frame = error_frame
        self._keep_alive = keep_alive
        self._has_begun = False
        self._first = asyncio.ensure_future(anext(frames, ""))
        self._is_sending = False
        self.instead: Callable[[FleetError], Awaitable[Response]] | None = None
        """Answers anew, or raises, if the request is refused after the headers have gone."""

    async def opened(self) -> "EventStream":
        """Wait for the first frame, or until a keep-alive is due."""
        self._sent_s = time.monotonic()
        try:
            await asyncio.wait([self._first], timeout=KEEP_ALIVE_S)
        except asyncio.CancelledError:
            self._stop([self._first])
            raise
        if self._first.done():
            self._first.result()
        return self

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tasks: list[asyncio.Future[Any]] = [self._first, asyncio.create_task(_hang_up(receive))]
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            tasks.append(sending := asyncio.create_task(self._send_all(send)))
            while not any(task.done() for task in tasks[1:]):
                silent_s = time.monotonic() - self._sent_s
                if self._is_sending and silent_s >= SEND_TIMEOUT_S:
                    return
                if silent_s >= KEEP_ALIVE_S and not self._is_sending:
                    filler = self._keep_alive() if self._has_begun else _KEEP_ALIVE
                    async with asyncio.timeout(SEND_TIMEOUT_S):
                        await self._send(send, filler)
                    silent_s = 0
                due_s = KEEP_ALIVE_S - silent_s % KEEP_ALIVE_S
                await asyncio.wait(tasks[1:], timeout=due_s, return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            self._stop(tasks)

    def _stop(self, tasks: list[asyncio.Future[Any]]) -> None:
        """Close `frames`, which aborts the reply, once no task is inside it."""
        for task in tasks:
            task.cancel()
        ended = asyncio.gather(*tasks, return_exceptions=True)
        ended.add_done_callback(lambda _: asyncio.ensure_future(self._frames.aclose()))

    async def _send_all(self, send: Send) -> None:
        last = ""
        try:
            if first := await self._first_frame():
                await self._send(send, first)
            self._has_begun = True
            async for frame in self._frames:
                if frame:
                    await self._send(send, frame)
        except Exception as error:
            last = self._error_frame(to_problem(error))
        await self._send(send, last, more=False)

    async def _first_frame(self) -> str:
        try:
            return await self._first
        except FleetError as error:
            if self.instead is None:
                raise
            other = await self.instead(error)
        assert isinstance(other, EventStream)
        self._frames, self._first, self.instead = other._frames, other._first, other.instead
        self._error_frame, self._keep_alive = other._error_frame, other._keep_alive
        return await self._first_frame()

    async def _send(self, send: Send, frame: str, more: bool = True) -> None:
        self._is_sending, self._sent_s = True, time.monotonic()
        await send({"type": "http.response.body", "body": frame.encode(), "more_body": more})
        self._is_sending = False


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
