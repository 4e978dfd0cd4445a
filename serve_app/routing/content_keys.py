"""Keys for a message's content that cost no more for a large image than for a small one.

They choose a replica, and recognise a request that is sent again. No cache may use them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from deployments.protocol.messages import Image

_SAMPLED_BYTES = 4096


def image_key(image: Image) -> bytes:
    size = len(image.data)
    return size.to_bytes(8) + image.data[:: 1 + size // _SAMPLED_BYTES]


def content_key(content: str | Sequence[Mapping[str, Any]]) -> bytes:
    """Of its first image, if any, so that every question about one picture has the same key."""
    if isinstance(content, str):
        return content.encode()
    return image_key(next(part["image"] for part in content if part["type"] == "image"))
