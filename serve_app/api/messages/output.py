"""Writes a reply's blocks as an Anthropic message and its events."""

import hashlib
import json
import secrets
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pydantic_core import to_jsonable_python

from deployments.protocol.messages import Delta
from serve_app.http.blocks import Block, Event
from serve_app.http.errors import Problem

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_envelope(problem: Problem) -> dict[str, Any]:
    usual = "api_error" if problem.status >= 500 else "invalid_request_error"
    message = problem.message
    if problem.code == "context_length_exceeded":  # Claude Code knows it by its opening words
        message = message.removeprefix(f"{problem.field}: ")
    cause = {"type": _ERROR_TYPES.get(problem.status, usual), "message": message}
    return {"type": "error", "error": cause}


class MessageOutput:
    def __init__(self, model: str, max_tokens: int, max_context: int) -> None:
        message_id = f"msg_{secrets.token_hex(12)}"
        self._head = {"id": message_id, "type": "message", "role": "assistant", "model": model}
        self._max_tokens = max_tokens
        self._max_context = max_context

    def whole(self, blocks: list[Block], last: Delta) -> dict[str, Any]:
        content = [_content(block) for block in blocks]
        return {**self._head, "content": content, **self._stop(blocks, last), "usage": _usage(last)}

    def start(self, first: Delta) -> Iterator[Event]:
        unknown = {"stop_reason": None, "stop_sequence": None}
        message: dict[str, Any] = {**self._head, "content": [], **unknown, "usage": _usage(first)}
        yield {"type": "message_start", "message": message}

    def open(self, block: Block) -> Iterator[Event]:
        empty = _content(replace(block, pieces=[]))
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def extend(self, block: Block, piece: str) -> Iterator[Event]:
        kind, key = _DELTAS[block.kind]
        yield _delta_event(block, {"type": kind, key: piece})

    def close(self, block: Block) -> Iterator[Event]:
        if block.kind == "reasoning":
            yield _delta_event(block, {"type": "signature_delta", "signature": _signature(block)})
        yield {"type": "content_block_stop", "index": block.index}

    def keep_alive(self) -> Iterator[Event]:
        yield {"type": "ping"}

    def end(self, blocks: list[Block], last: Delta) -> Iterator[Event]:
        yield {"type": "message_delta", "delta": self._stop(blocks, last), "usage": _usage(last)}
        yield {"type": "message_stop"}

    def fail(self, problem: Problem) -> Iterator[Event]:
        yield error_envelope(problem)

    def _stop(self, blocks: list[Block], last: Delta) -> dict[str, str | None]:
        sequence = None
        if last.finish_reason == "length":
            is_full = last.prompt_tokens + last.completion_tokens >= self._max_context
            is_early = last.completion_tokens < self._max_tokens
            reason = "model_context_window_exceeded" if is_full and is_early else "max_tokens"
        elif any(block.kind == "call" for block in blocks):
            reason = "tool_use"
        elif isinstance(last.stop_reason, str):
            reason, sequence = "stop_sequence", last.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}


def _content(block: Block) -> dict[str, Any]:
    """The block as far as it has been written."""
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _signature(block)}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    arguments = to_jsonable_python(json.loads(block.text or "{}"), inf_nan_mode="null")
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _signature(block: Block) -> str:
    """Clients need one. It is not checked when the block comes back."""
    return hashlib.sha256(block.text.encode()).hexdigest() if block.pieces else ""


def _delta_event(block: Block, delta: dict[str, str]) -> Event:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _usage(delta: Delta) -> dict[str, int]:
    """The prompt's length is the sum of the first three."""
    return {
        "input_tokens": delta.prompt_tokens - delta.cached_tokens,
        "cache_read_input_tokens": delta.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": delta.completion_tokens,
    }
