"""One reply as a format reads it: its text, the request's tools, and the events found so far."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from deployments.protocol.messages import ReplyEvent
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
        self.schema: Mapping[str, Any] = {}  # of the open call's arguments
        self._has_arguments = False

    def replay(self, text: str) -> "Reply":
        """A whole reply of its own, to the same request."""
        reply = Reply()
        reply.tools, reply.stream = self.tools, TextStream(text, ended=True)
        return reply

    def start_reasoning(self, space_before: str = "") -> None:
        self.events.append(ReplyEvent("reasoning_start", space_before))

    def reasoning(self, text: str) -> None:
        self.events.append(ReplyEvent("reasoning", text))

    def end_reasoning(self) -> None:
        self.events.append(ReplyEvent("reasoning_end"))

    def end_unclosed_reasoning(self, text: str, events: Sequence[ReplyEvent]) -> None:
        """`text` ends the reply, and reads as `events`. Whole calls at its end are made."""
        kinds = [event.kind for event in events]
        starts = [at for at, kind in enumerate(kinds) if kind == "call_start"]
        first_end = kinds.index("call_end") if "call_end" in kinds else 0
        at = max((start for start in starts if start < first_end), default=0)
        if not first_end or any(kind == "content" and said.strip() for kind, said in events[at:]):
            return self.reasoning(text)
        self.reasoning("".join(said for kind, said in events[:at] if kind == "content"))
        self.end_reasoning()
        self.events += events[at:]

    def content(self, text: str) -> None:
        self.events.append(ReplyEvent("content", text))

    def start_call(self, name: object, must_be_known: bool = False) -> None:
        if not (isinstance(name, str) and name and name.isprintable()):
            raise Malformed
        if must_be_known and name not in self.tools:
            raise Malformed
        self.schema, self._has_arguments = self.tools.get(name, {}), False
        self.events.append(ReplyEvent("call_start", name))

    def start_argument(self, key: str) -> None:
        lead, self._has_arguments = ", " if self._has_arguments else "{", True
        self.value(lead + key_text(key))

    def value(self, json_text: str) -> None:
        self.events.append(ReplyEvent("arguments", json_text))

    def check_call_ends(self, *markers: str) -> Parse[None]:
        """After the last bracket comes a tag or a new line, unless a stray quote has exposed it.

        `{"code": "print("}")"}` starts with a valid object, which is not the call.
        """
        space = yield from self.stream.space()
        if "\n" not in space and not (yield from self.stream.peek_ending("<", "[", *markers)):
            raise Malformed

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


def key_text(key: str) -> str:
    return f"{json.dumps(key, ensure_ascii=not key.isprintable())}: "
