"""Builds chat messages from a dialect that sends a turn as separate blocks or items."""

from collections.abc import Iterable
from typing import Any, Literal

from deployments.errors import InvalidRequest
from serve_app.http.image_parts import Piece
from serve_app.http.limits import MAX_MESSAGES
from serve_app.http.messages import ContentPart, FunctionCall, Message, PastCall, Tool, text_only
from serve_app.http.toolbox import Toolbox


class History:
    """Neighbouring text, reasoning and calls of the assistant join into one turn."""

    def __init__(self) -> None:
        self.tools = Toolbox()
        self._messages: list[Message] = []
        self._call_count = 0
        # Of each assistant turn, by its place in `_messages`: its texts and its thoughts.
        self._pieces: dict[int, tuple[list[str], list[str]]] = {}

    def add_message(
        self, role: Literal["system", "developer", "user", "assistant"], *pieces: Piece
    ) -> None:
        if role == "assistant":
            self._assistant_pieces()[0].append(text_only(pieces, "a turn of the assistant"))
        else:
            self._append(Message(role=role, content=[ContentPart.of(each) for each in pieces]))

    def add_reasoning(self, text: str) -> None:
        if text:
            self._assistant_pieces()[1].append(text)

    def add_call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        self._assistant_pieces()
        self._call_count += 1
        _check_count(self._call_count, "tool calls")
        turn = self._messages[-1]
        turn.tool_calls = turn.tool_calls or []
        function = FunctionCall(name=name, arguments=arguments)
        turn.tool_calls.append(PastCall(id=call_id, function=function))

    def add_tools(self, tools: Iterable[Tool]) -> None:
        """Those that come before any message are listed like the request's own."""
        text = self.tools.load(tools, is_listed=not self._messages)
        if text and self._messages:
            self.add_message("system", text)

    def add_result(self, call_id: str, *pieces: Piece, failed: bool = False) -> None:
        """Templates have no flag for an error, so it gets a word."""
        if failed:
            first, *rest = pieces or ("",)
            pieces = (f"Error: {first}", *rest) if isinstance(first, str) else ("Error:", *pieces)
        content = [ContentPart.of(each) for each in pieces]
        self._append(Message(role="tool", content=content, tool_call_id=call_id))

    def finish(self) -> list[Message]:
        for at, (texts, thoughts) in self._pieces.items():
            self._messages[at].content = "\n".join(filter(None, texts))
            self._messages[at].reasoning_content = "\n".join(thoughts) or None
        return self._messages

    def _append(self, message: Message) -> None:
        self._messages.append(message)
        _check_count(len(self._messages), "messages and tool results")

    def _assistant_pieces(self) -> tuple[list[str], list[str]]:
        if len(self._messages) - 1 not in self._pieces:
            self._pieces[len(self._messages)] = [], []
            self._append(Message(role="assistant"))
        return self._pieces[len(self._messages) - 1]


def _check_count(count: int, what: str) -> None:
    if count > MAX_MESSAGES:
        raise InvalidRequest(f"holds more than the limit of {MAX_MESSAGES} {what}", "messages")
