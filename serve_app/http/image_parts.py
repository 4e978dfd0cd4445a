"""An image as a request sends it, from validation until `load_images` has read it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel
from pydantic_core import CoreSchema, core_schema, from_json

from deployments.protocol.messages import Image

_SLICE_BYTES = 128 * 2**10  # about a millisecond's work
_ESCAPE_BYTES = len(rb"\u002b")


@dataclass(eq=False)
class SentImage:
    """A string in a body: a URL or base64. A long one stays as it was in the JSON, unparsed."""

    source: str | bytearray = field(repr=False)
    is_url: bool = True
    where: str = ""
    loaded: Image | None = None  # kept for the next model, if a route falls back

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> CoreSchema:
        def note(text: str, info: core_schema.ValidationInfo) -> SentImage:
            image = cls(text)
            if info.context is not None:
                info.context.append(image)
            return image

        return core_schema.with_info_after_validator_function(note, core_schema.str_schema())

    def slices(self) -> Iterator[bytes]:
        """The string in UTF-8. Raises a ValueError for a bad JSON escape."""
        source, start = self.source, 0
        while start < len(source):
            end = start + _SLICE_BYTES
            if isinstance(source, str):
                yield source[start:end].encode()
            else:
                if (escape := source.find(b"\\", end - _ESCAPE_BYTES, end)) >= 0:
                    end = escape
                text = bytes(source[start:end])
                yield from_json(b'"%s"' % text).encode() if b"\\" in text else text
            start = end


Piece = str | SentImage


def locate_images(value: Any, where: str = "", keys: tuple[str, ...] = ()) -> Iterator[SentImage]:
    """A validated body's images, each told the place of its part, as `messages.0.content.1`."""
    if isinstance(value, SentImage):
        value.where = where
        yield value
    elif isinstance(value, BaseModel):
        for name, member in vars(value).items():
            if isinstance(member, SentImage | BaseModel | list):
                yield from locate_images(member, where, (*keys, name))
    elif isinstance(value, list) and value and isinstance(value[0], BaseModel):
        for index, item in enumerate(value):
            place = (*keys, str(index))
            yield from locate_images(item, ".".join(place), place)


def content_of(pieces: Iterable[Piece]) -> str | list[dict[str, Any]]:
    """A message's `content` in a conversation. Neighbouring texts are joined by newlines."""
    parts: list[dict[str, Any]] = []
    texts: list[str] = []

    def end_text() -> None:
        if any(texts):
            parts.append({"type": "text", "text": "\n".join(texts)})
        texts.clear()

    for piece in pieces:
        if isinstance(piece, str):
            texts.append(piece)
        else:
            end_text()
            parts.append({"type": "image", "image": piece})
    if not parts:
        return "\n".join(texts)
    end_text()
    return parts
