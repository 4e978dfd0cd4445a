"""Puts a prompt's images into its tokens, and has them decoded away from the engine's thread.

An image is decoded when it is first seen, so that a damaged one is refused before any reply. Its
pixels then wait for the tower if there is room. One that has been seen is decoded again only if
the engine finds it in neither the prefix cache nor the cache of encoded images.
"""

import asyncio
import hashlib
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import NDArray

from deployments.engine.interfaces import ImagePrompt
from deployments.engine.sequence_input import Embedded, Encoding, SequenceInput
from deployments.errors import InvalidRequest
from deployments.media.images import decode, measure, refusal
from deployments.protocol.messages import Image
from deployments.sizing.vision import PREPARED_BYTES
from deployments.vision.encoder import Encoder
from deployments.vision.processors import Geometry, Patches, Processor

KNOWN_IMAGES = 4096  # remembered as undamaged


def image_digest(image: Image, namespace: str) -> bytes:
    return hashlib.sha256(hashlib.sha256(image.data).digest() + namespace.encode()).digest()


@dataclass(eq=False)
class _Picture:
    """One image of one request. Calling it encodes it."""

    reader: "ImageReader"
    image: Image
    digest: bytes
    geometry: Geometry
    patches: Patches | None = None

    def __call__(self) -> Encoding:
        return self.reader.encode(self)


class ImageReader:
    def __init__(self, processor: Processor, encoder: Encoder, token_id: int) -> None:
        self.tokens: Collection[str] = (processor.token, *processor.framing)
        self._processor, self._encoder, self._token_id = processor, encoder, token_id
        # One thread, since the largest picture takes hundreds of megabytes. It alone uses the rest.
        self._decoding = ThreadPoolExecutor(1, "decode")
        self._known = LRUCache[bytes, bool](KNOWN_IMAGES)
        self._prepared = WeakValueDictionary[bytes, Patches]()

    def place(self, prompt: ImagePrompt) -> tuple[list[int], SequenceInput]:
        processor, pictures = self._processor, []
        first, *texts = prompt.text.split(processor.placeholder)
        if len(texts) != len(prompt.images):
            shown = f"{len(texts)} images in place of the {len(prompt.images)} that were sent"
            raise InvalidRequest(f"the chat template shows {shown}", "messages")
        pieces = [first]
        for image, text in zip(prompt.images, texts, strict=True):
            geometry = processor.geometry(*measure(image)[::-1])
            pictures.append(_Picture(self, image, image_digest(image, prompt.namespace), geometry))
            pieces += [processor.text(geometry), text]
        ids = prompt.tokenize("".join(pieces))
        ids, embedded = self._embed(ids[-(prompt.keep_tokens or len(ids)) :], pictures)
        if not prompt.keep_tokens and len(embedded) < len(pictures):
            raise InvalidRequest(
                "the tokenizer does not keep this prompt's image tokens", "messages"
            )
        if len(embedded) < prompt.new_images:
            cause = f"would be cut off with all but the prompt's last {prompt.keep_tokens} tokens"
            raise refusal(prompt.images[-1 - len(embedded)].where, cause)
        return ids, SequenceInput(prompt.namespace, embedded)

    async def check(self, placed: SequenceInput) -> None:
        for each in placed.embedded:
            assert isinstance(each.encode, _Picture)
            if each.digest not in self._known:
                await asyncio.wrap_future(self._decoding.submit(self._check, each.encode))

    def encode(self, picture: _Picture) -> Encoding:
        patches, picture.patches = picture.patches, None
        if patches is None:
            decoded = self._decoding.submit(self._patches, picture)
            while not decoded.done():
                yield decoded
            patches = decoded.result()
        return (yield from self._encoder.encode(torch.from_numpy(patches), picture.geometry.grid))

    def _check(self, picture: _Picture) -> None:
        if self._known.get(picture.digest):
            return
        patches = self._patches(picture)
        self._known[picture.digest] = True
        if sum(each.nbytes for each in self._prepared.values()) + patches.nbytes <= PREPARED_BYTES:
            picture.patches = self._prepared[picture.digest] = patches

    def _patches(self, picture: _Picture) -> Patches:
        if (patches := self._prepared.get(picture.digest)) is not None:
            return patches
        return self._processor.patches(decode(picture.image), picture.geometry)

    def _embed(
        self, ids: list[int], pictures: Sequence[_Picture]
    ) -> tuple[list[int], list[Embedded]]:
        """`ids` may have lost their start. What is left of an image that was cut goes too."""
        processor, positions = self._processor, np.flatnonzero(np.array(ids) == self._token_id)
        whole: list[tuple[_Picture, NDArray[np.int64]]] = []
        for picture in reversed(pictures):
            if len(positions) < (count := picture.geometry.tokens):
                break
            whole.insert(0, (picture, positions[-count:]))
            positions = positions[:-count]
        cut = int(positions[-1]) + 1 if len(positions) else 0
        if cut and len(whole) == len(pictures):
            raise InvalidRequest("the chat template writes image tokens of its own", "messages")
        return ids[cut:], [
            Embedded(
                _runs(own - cut),
                picture.digest,
                picture,
                picture.geometry.grid if processor.has_grid_positions else None,
                processor.attends_both_ways,
            )
            for picture, own in whole
        ]


def _runs(positions: NDArray[np.int64]) -> list[range]:
    parts = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    return [range(each[0], each[-1] + 1) for each in parts]
