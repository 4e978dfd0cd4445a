"""Sends a line through the ingress's own application, as a background request of its client.

So a line meets the same dialect, models, limits, metrics and log as a live request. Where a live
client would be told to come back later, a line waits.
"""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass, field

from fastapi import FastAPI
from pydantic_core import from_json
from starlette.types import Message

from serve_app.batches.answers import Answer, LineId
from serve_app.batches.endpoints import Endpoint
from serve_app.http.body import parse_soon
from serve_app.routing.call import ReplicaLost
from serve_app.routing.clients import CALLER_KEY, Caller

FIRST_PAUSE_S = 0.5
_MAX_PAUSE_S = 10


@dataclass
class _Reply:
    status: int = 500
    body: bytearray = field(default_factory=bytearray)


def caller_for(api: FastAPI, client: str, request_id: str = "") -> Caller:
    is_admin = api.state.keys.is_admin(client)
    flags = {"is_known": True, "is_admin": is_admin, "is_flex": True, "is_batch_line": True}
    return Caller(api.state.clients[client], request_id, **flags)


async def send_line(
    api: FastAPI,
    client: str,
    endpoint: Endpoint,
    line: LineId,
    body: bytes,
    on_wait: Callable[[str], None],
) -> Answer:
    """A line whose replicas were lost is sent only once more, since it may be what kills them."""
    losses, pause_s = 0, FIRST_PAUSE_S
    while True:
        caller = caller_for(api, client, line.request_id)
        reply = await _post(api, caller, endpoint.path, body)
        losses += any(call.error == ReplicaLost.__name__ for call in caller.calls)
        if reply.status not in (429, 503) or losses > 1:
            break
        on_wait(_message_of(reply))
        await asyncio.sleep(pause_s)
        pause_s = min(2 * pause_s, _MAX_PAUSE_S)
    tokens = {}
    if reply.status == 200 and endpoint.generates:
        tokens = await parse_soon(lambda: _usage_of(reply), len(reply.body))
    elif reply.status == 200:
        tokens = {"input_tokens": caller.counts["prompt_tokens"]}
    return line.answered(reply.status, bytes(reply.body), tokens)


async def _post(api: FastAPI, caller: Caller, path: str, body: bytes) -> _Reply:
    reply, messages = _Reply(), asyncio.Queue[Message]()
    messages.put_nowait({"type": "http.request", "body": body})

    async def send(message: Message) -> None:
        reply.status = message.get("status", reply.status)
        reply.body += message.get("body", b"")

    scope = {"type": "http", "method": "POST", "scheme": "http", "path": path}
    await api({**scope, "query_string": b"", "headers": [], CALLER_KEY: caller}, messages.get, send)
    return reply


def _message_of(reply: _Reply) -> str:
    """From any dialect's envelope."""
    envelope = json.loads(reply.body)
    return envelope["error"]["message"] if "error" in envelope else envelope["detail"]


def _usage_of(reply: _Reply) -> dict[str, int]:
    """Completions and responses have different names for the same counts."""
    usage = from_json(reply.body)["usage"]
    read, written = ("prompt", "completion") if "prompt_tokens" in usage else ("input", "output")
    return {
        "input_tokens": usage[f"{read}_tokens"],
        "cached_tokens": usage[f"{read}_tokens_details"]["cached_tokens"],
        "output_tokens": usage[f"{written}_tokens"],
        "reasoning_tokens": usage.get(f"{written}_tokens_details", {}).get("reasoning_tokens", 0),
    }
