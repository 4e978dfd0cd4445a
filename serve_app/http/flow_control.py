"""Makes a download go no faster than its client reads.

Serve's Python proxy takes a response from the ingress as fast as it is made, so it would hold a
whole file for a slow client. The front therefore tells the ingress of each piece that has left,
among the request's own messages. Like the front, this imports nothing heavy.
"""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_RECEIPT = "fleetserve.sent"  # a message's type, and the key that says the front will send them
_PIECES_AHEAD = 4
_STALL_TIMEOUT_S = 120.0


class Receipts:
    """ASGI middleware of the front."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (scope.get("method") == "GET" and scope["path"].endswith("/content")):
            return await self._app(scope, receive, send)
        messages: asyncio.Queue[Message] = asyncio.Queue()

        async def listen() -> None:
            while (message := await receive())["type"] != "http.disconnect":
                if not message.get("more_body"):  # a download has no use for a request's body
                    messages.put_nowait(message)
            messages.put_nowait(message)

        async def send_and_tell(message: Message) -> None:
            await send(message)
            if message.get("more_body"):
                messages.put_nowait({"type": _RECEIPT})

        scope[_RECEIPT] = True
        listening = asyncio.create_task(listen())
        try:
            await self._app(scope, messages.get, send_and_tell)
        finally:
            listening.cancel()


class Download(Response):
    """Sends `pieces`. `headers` has the length, so a client notices if they end early."""

    def __init__(self, pieces: AsyncGenerator[bytes, None], headers: Mapping[str, str]) -> None:
        self.status_code, self.background = 200, None
        self.init_headers(headers)
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        ahead = 0
        async with aclosing(self._pieces) as pieces:
            async for piece in pieces:
                try:
                    async with asyncio.timeout(_STALL_TIMEOUT_S):
                        await send({"type": "http.response.body", "body": piece, "more_body": True})
                        ahead += _RECEIPT in scope
                        while ahead >= _PIECES_AHEAD:
                            if (kind := (await receive())["type"]) == "http.disconnect":
                                return
                            ahead -= kind == _RECEIPT
                except TimeoutError:
                    return
        await send({"type": "http.response.body"})
