"""Images on vLLM, whose own processor gives their tokens and pixels before a job is made."""

import math
import re
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import PIL.Image
from cachetools import LRUCache

from deployments.engine.interfaces import ImagePrompt, Tokenizer
from deployments.engine.sequence_input import SequenceInput
from deployments.errors import InvalidRequest
from deployments.media.images import MAX_PIXELS, decode, measure
from deployments.protocol.messages import Image
from deployments.protocol.specs import Share
from deployments.sizing.vision import PREPARED_BYTES
from deployments.vision.processors import within_ratio
from deployments.vision.reader import KNOWN_IMAGES, image_digest

_IMAGE_TOKEN = re.compile(r"im(g|age)|vision|video", re.IGNORECASE)


def image_arguments(share: Share) -> dict[str, Any]:
    return {
        "language_model_only": False,
        "limit_mm_per_prompt": {"video": 0, "audio": 0},
        "mm_processor_cache_gb": PREPARED_BYTES / 2**30,
        "skip_mm_profiling": share.device == "cpu",  # where its largest image may take minutes
    }


@dataclass(frozen=True)
class ProcessedInput(SequenceInput):
    processed: Mapping[str, Any] = field(default_factory=dict)  # vLLM's engine input


class VllmVision:
    def __init__(self, renderer: Any, tokenizer: Tokenizer) -> None:
        self.tokens: Collection[str] = [*filter(_IMAGE_TOKEN.search, tokenizer.added_tokens)]
        self._renderer = renderer
        self._lock = threading.Lock()  # vLLM's processor and its cache are for one thread
        self._known = LRUCache[str, bool](KNOWN_IMAGES)

    def place(self, prompt: ImagePrompt) -> tuple[list[int], SequenceInput]:
        ids, images = prompt.tokenize(prompt.text), prompt.images
        sizes = _sizes([measure(each) for each in images])
        sized = list(zip(images, sizes, strict=True))
        keys = [f"{image_digest(image, prompt.namespace).hex()}{size}" for image, size in sized]
        with self._lock:
            processed = self._process(ids, dict(zip(keys, sized, strict=True)), keys)
        ids = processed["prompt_token_ids"]
        if len(ids) > (prompt.keep_tokens or len(ids)):
            message = f"vLLM cannot shorten a prompt with images, and this has {len(ids)} tokens"
            raise InvalidRequest(message, "truncate_prompt_tokens")
        return ids, ProcessedInput(prompt.namespace, processed=processed)

    async def check(self, placed: SequenceInput) -> None:
        """`place` has decoded them."""

    def _process(
        self, ids: list[int], images: Mapping[str, tuple[Image, tuple[int, int]]], keys: list[str]
    ) -> Any:
        """An image that vLLM has seen is first sent as its key alone."""

        def render(pictures: Mapping[str, PIL.Image.Image]) -> Any:
            data = {"image": [pictures.get(key) for key in keys]}
            prompt = {"multi_modal_data": data, "multi_modal_uuids": {"image": keys}}
            # Its other cache mirrors the engine's, which would miss a prompt that is then refused.
            rendered = self._renderer.render_cmpl(
                [{"prompt_token_ids": ids, **prompt}], skip_mm_cache=True
            )
            self._known.update(dict.fromkeys(keys, True))
            return rendered[0]

        pictures = {key: _decoded(*images[key]) for key in images.keys() - self._known.keys()}
        if len(pictures) < len(images):
            with suppress(Exception):  # it has forgotten one
                return render(pictures)
        pictures |= {key: _decoded(*images[key]) for key in images.keys() - pictures.keys()}
        try:
            return render(pictures)
        except Exception as error:  # each model's processor raises what it likes
            cause = str(error).partition("\n")[0][:200]
            raise InvalidRequest(f"vLLM cannot read these images: {cause}", "messages") from error


def _sizes(measured: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """vLLM takes all of a prompt's pictures at once, so together they get the pixels of one."""
    scale = min(1, math.sqrt(MAX_PIXELS / sum(map(math.prod, measured))))
    return [within_ratio(*(math.ceil(side * scale) for side in size)) for size in measured]


def _decoded(image: Image, size: tuple[int, int]) -> PIL.Image.Image:
    picture = decode(image)
    return picture if picture.size == size else picture.resize(size)
