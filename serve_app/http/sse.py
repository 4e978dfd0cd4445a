"""Streamed responses whose early errors keep their HTTP status."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from serve_app.http.errors import Problem, to_problem

KEEP_ALIVE_S = 15.0
_KEEP_ALIVE = ": keep-alive\n\n"
_HEADERS = {"Cache-Control": "no-cache, no-store, must-revalidate", "X-Accel-Buffering": "no"}


def data_frame(value: Any) -> str:
    return f"data: {json.dumps(value)}\n\n"


class EventStream(StreamingResponse):
    """Sends `frames`. A failure after the first of them is sent as `error_frame(problem)`.

    The first frame, which may be empty, says that the request has been accepted. At most one frame
    waits for a slow client: the rest merge in the replica, and the engine never waits.
    """

    def __init__(
        self,
        frames: AsyncGenerator[str, None],
        error_frame: Callable[[Problem], str],
        media_type: str = "text/event-stream",
    ) -> None:
        super().__init__(self._send_all(), headers=_HEADERS, media_type=media_type)
        self._error_frame = error_frame
        self._ready: asyncio.Queue[str | Exception | None] = asyncio.Queue(1)
        self._reader = asyncio.create_task(self._read(frames))

    async def opened(self) -> "EventStream":
        """Wait for the first frame, or until a keep-alive is due."""
        try:
            self._first = await self._next()
            if isinstance(self._first, Exception):
                raise self._first
        except BaseException:
            self._reader.cancel()
            raise
        return self

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._reader.cancel()

    async def _read(self, frames: AsyncGenerator[str, None]) -> None:
        try:
            async with aclosing(frames):
                async for frame in frames:
                    await self._ready.put(frame)
            await self._ready.put(None)
        except Exception as error:
            await self._ready.put(error)

    async def _next(self, skip_empty: bool = False) -> str | Exception | None:
        try:
            async with asyncio.timeout(KEEP_ALIVE_S):
                while (item := await self._ready.get()) == "" and skip_empty:
                    pass
                return item
        except TimeoutError:
            return _KEEP_ALIVE

    async def _send_all(self) -> AsyncGenerator[str, None]:
        item = self._first
        while isinstance(item, str):
            yield item
            item = await self._next(skip_empty=True)
        if item is not None:
            yield self._error_frame(to_problem(item))
