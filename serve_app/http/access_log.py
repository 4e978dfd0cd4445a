"""Leaves the records of each request: a line in the log, a trace, and its route's counts.

They hold no key, prompt, reply or error message. What a client did write is percent-encoded, so it
can forge neither a line nor a field.
"""

import asyncio
import logging
import time
import uuid
from collections.abc import Awaitable
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.routing.clients import CALLER, CALLER_KEY, Caller
from serve_app.telemetry.timeline import PHASES, seconds_by_phase
from serve_app.telemetry.tracing import TracedRequest, tracing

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
        tracing()  # so that a wrong setting is reported at the start

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        # Serve's proxy adds one where the client sent none, and puts it on the response.
        sent_id = Headers(scope=scope).get("x-request-id", "")[:_MAX_ID_CHARS]
        caller: Caller = scope.get(CALLER_KEY) or Caller()
        caller.request_id = quote(caller.request_id or sent_id, "/:@+%") or str(uuid.uuid4())
        started_s = time.monotonic()
        status = 499  # unless a response starts before the client hangs up

        def send_and_note(message: Message) -> Awaitable[None]:
            nonlocal status
            if "status" in message:
                status = message["status"]
                added = {} if sent_id else {b"x-request-id": caller.request_id.encode()}
                if caller.routing and caller.has_output:
                    added[b"x-fleetserve-model"] = caller.model.encode()
                message["headers"] = [*message.get("headers", ()), *added.items()]
            return send(message)

        token = CALLER.set(caller)
        try:
            await self._app(scope, receive, send_and_note)
        finally:
            if caller.goes_on:
                caller.goes_on.add_done_callback(lambda _: self._record(scope, status, started_s))
            else:
                self._record(scope, status, started_s)
            CALLER.reset(token)

    def _record(self, scope: Scope, status: int, started_s: float) -> None:
        caller, elapsed_s, trace_id = CALLER.get(), time.monotonic() - started_s, None
        if scope["method"] == "POST" or caller.calls:  # and so no probe or listing
            if caller.routing:
                caller.routing.count()
            if tracing().is_on:
                trace_id = tracing().record(_traced(scope, status, caller, started_s))
        logger.info("%s", _line(scope, status, caller, elapsed_s, trace_id))
        if not self._flush_is_due:
            self._flush_is_due = True
            asyncio.get_running_loop().call_later(_FLUSH_AFTER_S, self._flush)

    def _flush(self) -> None:
        self._flush_is_due = False
        _flush_log()


async def flush_records() -> None:
    """Before the process ends."""
    _flush_log()
    await tracing().flush()


def _flush_log() -> None:
    """Ray's fast path would keep lines in memory until it has a thousand."""
    for handler in logger.handlers:
        handler.flush()


def _line(scope: Scope, status: int, caller: Caller, elapsed_s: float, trace_id: str | None) -> str:
    counts, seconds = caller.counts, seconds_by_phase(caller.calls)
    fields = {
        "client": caller.client.name or "-",
        "model": caller.model or "-",
        "prompt_tokens": counts["prompt_tokens"],
        "completion_tokens": counts["generated_tokens"],
        "cached_tokens": counts["prefix_hit_tokens"],
        "audio_seconds": counts["audio_seconds"] or None,
        **{f"{phase}_ms": f"{1000 * seconds[phase]:.1f}" for phase in PHASES},
        "route": caller.routing.route if caller.routing else "-",
        "id": caller.request_id,
        "trace_id": trace_id,
    }
    path = quote(scope["path"][:_MAX_PATH_CHARS])
    words = [f"{scope['method']} {path} {status} {1000 * elapsed_s:.1f}ms"]
    words += [f"{name}={value}" for name, value in fields.items() if value is not None]
    return " ".join(words + ["failed"] * caller.failed)


def _traced(scope: Scope, status: int, caller: Caller, started_s: float) -> TracedRequest:
    template = getattr(scope.get("route"), "path", None)  # such as /models/{name}/chat
    route = caller.routing.route if caller.routing else None
    # A client's own mistake is no error of a server's span.
    error = str(status) if status >= 500 else "failed" if caller.failed and status < 400 else None
    attributes = {
        "http.request.method": scope["method"],
        "http.route": template,
        "http.response.status_code": status,
        "gen_ai.request.model": route or caller.model or None,
        "gen_ai.response.model": None if caller.failed else caller.model or None,
        "fleetserve.request_id": caller.request_id,
        "fleetserve.client": caller.client.name or None,
        "fleetserve.route": route,
    }
    name = f"{scope['method']} {template}" if template else scope["method"]
    headers = Headers(scope=scope)
    return TracedRequest(name, headers, started_s, attributes, error, route, caller.calls)


def _add_request_id(record: logging.LogRecord) -> bool:
    """For every line that a request logs. Serve stops adding it when its own access log is off."""
    if (caller := CALLER.get(None)) and caller.request_id:
        record.request_id = caller.request_id
    return True
