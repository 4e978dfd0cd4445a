"""Carries a conversation's images through the code that rearranges its text, to the template.

An image becomes a tag in its message's text, so that every message has a string. The renderer
turns the tags back into parts. Where a template cannot show one, it moves to a user's turn.
"""

import re
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

Message = Mapping[str, Any]

_TAG = str(secrets.randbits(128))  # no client can know it
_TAGGED = re.compile(rf"\[{_TAG}_(\d+)\]")
_MOVED = "[see the image below]"


def tag(index: int) -> str:
    return f"[{_TAG}_{index}]"


def with_tags(messages: Sequence[Message]) -> list[Message]:
    """The images are numbered as in `Conversation.images`."""
    indexes = count()

    def joined(parts: list[Mapping[str, Any]]) -> str:
        return "".join(tag(next(indexes)) if p["type"] == "image" else p["text"] for p in parts)

    return [
        {**each, "content": joined(each["content"])} if isinstance(each["content"], list) else each
        for each in messages
    ]


def indexes_in(*texts: str | None) -> list[int]:
    return [int(index) for text in texts for index in _TAGGED.findall(text or "")]


def as_parts(text: str) -> Iterator[dict[str, str]]:
    for at, piece in enumerate(_TAGGED.split(text)):
        if at % 2:
            yield {"type": "image"}
        elif piece:
            yield {"type": "text", "text": piece}


def moved_to_users(messages: Sequence[Message], showing_roles: Collection[str]) -> list[Message]:
    """Other roles' images follow in a user's turn, which never parts calls from their results."""
    turns: list[Message] = []
    moved: list[int] = []
    for message in messages:
        stays_close = message["role"] == "tool" or (turns and turns[-1]["role"] == "system")
        if moved and message["role"] == "user":
            message = {**message, "content": "".join(map(tag, moved)) + (message["content"] or "")}
            moved = []
        elif moved and not (stays_close and message["role"] != "assistant"):
            turns.append({"role": "user", "content": "".join(map(tag, moved))})
            moved = []
        is_shown = message["role"] in showing_roles and not message.get("tool_calls")
        if not is_shown and (own := indexes_in(message["content"])):
            message = {**message, "content": _TAGGED.sub(_MOVED, message["content"])}
            moved += own
        turns.append(message)
    return [*turns, {"role": "user", "content": "".join(map(tag, moved))}] if moved else turns
