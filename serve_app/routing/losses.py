"""Tells a request that kills its replica from those that were only running beside it.

After a loss, a model's requests are retried in isolation: one at a time, each until its first token
or its result. One whose replica dies again while it is isolated is taken for the cause. It fails,
and so does the same request for a while after, since clients retry.
"""

import asyncio
import hashlib
from dataclasses import replace
from typing import Any

from cachetools import TTLCache

from deployments.errors import InvalidRequest, Unavailable
from deployments.protocol.messages import Conversation, GenerateRequest, TextsRequest
from deployments.protocol.speech import TranscribeRequest
from serve_app.routing.content_keys import image_key

MAX_ATTEMPTS = 3  # for a request that makes progress on each replica
_REFUSE_FOR_S = 300
_MOST_REFUSED = 1024


class KillsReplicas(Unavailable):
    """The request may be the cause, so no other model is given it."""


class Losses:
    def __init__(self, model: str) -> None:
        self.isolation = asyncio.Lock()
        self._model = model
        self._refused: TTLCache[bytes, None] = TTLCache(_MOST_REFUSED, _REFUSE_FOR_S)

    def check(self, request: Any) -> None:
        """Refuse a request that was lately found to kill replicas."""
        if self._refused and _fingerprint(request) in self._refused:
            message = f"the same request has just crashed two replicas of '{self._model}'"
            raise InvalidRequest(message, code="request_crashed_replicas")

    def count(self, request: Any, attempt: int, was_isolated: bool) -> None:
        """Raises unless the request may move to another replica."""
        if was_isolated:
            self._refused[_fingerprint(request)] = None
        if was_isolated or attempt == MAX_ATTEMPTS:
            raise KillsReplicas(f"{attempt} replicas of '{self._model}' were lost on this request")


def _fingerprint(request: Any) -> bytes:
    if isinstance(request, GenerateRequest | TextsRequest | TranscribeRequest):
        request = replace(request, deadline=None)
    first = request[0] if isinstance(request, tuple) and request else request  # of some arguments
    prompt = first.prompt if isinstance(first, GenerateRequest) else first
    images = prompt.images if isinstance(prompt, Conversation) else []  # their repr has no data
    return hashlib.sha256(b"".join([ascii(request).encode(), *map(image_key, images)])).digest()
