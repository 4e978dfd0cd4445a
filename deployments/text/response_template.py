"""Parses replies by the `response_template` that a model's maker ships, with transformers' parser.

This runs in the replica, since the ingress does not import transformers. After a resume, the text
that the client already has is parsed again, and its events are not sent.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from deployments.protocol.messages import Delta, ReplyEvent
from deployments.text.formats.base import Message, ReplyFormat
from deployments.text.probe import SAMPLE_FUNCTION, SAMPLE_TOOL
from deployments.text.recognition import calls_in, read_whole

_REASONING_FIELDS = frozenset({"thinking", "reasoning", "reasoning_content"})
_AT_TAGS = re.compile(r"(?<=[>\]])|(?=[<\[])")
_PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class ResponseTemplate:
    def __init__(self, spec: Mapping[str, Any], control_tokens: Iterable[str]) -> None:
        """Raises ValueError if `spec` is not valid."""
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self.compiled = load_response_template(dict(spec))
        self._reasons = not _REASONING_FIELDS.isdisjoint(spec["fields"])
        unescaped = json.dumps(spec["fields"], ensure_ascii=False).replace("\\", "")
        self.markers = [token for token in control_tokens if token in unescaped]

    def reads_call(self, sample: str) -> bool:
        return calls_in(self._read_whole(sample)) == [SAMPLE_FUNCTION]

    def describes(self, reply_format: ReplyFormat, sample: str) -> bool:
        """Whether it reads the sample call, after reasoning, just as `reply_format` does."""
        if self._reasons:
            sample = reply_format.write_thought("\nSome reasoning\n") + sample

        def summary(events: Sequence[ReplyEvent]) -> object:
            reasoning = "".join(text for kind, text in events if kind == "reasoning")
            return reasoning.strip(), calls_in(events)

        return summary(self._read_whole(sample)) == summary(read_whole(reply_format, sample))

    def _read_whole(self, text: str) -> list[ReplyEvent]:
        return TemplateParser(self, "", [SAMPLE_TOOL]).feed(text, final=True)


class TemplateParser:
    """A call is sent once it is whole. From one that is malformed on, the reply is content."""

    def __init__(self, template: ResponseTemplate, prompt: str, tools: Sequence[Message]) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        offered: list[Any] = list(tools)
        try:
            self._parser = ResponseParser(template.compiled, prompt, tools=offered)
        except _PARSE_ERRORS:  # it has read the whole prompt, for want of its start anchor
            self._parser = ResponseParser(template.compiled, "", tools=offered)
        self._has_tools = bool(tools)
        self._failed = False
        self._unanswered: list[str] = []  # the text since the last event

    def with_events(self, delta: Delta) -> Delta:
        return replace(delta, events=tuple(self.feed(delta.text, delta.finish_reason is not None)))

    def feed(self, text: str, final: bool) -> list[ReplyEvent]:
        if self._failed:
            return [ReplyEvent("content", text)]
        events: list[ReplyEvent] = []
        # transformers gives no events from a piece in which it fails, so pieces end at tags.
        pieces = [*_AT_TAGS.split(text), *[None] * final]
        for at, piece in enumerate(pieces):
            try:
                regions = self._parser.finalize()[1] if piece is None else self._parser.feed(piece)
                found = list(self._translate(regions))
            except _PARSE_ERRORS:
                self._failed = True
                unread = "".join(filter(None, [*self._unanswered, *pieces[at:]]))
                return [*events, ReplyEvent("call_failed"), ReplyEvent("content", unread)]
            events += found
            self._unanswered.append(piece or "")
            if found:
                self._unanswered.clear()
        return events

    def _translate(self, regions: Iterable[Mapping[str, Any]]) -> Iterator[ReplyEvent]:
        for region in regions:
            kind, text = region["type"], region.get("text", "")
            if region["field"] in _REASONING_FIELDS:
                edges = {"region_open": "reasoning_start", "region_close": "reasoning_end"}
                yield ReplyEvent(edges.get(kind, "reasoning"), text)  # type: ignore[arg-type]
            elif region["field"] != "tool_calls" or not self._has_tools:
                yield ReplyEvent("content", text)
            elif kind == "region_close":
                yield from _call_events(region["value"])


def _call_events(value: Any) -> Iterator[ReplyEvent]:
    for call in value if isinstance(value, list) else [value]:
        function = call.get("function", call)
        name, arguments = function["name"], function.get("arguments") or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not (name.isprintable() and isinstance(arguments, dict)):
            raise ValueError("not a call")
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        yield ReplyEvent("call_start", name)
        yield ReplyEvent("arguments", text.encode(errors="backslashreplace").decode())
        yield ReplyEvent("call_end")
