"""Writes a reply's blocks as the items and events of a Responses answer."""

import secrets
import time
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from deployments.protocol.messages import Delta
from serve_app.api.responses.built_in import BUILT_INS
from serve_app.api.responses.item_ids import Place
from serve_app.api.responses.request import ResponsesBody
from serve_app.api.responses.tools import FlatTool
from serve_app.http.blocks import Block, Event
from serve_app.http.errors import Problem, openai_envelope
from serve_app.routing.clients import current_caller

# For each type of item: its id's prefix, the events that carry its text, and that text's key.
_ITEMS = {
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "message": ("msg", "response.output_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
}
_ID_PREFIXES = {kind: prefix for kind, (prefix, _, _) in _ITEMS.items()} | {
    f"{name}_call": tool.id_prefix for name, tool in BUILT_INS.items()
}


class ResponseOutput:
    def __init__(
        self, model: str, body: ResponsesBody, tools: Mapping[str, FlatTool], is_stored: bool
    ) -> None:
        self.id = f"resp_{secrets.token_hex(12)}"
        self.model = model
        self.is_stored = is_stored
        self._is_background = bool(body.background)
        self._tools = tools
        self._only_warms = body.only_warms
        self._sequence = count()
        # In JSON mode, a number that overflowed to infinity becomes null.
        as_sent: dict[str, Any] = {"mode": "json", "by_alias": True, "exclude_unset": True}
        sent = body.model_dump(include={"tool_choice", "text"}, **as_sent)
        self._head = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "background": self._is_background,
            "previous_response_id": body.previous_response_id or None,
            "service_tier": "flex" if current_caller().is_background else "default",
            "tools": [tool.model_dump(**as_sent) for tool in body.client_tools()],
            "tool_choice": sent.get("tool_choice") or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "text": sent.get("text") or {"format": {"type": "text"}},
            **body.model_dump(include={"instructions", "max_output_tokens", "metadata"}),
            **body.model_dump(include={"reasoning", "temperature", "top_p"}),
        }

    def accepts(self, name: str, arguments: str) -> bool:
        """Whether the arguments make an item of the tool's type."""
        flat = self._tools.get(name)
        return flat is None or flat.call_fields(arguments) is not None

    def whole(self, blocks: list[Block], last: Delta) -> dict[str, Any]:
        response = self._response("completed") | {
            "output": [self._item(block) for block in blocks],
            "usage": _usage(blocks, last),
        }
        if last.finish_reason == "length" and not self._only_warms:
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return response

    def queue(self) -> Iterator[Event]:
        """A background response has these before a model takes it."""
        for kind in ("response.created", "response.queued"):
            yield self._event(kind, response=self._response("queued"))

    def start(self, first: Delta) -> Iterator[Event]:
        if not self._is_background:
            yield self._event("response.created", response=self._response("in_progress"))
        yield from self.keep_alive()

    def open(self, block: Block) -> Iterator[Event]:
        item = self._item(block, is_open=True)
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._part_event("response.content_part.added", block, part=_part(block, ""))

    def extend(self, block: Block, piece: str) -> Iterator[Event]:
        if (kind := self._type_of(block)) in _ITEMS:  # a built-in tool's call has no deltas
            _, events, key = _ITEMS[kind]
            text = self._item(block)[key] if block.kind == "call" else piece
            yield self._part_event(f"{events}.delta", block, delta=text)

    def close(self, block: Block) -> Iterator[Event]:
        item = self._item(block)
        if item["type"] in _ITEMS:
            _, events, key = _ITEMS[item["type"]]
            name = {"name": item["name"]} if block.kind == "call" else {}
            text = {key: item.get(key, block.text)}
            yield self._part_event(f"{events}.done", block, **text, **name)
        if block.kind != "call":
            part = _part(block, block.text)
            yield self._part_event("response.content_part.done", block, part=part)
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def keep_alive(self) -> Iterator[Event]:
        yield self._event("response.in_progress", response=self._response("in_progress"))

    def end(self, blocks: list[Block], last: Delta) -> Iterator[Event]:
        response = self.whole(blocks, last)
        yield self._event(f"response.{response['status']}", response=response)

    def fail(self, problem: Problem) -> Iterator[Event]:
        """The SDK raises on the first event's `error`, and Codex reads the second."""
        yield (event := error_event(problem, next(self._sequence)))
        error = {"code": event["code"] or "server_error", "message": problem.message}
        failed = self._response("failed") | {"error": error, "store": self._is_background}
        yield self._event("response.failed", response=failed)

    def _response(self, status: str) -> dict[str, Any]:
        return self._head | {"model": self.model, "status": status, "store": self.is_stored}

    def _type_of(self, block: Block) -> str:
        if block.kind != "call":
            return "message" if block.kind == "text" else "reasoning"
        flat = self._tools.get(block.name)
        return flat.call_type if flat else "function_call"

    def _id_of(self, block: Block) -> str:
        return Place(self.id, False, block.index).item_id(_ID_PREFIXES[self._type_of(block)])

    def _item(self, block: Block, is_open: bool = False) -> dict[str, Any]:
        kind, status = self._type_of(block), "in_progress" if is_open else "completed"
        item: dict[str, Any] = {"id": self._id_of(block), "type": kind, "status": status}
        if block.kind != "call":
            item["content"] = [] if is_open else [_part(block, block.text)]
            return item | {"role": "assistant"} if kind == "message" else item | {"summary": []}
        flat = self._tools.get(block.name)
        fields = flat.call_fields(block.text) if flat else None
        item |= {
            "call_id": block.call_id,
            **(fields or {"name": block.name, "arguments": block.text}),
        }
        return item | {_ITEMS[kind][2]: ""} if is_open and kind in _ITEMS else item

    def _part_event(self, kind: str, block: Block, **fields: Any) -> Event:
        if block.kind != "call":
            fields["content_index"] = 0
        if kind.startswith("response.output_text"):
            fields["logprobs"] = []
        return self._event(kind, item_id=self._id_of(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: Any) -> Event:
        return {"type": kind, "sequence_number": next(self._sequence), **fields}


def error_event(problem: Problem, sequence_number: int) -> Event:
    cause = openai_envelope(problem)["error"]
    fields = {key: cause[key] for key in ("code", "message", "param")}
    return {"type": "error", "sequence_number": sequence_number, **fields, "error": cause}


def _part(block: Block, text: str) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}


def _usage(blocks: list[Block], last: Delta) -> dict[str, Any]:
    """Blocks do not end on tokens, so the reasoning gets tokens in proportion to its length."""
    reasoning_chars = sum(len(block.text) for block in blocks if block.kind == "reasoning")
    ratio = reasoning_chars / max(1, sum(len(block.text) for block in blocks))
    return {
        "input_tokens": last.prompt_tokens,
        "input_tokens_details": {"cached_tokens": last.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": last.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": round(ratio * last.completion_tokens)},
        "total_tokens": last.prompt_tokens + last.completion_tokens,
    }
