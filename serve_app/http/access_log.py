"""Writes one line for each request, with its client and tokens. It holds no key and no prompt."""

import asyncio
import logging
import time
from collections.abc import Awaitable
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.routing.clients import CALLER, Caller

logger = logging.getLogger("ray.serve")

_FLUSH_AFTER_S = 1.0
_MAX_PATH_CHARS = 200
_MAX_ID_CHARS = 128


class AccessLog:
    """ASGI middleware. It also opens the request's `Caller`, which later layers fill in."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._flush_is_due = False
        logger.addFilter(_add_request_id)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        caller = Caller(request_id=Headers(scope=scope).get("x-request-id", "")[:_MAX_ID_CHARS])
        started_s = time.monotonic()
        status = 499  # unless a response starts before the client hangs up

        def send_and_note(message: Message) -> Awaitable[None]:
            nonlocal status
            status = message.get("status", status)
            return send(message)

        token = CALLER.set(caller)
        try:
            await self._app(scope, receive, send_and_note)
        finally:
            self._write(scope, status, caller, time.monotonic() - started_s)
            CALLER.reset(token)

    def _write(self, scope: Scope, status: int, caller: Caller, seconds: float) -> None:
        logger.info(
            "%s %s %d %.1fms client=%s model=%s prompt_tokens=%d completion_tokens=%d%s",
            scope["method"],
            quote(scope["path"][:_MAX_PATH_CHARS]),
            status,
            1000 * seconds,
            caller.client.name or "-",
            caller.model or "-",
            caller.prompt_tokens,
            caller.generated_tokens,
            " failed" if caller.failed else "",
        )
        if not self._flush_is_due:
            self._flush_is_due = True
            asyncio.get_running_loop().call_later(_FLUSH_AFTER_S, self._flush)

    def _flush(self) -> None:
        """Ray's fast path would keep lines in memory until it has a thousand."""
        self._flush_is_due = False
        for handler in logger.handlers:
            handler.flush()


def _add_request_id(record: logging.LogRecord) -> bool:
    """For every line that a request logs. Serve stops adding it when its own access log is off."""
    if (caller := CALLER.get(None)) and caller.request_id:
        record.request_id = caller.request_id
    return True
