"""Splits a chat reply's raw text into reasoning, content and tool calls, as it streams.

The result is the same however the text is cut into deltas. It runs in the ingress, so its state
outlives a replica. The reply's format finds the parts; here they get their ids and are trimmed.

A call is held until it is whole. No dialect can take back the start of one, and clients complete
partial JSON: they would run `{"path": "/data/my "` as if the model had meant it.
"""

import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from deployments.protocol.messages import PARSED_BY_REPLICA, Conversation, Delta, ReplyEvent
from deployments.text.formats import format_of
from deployments.text.formats.base import THINK
from deployments.text.formats.reply import Reply
from deployments.text.formats.stream import Parse

CallCheck = Callable[[str, str], bool]
"""Whether a client can be given the call with this name and these arguments."""


@dataclass(frozen=True)
class Parts:
    reasoning: str
    content: str
    calls: list[dict[str, Any]]  # those that are now whole, in OpenAI's form


class ReplyParser:
    """With `verbatim`, the reasoning keeps its spacing, between `<think>` tags in any format.

    A call becomes content if it is malformed, cut short, of a withheld tool, or fails `accepts`.
    """

    def __init__(
        self, conversation: Conversation, verbatim: bool = False, accepts: CallCheck | None = None
    ) -> None:
        self.calls: list[dict[str, Any]] = []
        self._conversation = conversation
        self._verbatim = verbatim
        self._accepts = accepts
        self._reading: Parse[None] | None = None
        self._reasoning = _Trimmer(skips=not verbatim, holds=not verbatim)
        self._content = _Trimmer(skips=False, holds=bool(conversation.tools))
        self._name = ""  # of the open call
        self._arguments: list[str] = []

    def feed(self, delta: Delta) -> Parts:
        calls_before = len(self.calls)
        for kind, text in self._events(delta):
            if kind == "content":
                self._content.write(text)
            elif kind == "reasoning":
                self._reasoning.write(text)
            elif kind == "reasoning_start":
                self._reasoning.write(text + THINK[0] if self._verbatim else "")
            elif kind == "reasoning_end":
                self._reasoning.write(THINK[1] if self._verbatim else "")
                self._content.skips = not self._verbatim
            elif kind == "call_start":
                self._name, self._arguments = text, []
            elif kind == "arguments":
                self._arguments.append(text)
            elif kind == "call_end":
                self._end_call(self._name, "".join(self._arguments))
        content = self._content.read(with_held=delta.finish_reason is not None)
        return Parts(self._reasoning.read(), content, self.calls[calls_before:])

    def finish_reason(self, delta: Delta) -> str | None:
        return "tool_calls" if self.calls and delta.finish_reason == "stop" else delta.finish_reason

    def _events(self, delta: Delta) -> list[ReplyEvent] | tuple[ReplyEvent, ...]:
        if (opening := delta.opening) and opening.tool_format != PARSED_BY_REPLICA:
            tools = self._conversation.tools if opening.tool_format else ()
            continued = self._conversation.continue_final_message
            self._reply = Reply(tools, opening.in_reasoning, continued)
            self._reading = format_of(opening).read(self._reply)
        if self._reading is None:
            return delta.events
        self._reply.stream.push(delta.text, ended=delta.finish_reason is not None)
        next(self._reading, None)
        events, self._reply.events = self._reply.events, []
        return events

    def _end_call(self, name: str, arguments: str) -> None:
        is_withheld = name in self._conversation.withheld_tools
        if is_withheld or (self._accepts and not self._accepts(name, arguments)):
            self._content.write(f'{{"name": {json.dumps(name)}, "arguments": {arguments}}}')
            return
        if self._conversation.parallel_tool_calls or not self.calls:
            call_id, function = (
                f"call_{secrets.token_hex(12)}",
                {"name": name, "arguments": arguments},
            )
            self.calls.append({"id": call_id, "type": "function", "function": function})
        self._content.drop_space()


class _Trimmer:
    """Collects text, without the whitespace that only sets a tag apart."""

    def __init__(self, skips: bool, holds: bool) -> None:
        self.skips = skips  # whitespace, until the next text
        self._holds = holds  # trailing whitespace, until more text follows
        self._ready: list[str] = []
        self._held: list[str] = []

    def write(self, text: str) -> None:
        if self.skips:
            text = text.lstrip()
            self.skips = not text
        if kept := (text.rstrip() if self._holds else text):
            self._ready += [*self._held, kept]
            self._held = []
        if len(kept) < len(text):
            self._held.append(text[len(kept) :])

    def drop_space(self) -> None:
        self._held, self.skips = [], True

    def read(self, with_held: bool = False) -> str:
        text, self._ready = "".join(self._ready), []
        return text + "".join(self._held) if with_held else text
