"""Tells a request that kills its replica from those that were only running beside it.

After a loss, a model's requests start again one at a time, each on trial until its first token or
its result. One whose replica dies again during that trial is taken for the cause. It fails, and so
does the same request for a while after, since clients retry.
"""

import asyncio
import hashlib
import time
from dataclasses import replace
from typing import Any

from deployments.errors import InvalidRequest, Unavailable
from deployments.protocol.messages import EmbedRequest, GenerateRequest, ScoreRequest

MAX_ATTEMPTS = 3  # for a request that makes progress on each replica
_REFUSE_FOR_S = 300


class Losses:
    def __init__(self, model: str) -> None:
        self.trial = asyncio.Lock()
        self._model = model
        self._refused_until_s: dict[bytes, float] = {}

    def check(self, request: Any) -> None:
        """Refuse a request that was lately found to kill replicas."""
        if not self._refused_until_s:
            return
        now_s = time.monotonic()
        self._refused_until_s = {k: s for k, s in self._refused_until_s.items() if s > now_s}
        if _fingerprint(request) in self._refused_until_s:
            message = f"the same request has just crashed two replicas of '{self._model}'"
            raise InvalidRequest(message, code="request_crashed_replicas")

    def count(self, request: Any, attempt: int, was_on_trial: bool) -> None:
        """Raises unless the request may move to another replica."""
        if was_on_trial:
            self._refused_until_s[_fingerprint(request)] = time.monotonic() + _REFUSE_FOR_S
        if was_on_trial or attempt == MAX_ATTEMPTS:
            raise Unavailable(f"{attempt} replicas of '{self._model}' were lost on this request")


def _fingerprint(request: Any) -> bytes:
    if isinstance(request, GenerateRequest | ScoreRequest | EmbedRequest):
        request = replace(request, deadline=None)
    return hashlib.sha256(ascii(request).encode()).digest()
