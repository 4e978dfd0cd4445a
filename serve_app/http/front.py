"""Guards for the uvicorn servers that Ray Serve runs in front of the ingress's own code.

Serve calls `guards` in its Python proxy and, behind HAProxy, in the ingress, when
RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH names it. So this imports nothing heavy of ours.
"""

import asyncio
from urllib.parse import quote_from_bytes

import uvicorn.config
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from serve_app.http.flow_control import Receipts
from serve_app.http.heap import keep_heap_trimmed

HEADERS_TIMEOUT_S = 10.0
_PRINTABLE = bytes(range(0x20, 0x7F))
_REQUEST_ID_BYTES = 128  # Serve puts it in each line of its logs
_KEY_HEADERS = (b"authorization", b"x-api-key")


def guards() -> list[Middleware]:
    keep_heap_trimmed()
    uvicorn.config.HTTP_PROTOCOLS["auto"] = f"{__name__}:HeadersTimeout"  # Serve has no setting
    return [Middleware(PrintableHeaders), Middleware(Receipts)]


class PrintableHeaders:
    """Percent-encodes odd bytes, on which Serve fails as it reads or echoes X-Request-Id.

    It also cuts that header short.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for index, (name, value) in enumerate(scope.get("headers", ())):
            if value.translate(None, _PRINTABLE) and name not in _KEY_HEADERS:
                value = quote_from_bytes(value, _PRINTABLE).encode()
                scope["headers"][index] = name, value
            if name == b"x-request-id":
                scope["headers"][index] = name, value[:_REQUEST_ID_BYTES]
        await self._app(scope, receive, send)


class HeadersTimeout(HttpToolsProtocol):
    """uvicorn closes a connection that is idle after a response, but waits for ever before one."""

    _expiry: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_expecting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.cycle is None or self.cycle.response_complete:  # any byte stops uvicorn's timer
            self._expect_headers()
        super().data_received(data)

    def on_headers_complete(self) -> None:
        self._stop_expecting()
        super().on_headers_complete()

    def _expect_headers(self) -> None:
        if self._expiry is None:
            self._expiry = self.loop.call_later(HEADERS_TIMEOUT_S, self.transport.close)

    def _stop_expecting(self) -> None:
        if self._expiry:
            self._expiry.cancel()
            self._expiry = None
