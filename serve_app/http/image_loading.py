"""Turns the images that a request sent into files, and refuses those that no model could read.

Base64 is decoded a slice at a time and headers are read in a thread, so other requests go on. The
pixels are left to the replica.
"""

import asyncio
import binascii
import io
import re
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from itertools import chain

import httpx
from fastapi import Request

from deployments.errors import DeadlineExceeded
from deployments.media.images import (
    MAX_IMAGE_BYTES,
    NO_TOWER,
    check_readable,
    measure,
    refusal,
    too_many_bytes,
)
from deployments.protocol.messages import Conversation, Image
from serve_app.http.image_memory import Hold
from serve_app.http.image_parts import SentImage
from serve_app.http.image_urls import allowed_url, fetch
from serve_app.http.limits import MAX_IMAGES_BYTES, ImageBody
from serve_app.routing.clients import current_caller
from serve_app.routing.health import hide_paths
from serve_app.routing.router import Model

FETCH_TIMEOUT_S = 20.0  # for all of a request's URLs
_FETCHES_AT_ONCE = 8
_URL_BYTES = 16 * 2**10
_DATA_URL = re.compile(rb"\s*data:([^,]{0,256},)?", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_HEADER_READER = ThreadPoolExecutor(1, "image")


async def load_images(
    conversation: Conversation, body: ImageBody, model: Model, request: Request, samples: int = 1
) -> None:
    """Puts an `Image` in the place of each `SentImage`. The time comes off the body's deadline."""
    contents = (message["content"] for message in conversation.messages)
    parts = [p for each in contents if isinstance(each, list) for p in each if "image" in p]
    if not parts:
        return
    sent: list[SentImage] = [part["image"] for part in parts]
    _check_model(model, sent)
    loader = _Loader(request.app.state.image_hosts, Hold.of(request), samples)
    started_s, deadline_ms = time.monotonic(), body.deadline_ms or model.spec.deadline_ms
    try:
        with current_caller().admitted():
            async with asyncio.timeout(deadline_ms and deadline_ms / 1000):
                images = await loader.load_all([each for each in sent if not each.loaded])
    except TimeoutError:
        raise DeadlineExceeded("the deadline passed while the images were read") from None
    if deadline_ms:
        body.deadline_ms = max(1, deadline_ms - 1000 * (time.monotonic() - started_s))
    for part, each in zip(parts, sent, strict=True):
        part["image"] = each.loaded = each.loaded or images[each]


def _check_model(model: Model, sent: Sequence[SentImage]) -> None:
    """Its replica would refuse these too, but only after it has woken and they are fetched."""
    plan, why_blind = model.plan, None
    if plan.vision is False and not plan.fallback_shares:
        why_blind = hide_paths(plan.vision_reason or NO_TOWER)
    check_readable([each.where for each in sent], model.spec, why_blind, f"model '{model.name}'")


class _Loader:
    def __init__(self, hosts: Sequence[str], hold: Hold, samples: int) -> None:
        self._hosts, self._hold, self._samples = hosts, hold, samples
        self._size_bytes = 0
        self._fetch_slots = asyncio.Semaphore(_FETCHES_AT_ONCE)

    async def load_all(self, sent: Sequence[SentImage]) -> dict[SentImage, Image]:
        """Nothing is fetched unless all else is in order."""
        images, urls = {}, {}
        for each in sent:
            try:
                source = self._source_of(each)
                if isinstance(source, httpx.URL):
                    urls[each] = source
                else:
                    images[each] = await self._read(_from_base64(source), each.where)
            except ValueError:
                raise refusal(each.where, "is not valid base64") from None
            each.source = ""  # the body lasts as long as the reply
        due_s = asyncio.get_running_loop().time() + FETCH_TIMEOUT_S
        tasks = [asyncio.create_task(self._fetch(urls[each], each.where, due_s)) for each in urls]
        try:
            return images | dict(zip(urls, await asyncio.gather(*tasks), strict=True))
        finally:
            for task in tasks:
                task.cancel()

    def _source_of(self, sent: SentImage) -> httpx.URL | Iterator[bytes]:
        """Its media type is not read, since clients often get it wrong."""
        slices = sent.slices()
        start = next(slices, b"")
        if header := _DATA_URL.match(start):
            if not header[0].lower().endswith(b";base64,"):
                raise refusal(sent.where, "needs a URL that starts like `data:image/png;base64,`")
            return chain([start[header.end() :]], slices)
        if not sent.is_url:
            return chain([start], slices)
        text = start.decode().strip() if len(start) <= _URL_BYTES else ""
        return allowed_url(text, self._hosts, sent.where)

    async def _fetch(self, url: httpx.URL, where: str, due_s: float) -> Image:
        try:
            async with asyncio.timeout_at(due_s), self._fetch_slots:
                return await self._read(fetch(url, self._hosts, where), where)
        except TimeoutError:
            raise refusal(where, f"was not fetched within {FETCH_TIMEOUT_S:g} s") from None

    async def _read(self, chunks: AsyncGenerator[bytes, None], where: str) -> Image:
        file = io.BytesIO()
        async with aclosing(chunks):
            async for chunk in chunks:
                self._count(file.write(chunk), where)
                if file.tell() > MAX_IMAGE_BYTES:
                    raise too_many_bytes(where)
        image = Image(file.getvalue(), where)
        await asyncio.get_running_loop().run_in_executor(_HEADER_READER, measure, image)
        return image

    def _count(self, size_bytes: int, where: str) -> None:
        """Each sample is a call of its own to a replica, with its own copy."""
        self._size_bytes += size_bytes * self._samples
        if self._size_bytes > MAX_IMAGES_BYTES:
            counted = ", counted once for each of `n`," if self._samples > 1 else ""
            limit = f"the limit of {MAX_IMAGES_BYTES >> 20} MiB. Send fewer, or scale them down"
            raise refusal(where, f"takes the request's images{counted} over {limit}")
        self._hold.grow_to(self._size_bytes)


async def _from_base64(slices: Iterator[bytes]) -> AsyncGenerator[bytes, None]:
    """In either alphabet, with or without line breaks and padding."""
    rest = b""
    for text in slices:
        text = rest + text.translate(_FROM_URL_SAFE, b" \t\r\n")
        whole = len(text) - len(text) % 4
        yield binascii.a2b_base64(text[:whole], strict_mode=True)
        rest = text[whole:]
        await asyncio.sleep(0)
    if rest := rest.rstrip(b"="):
        yield binascii.a2b_base64(rest.ljust(4, b"="), strict_mode=True)
