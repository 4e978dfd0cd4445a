"""What tells one conversation from another on a route, and is the same in each of its turns."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

_IMAGE_HEAD_BYTES = 16 * 2**10
_DATA_URL_HEAD = re.compile(rb"^data:[^,]*,")


def conversation_key(client: str, messages: Sequence[Mapping[str, Any]]) -> bytes:
    """Of the messages up to the first reply to the user, before their images are loaded.

    An agent's first user message may describe only its workspace, so all of that turn's count.
    """
    key = hashlib.blake2b(client.encode(), digest_size=16)
    has_user = False
    for message in messages:
        if has_user and message["role"] == "assistant":
            break
        has_user |= message["role"] == "user"
        for piece in _pieces(message["content"]):
            key.update(piece + b"\0")
    return key.digest()


def _pieces(content: str | Sequence[Mapping[str, Any]]) -> Iterator[bytes]:
    parts: Sequence[Mapping[str, Any]] = (
        [{"text": content}] if isinstance(content, str) else content
    )
    for part in parts:
        with suppress(ValueError):  # what cannot be read is refused later, with its cause
            if "image" in part:
                # A stored response keeps its images as bare base64.
                start = _DATA_URL_HEAD.sub(b"", next(part["image"].slices(), b""))
                yield start[:_IMAGE_HEAD_BYTES]
            else:
                yield part["text"].encode()
