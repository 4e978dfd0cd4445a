"""The native GPT deployment: plain text completion, behind a cache of repeatable replies."""

import hashlib
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import replace

from cachetools import LRUCache

from deployments.engine.interfaces import Engine, LoadedModel
from deployments.protocol.messages import Delta, GenerateRequest, merge
from deployments.protocol.specs import GptSpec
from deployments.text_replica import TextReplica


class Gpt(TextReplica[GptSpec]):
    async def start(self, model: LoadedModel, spec: GptSpec) -> Engine:
        self._cache: LRUCache[bytes, Delta] = LRUCache(spec.cache_size)
        return await super().start(model, spec)

    async def reconfigure(self, user_config: Mapping[str, object]) -> None:
        await super().reconfigure(user_config)
        self._cache = LRUCache(self.spec.cache_size)  # the old replies had the old settings
        self.info = replace(self.info, cache_size=0)

    async def reply(self, request: GenerateRequest) -> AsyncGenerator[Delta, None]:
        key = self._key(request)
        if key is not None and key in self._cache:
            yield _flagged(replace(self._cache[key], compute_s=0, decode_s=0), from_cache=True)
            return
        seen = []
        async with aclosing(self.model.generate(request)) as deltas:
            async for delta in deltas:
                seen.append(delta)
                if key is not None and delta.finish_reason:
                    self._store(key, merge(seen))
                yield _flagged(delta, from_cache=False)

    def _key(self, request: GenerateRequest) -> bytes | None:
        """A digest of all that shapes the reply, if the same request would get it again."""
        sampling = replace(self.spec.default_sampling(), **request.sampling)
        repeatable = sampling.temperature == 0 or sampling.seed is not None
        # Logprobs would make an entry thousands of times larger. An adapter's files may change.
        if not repeatable or request.resume_ids or request.logprobs is not None or request.adapter:
            return None
        plain = replace(request, sampling={}, stream=True, deadline=None, background=False)
        essence = plain, sampling
        return hashlib.sha256(repr(essence).encode()).digest()

    def _store(self, key: bytes, reply: Delta) -> None:
        if self._cache.maxsize:
            self._cache[key] = reply
            self.info = replace(self.info, cache_size=len(self._cache))


def _flagged(delta: Delta, from_cache: bool) -> Delta:
    if delta.opening is None:
        return delta
    return replace(delta, opening=replace(delta.opening, from_cache=from_cache))
