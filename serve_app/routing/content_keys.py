"""Keys for a message's content that cost no more for a large image than for a small one.

They choose a replica, and recognise a request that is sent again. No cache may use them.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from deployments.protocol.messages import Conversation, GenerateRequest, Image

_SAMPLED_BYTES = 4096


def image_key(image: Image) -> bytes:
    size = len(image.data)
    return size.to_bytes(8) + image.data[:: 1 + size // _SAMPLED_BYTES]


def content_key(content: str | Sequence[Mapping[str, Any]]) -> bytes:
    """Of its first image, if any, so that every question about one picture has the same key."""
    if isinstance(content, str):
        return content.encode()
    return image_key(next(part["image"] for part in content if part["type"] == "image"))


def prefix_key(request: GenerateRequest) -> bytes:
    """The affinity key: the messages up to the first user's, which every later turn repeats."""
    if not isinstance(request.prompt, Conversation):
        return b""
    opening = hashlib.blake2b(request.client.encode(), digest_size=8)
    for message in request.prompt.messages:
        opening.update(content_key(message["content"]))
        if message["role"] == "user":
            break
    return opening.digest()
