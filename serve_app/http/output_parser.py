"""Splits a chat reply's raw text into reasoning, content and tool calls, as it streams.

The result is the same however the text is cut into deltas. It runs in the ingress, so its state
outlives a replica.
"""

import json
import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from deployments.engine.detokenizer import partial_match
from deployments.protocol import Conversation, Delta, ToolFormat

_THINK, _END_THINK, _END_CALL = "<think>", "</think>", "</tool_call>"
_CALL_MARKERS: dict[ToolFormat, str] = {
    "hermes": "<tool_call>",
    "llama3": "<|python_tag|>",
    "mistral": "[TOOL_CALLS]",
    "mistral_args": "[TOOL_CALLS]",
}
_AFTER_CALL = re.compile(rf"\s*(?:{_END_CALL}|;)?\s*")
_JSON_START = re.compile(r"\s*(?:([^\s\[{]+)\[ARGS\]\s*)?(?=[\[{])")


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
    reasoning: str
    content: str
    calls: list[dict[str, Any]]  # those that are now complete, in OpenAI's form
    call_deltas: list[CallDelta]


class ReplyParser:
    """With `verbatim`, the reasoning keeps its tags and spacing."""

    def __init__(self, conversation: Conversation, verbatim: bool = False) -> None:
        self.calls: list[dict[str, Any]] = []
        self._conversation = conversation
        self._verbatim = verbatim
        self._tools: _CallParser | None = None

    def feed(self, delta: Delta) -> Parts:
        if opening := delta.opening:
            self._thoughts = _ThoughtSplitter(opening.in_reasoning, self._verbatim)
            if opening.tool_format:
                names = {tool["function"]["name"] for tool in self._conversation.tools}
                self._tools = _CallParser(opening.tool_format, names)
        final = delta.finish_reason is not None
        reasoning, content = self._thoughts.feed(delta.text, final)
        content, calls = self._tools.feed(content, final) if self._tools else (content, [])
        if not self._conversation.parallel_tool_calls:
            calls = calls[: 1 - len(self.calls)]
        deltas = [
            CallDelta(index, call["id"], **call["function"], opens=True)
            for index, call in enumerate(calls, len(self.calls))
        ]
        self.calls += calls
        return Parts(reasoning, content, calls, deltas)

    def finish_reason(self, delta: Delta) -> str | None:
        return "tool_calls" if self.calls and delta.finish_reason == "stop" else delta.finish_reason


class _ThoughtSplitter:
    """Reasoning is what a reply opens with, between the think tags."""

    def __init__(self, in_reasoning: bool, verbatim: bool) -> None:
        self._state = "thinking" if in_reasoning else "opening"
        self._verbatim = verbatim
        self._trim = in_reasoning and not verbatim  # the space that follows a tag
        self._buffer = ""

    def feed(self, text: str, final: bool) -> tuple[str, str]:
        self._buffer += text
        thought = ""
        if self._state == "opening":
            start = self._buffer.lstrip()
            if start.startswith(_THINK):
                self._state = "thinking"
                thought = self._skip(self._buffer.index(_THINK) + len(_THINK))
            elif final or not _THINK.startswith(start):
                self._state = "answering"
        if self._state == "thinking":
            if (end := self._buffer.find(_END_THINK)) < 0:
                end = len(self._buffer) if final else partial_match(self._buffer, [_END_THINK])
                keep_space = final and self._verbatim
                return thought + self._take(end if keep_space else self._rstrip(end)), ""
            self._state = "answering"
            thought += self._take(self._rstrip(end))
            thought += self._skip(self._buffer.index(_END_THINK) + len(_END_THINK))
        return thought, self._take(len(self._buffer)) if self._state == "answering" else ""

    def _rstrip(self, end: int) -> int:
        return len(self._buffer[:end].rstrip())

    def _take(self, end: int) -> str:
        text, self._buffer = self._buffer[:end], self._buffer[end:]
        text = text.lstrip() if self._trim else text
        self._trim &= not text
        return text

    def _skip(self, end: int) -> str:
        tag = self._take(end)
        self._trim = not self._verbatim
        return tag if self._verbatim else ""


class _CallParser:
    """A call is sent once its JSON is whole. What turns out not to be one is sent as content."""

    def __init__(self, tool_format: ToolFormat, names: Collection[str]) -> None:
        self._marker = _CALL_MARKERS[tool_format]
        self._bare = tool_format == "llama3"  # its calls may be JSON with no marker
        self._names = names
        self._buffer = ""
        self._in_prose = False
        self._after_call = False

    def feed(self, text: str, final: bool) -> tuple[str, list[dict[str, Any]]]:
        self._buffer += text
        content = ""
        calls: list[dict[str, Any]] = []
        while True:
            if self._after_call:
                rest = _AFTER_CALL.sub("", self._buffer, count=1)
                if _END_CALL.startswith(rest):  # unless more comes, a closing tag that was cut
                    return content, calls
                self._buffer, self._after_call, self._in_prose = rest, False, False
            bare = self._bare and not self._in_prose and self._buffer.lstrip().startswith("{")
            start = self._buffer.find("{" if bare else self._marker)
            if start < 0:
                safe = self._buffer[: partial_match(self._buffer, [self._marker])].rstrip()
                return content + self._take(len(self._buffer if final else safe)), calls
            prose = len(self._buffer[:start].rstrip())
            content += self._take(prose)
            start -= prose
            try:
                found, end = self._read(start if bare else start + len(self._marker), bare)
            except (ValueError, RecursionError) as error:
                if isinstance(error, json.JSONDecodeError) and not final:  # more may come
                    return content, calls
                content += self._take(start + 1)
            else:
                calls += found
                self._buffer, self._after_call = self._buffer[end:], True

    def _take(self, end: int) -> str:
        text, self._buffer = self._buffer[:end], self._buffer[end:]
        self._in_prose |= bool(text)
        return text

    def _read(self, start: int, bare: bool) -> tuple[list[dict[str, Any]], int]:
        opening = _JSON_START.match(self._buffer, start)
        if opening is None:
            raise json.JSONDecodeError("no JSON yet", "", 0)
        value, end = json.JSONDecoder().raw_decode(self._buffer, opening.end())
        if opening[1]:
            value = {"name": opening[1], "arguments": value}
        calls = [_as_call(each) for each in (value if isinstance(value, list) else [value])]
        if not calls or (bare and calls[0]["function"]["name"] not in self._names):
            raise ValueError("not a call")
        return calls, end


def _as_call(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("not a call")
    arguments = value.get("arguments", value.get("parameters")) or {}
    if isinstance(arguments, str):  # some models quote them
        arguments = from_json(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("not a call")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    function = {"name": value["name"], "arguments": text}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
