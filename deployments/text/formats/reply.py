"""One reply as a format reads it: its text, the request's tools, and the events found so far."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from deployments.protocol import ReplyEvent
from deployments.text.formats.schema import parameter_types
from deployments.text.formats.stream import Malformed, Parse, TextStream


class Reply:
    def __init__(
        self,
        tools: Sequence[Mapping[str, Any]] = (),
        in_reasoning: bool = False,
        continued: bool = False,
    ) -> None:
        self.stream = TextStream()
        self.events: list[ReplyEvent] = []
        self.tools = {t["function"]["name"]: t["function"].get("parameters") or {} for t in tools}
        self.in_reasoning = in_reasoning  # the prompt has opened the reasoning
        self.continued = continued  # the prompt ends inside the assistant's message
        self._parameters: Mapping[str, Any] = {}
        self._has_arguments = False

    def start_reasoning(self, space_before: str = "") -> None:
        self.events.append(ReplyEvent("reasoning_start", space_before))

    def reasoning(self, text: str) -> None:
        self.events.append(ReplyEvent("reasoning", text))

    def end_reasoning(self) -> None:
        self.events.append(ReplyEvent("reasoning_end"))

    def content(self, text: str) -> None:
        self.events.append(ReplyEvent("content", text))

    def start_call(self, name: object) -> None:
        if not (isinstance(name, str) and name and name.isprintable()):
            raise Malformed
        self._parameters, self._has_arguments = self.tools.get(name, {}), False
        self.events.append(ReplyEvent("call_start", name))

    def start_argument(self, key: str) -> frozenset[str]:
        """Returns the JSON types that the tool allows for it; none if it does not say."""
        lead, self._has_arguments = ", " if self._has_arguments else "{", True
        self.value(f"{lead}{json.dumps(key, ensure_ascii=not key.isprintable())}: ")
        return parameter_types(self._parameters, key)

    def value(self, json_text: str) -> None:
        self.events.append(ReplyEvent("arguments", json_text))

    def end_call(self) -> None:
        self.value("}" if self._has_arguments else "{}")
        self.events.append(ReplyEvent("call_end"))
        self.stream.start_recording()

    def attempt(self, calls: Parse[None]) -> Parse[bool]:
        """Read calls. If one is malformed or cut short, its text becomes content."""
        self.stream.start_recording()
        try:
            yield from calls
        except Malformed:
            self.events.append(ReplyEvent("call_failed"))
            self.content(self.stream.stop_recording())
            return False
        self.stream.stop_recording()
        return True
