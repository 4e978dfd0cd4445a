"""Keeps a body's base64 out of its JSON, as the body arrives.

Parsing holds the GIL, and a few photos are many times the limit on text. So a long string under a
key that may hold an image is set aside, and a short marker is parsed in its place. One that turns
out to be no image is put back.
"""

import re
import secrets
from collections.abc import Iterable, Mapping

from serve_app.http.image_parts import SentImage

_LONG_BYTES = 4096
_OPENING = re.compile(rb'"(?:url|image_url|data)"\s{0,8}:\s{0,8}"(?=[^"]{%d})' % _LONG_BYTES)
_OPENING_BYTES = _LONG_BYTES + 32


class LiftedStrings:
    def __init__(self, is_on: bool = True) -> None:
        self.text = bytearray()
        self.fed_bytes = 0
        self._is_on = is_on
        self._lifted: dict[str, bytearray] = {}  # by marker
        self._open: bytearray | None = None
        self._searched = 0  # of `text`
        self._nonce = ""

    def feed(self, chunk: bytes) -> None:
        self.fed_bytes += len(chunk)
        while chunk:
            if self._open is not None:
                inside, quote, rest = chunk.partition(b'"')
                self._open += inside
                if not quote:
                    return
                self._close(self._open)
                chunk = quote + rest
            self.text += chunk
            if not self._is_on or not (opening := _OPENING.search(self.text, self._searched)):
                self._searched = max(self._searched, len(self.text) - _OPENING_BYTES)
                return
            chunk, self._open = bytes(self.text[opening.end() :]), bytearray()
            del self.text[opening.end() :]

    def others_than(self, images: Iterable[SentImage]) -> dict[str, bytearray]:
        """The lifted strings, by marker, that are not those of the parsed text's `images`."""
        markers = {image.source for image in images}
        return {marker: raw for marker, raw in self._lifted.items() if marker not in markers}

    def put_back(self, text: bytes, strings: Mapping[str, bytearray]) -> bytes:
        marker = re.compile(self._nonce.encode() + rb"\d+")
        return marker.sub(lambda found: strings.get(found[0].decode(), found[0]), text)

    def hand_over(self, images: Iterable[SentImage]) -> None:
        for image in images:
            image.source = self._lifted.pop(str(image.source), image.source)

    def _close(self, raw: bytearray) -> None:
        if raw.endswith(b"\\"):  # the quote may be escaped, and base64 has none
            self.text += raw
        else:
            self._nonce = self._nonce or secrets.token_hex(16)
            marker = f"{self._nonce}{len(self._lifted)}"
            self._lifted[marker] = raw
            self.text += marker.encode()
        self._open, self._searched = None, len(self.text)
