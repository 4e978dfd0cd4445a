"""Splits a chat reply's raw text into reasoning, content and tool calls, as it streams.

The result is the same however the text is cut into deltas. It runs in the ingress, so its state
outlives a replica. The reply's format finds the parts; here they get their ids and are trimmed.
"""

import secrets
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from deployments.protocol import PARSED_BY_REPLICA, Conversation, Delta, ReplyEvent
from deployments.text.formats import format_of
from deployments.text.formats.base import THINK
from deployments.text.formats.reply import Reply
from deployments.text.formats.stream import Parse


@dataclass(frozen=True)
class CallDelta:
    """The next part of a tool call. A call's first has `opens`, and its arguments join to JSON."""

    index: int
    id: str
    name: str
    arguments: str
    opens: bool


@dataclass(frozen=True)
class Parts:
    """In the reply's order: a delta of a call that was open before, the texts, the new calls."""

    reasoning: str
    content: str
    calls: list[dict[str, Any]]  # those that are now complete, in OpenAI's form
    call_deltas: list[CallDelta]


@dataclass
class _OpenCall:
    head: CallDelta
    arguments: list[str] = field(default_factory=list)
    sent: int | None = None  # how many of `arguments`; None until the call's first delta


class ReplyParser:
    """With `verbatim`, the reasoning keeps its spacing, between `<think>` tags in any format.

    A call that is malformed or cut short is never in `calls`. Its text becomes content, also if
    some of its deltas have been sent.
    """

    def __init__(self, conversation: Conversation, verbatim: bool = False) -> None:
        self.calls: list[dict[str, Any]] = []
        self._conversation = conversation
        self._verbatim = verbatim
        self._reading: Parse[None] | None = None
        self._reasoning = _Trimmer(skips=not verbatim, holds=not verbatim)
        self._content = _Trimmer(skips=False, holds=bool(conversation.tools))
        self._call: _OpenCall | None = None
        self._announced = 0  # calls that have had a delta

    def feed(self, delta: Delta) -> Parts:
        calls_before = len(self.calls)
        deltas: list[CallDelta] = []
        for kind, group in groupby(self._events(delta), lambda event: event.kind):
            text = "".join(event.text for event in group)
            if kind == "content":
                self._content.write(text)
            elif kind == "reasoning":
                self._reasoning.write(text)
            elif kind == "reasoning_start":
                self._reasoning.write(text + THINK[0] if self._verbatim else "")
            elif kind == "reasoning_end":
                self._reasoning.write(THINK[1] if self._verbatim else "")
                self._content.skips = not self._verbatim
            else:
                deltas += self._follow_call(kind, text)
        deltas += self._unsent()
        content = self._content.read(with_held=delta.finish_reason is not None)
        return Parts(self._reasoning.read(), content, self.calls[calls_before:], deltas)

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

    def _follow_call(self, kind: str, text: str) -> list[CallDelta]:
        if kind == "call_start":
            if self._conversation.parallel_tool_calls or not self.calls:
                head = CallDelta(self._announced, f"call_{secrets.token_hex(12)}", text, "", True)
                self._call = _OpenCall(head)
            return []
        deltas = []
        if self._call and kind == "arguments":
            self._call.arguments.append(text)
        elif self._call and kind == "call_end":
            deltas, head = self._unsent(), self._call.head
            function = {"name": head.name, "arguments": "".join(self._call.arguments)}
            self.calls.append({"id": head.id, "type": "function", "function": function})
        if kind != "arguments":
            self._call = None
        if kind == "call_end":
            self._content.drop_space()
        return deltas

    def _unsent(self) -> list[CallDelta]:
        if (call := self._call) is None or call.sent == len(call.arguments):
            return []
        opens, text = call.sent is None, "".join(call.arguments[call.sent :])
        call.sent = len(call.arguments)
        self._announced += opens
        return [replace(call.head, arguments=text, opens=opens)]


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
