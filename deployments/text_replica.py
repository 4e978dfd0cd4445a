"""The base of the three kinds that generate text: replies on the step stream, and adapters."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

from deployments.adapters.loader import AdapterLoader
from deployments.engine.interfaces import Engine, LoadedModel
from deployments.protocol.messages import (
    AdapterRef,
    Delta,
    GenerateRequest,
    Prompt,
    merge,
)
from deployments.protocol.model_info import TextInfo
from deployments.protocol.specs import TextSpec
from deployments.protocol.step_stream import StepSender, StreamAddress
from deployments.protocol.stopwatch import STOPWATCH, Stopwatch
from deployments.replica import Replica
from deployments.text.model import TextModel

Text = TypeVar("Text", bound=TextSpec)

_PROGRESS_PERIOD_S = 0.2  # of an unstreamed reply


class TextReplica(Replica[Text, LoadedModel, TextInfo]):
    @cached_property
    def _steps(self) -> StepSender:
        return StepSender()

    async def start(self, model: LoadedModel, spec: Text) -> Engine:
        self.model = TextModel(model, spec, self.share, self.worker)
        self.info = replace(
            model.info,
            vocab_size=model.vocab_size,
            test_generation=await self.model.warm_up(),
            reply_format=self.model.reply_format,
            reply_format_reason=self.model.reply_format_reason,
        )
        if model.vision:  # its template has the last word
            reason = self.model.sight.why_blind
            self.info = replace(self.info, vision=reason is None, vision_reason=reason)
        return self.model.engine

    def stop(self) -> None:
        if self._adapters:
            self._adapters.close()
        del self.model

    @property
    def _adapters(self) -> AdapterLoader | None:
        return self.model.adapters if hasattr(self, "model") else None

    async def record_routing_stats(self) -> dict[str, object]:
        held = self._adapters.held() if self._adapters else frozenset()
        return await super().record_routing_stats() | {"adapters": sorted(held)}

    def __del__(self) -> None:
        super().__del__()
        if self._adapters:
            self._adapters.close()

    async def _sleep(self) -> None:
        if self._adapters:
            self._adapters.pool.clear_idle()
        await super()._sleep()

    async def reconfigure(self, user_config: Mapping[str, object]) -> None:
        await super().reconfigure(user_config)
        if hasattr(self, "model"):
            self.model.reconfigure(self.spec)

    def reply(self, request: GenerateRequest) -> AsyncGenerator[Delta, None]:
        """The kind's own way to answer."""
        return self.model.generate(request)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Delta, None]:
        """An unstreamed reply comes in a few parts, so that one that is abandoned is counted."""
        started_s: float | None = time.monotonic()
        held: list[Delta] = []
        due_s = 0.0
        STOPWATCH.set(watch := Stopwatch())
        async with self.awake(), aclosing(self.reply(request)) as deltas:
            async for delta in deltas:
                if delta.opening:
                    opening = replace(delta.opening, version=self.version, wake_s=watch.wake_s)
                    delta = replace(delta, opening=opening)
                if started_s is not None and delta.token_ids:
                    self.record_latency(started_s)
                    started_s = None
                held.append(delta)
                if request.stream or delta.finish_reason or time.monotonic() >= due_s:
                    yield merge(held)
                    held, due_s = [], time.monotonic() + _PROGRESS_PERIOD_S

    async def deliver(self, request: GenerateRequest, address: StreamAddress) -> None:
        """`generate` as the ingress calls it: a unary call, with the deltas on the step stream."""
        await self._steps.deliver(self.generate(request), address)

    async def tokenize(
        self, prompt: Prompt, add_bos: bool, adapter: AdapterRef | None = None
    ) -> list[int]:
        async with self.awake(), self.model.adapted(adapter) as model:
            return await asyncio.to_thread(model.tokenize, prompt, add_bos)

    async def detokenize(self, ids: Sequence[int]) -> str:
        async with self.awake():
            return await asyncio.to_thread(self.model.detokenize, ids)

    async def tokenizer_info(self, adapter: AdapterRef | None = None) -> Mapping[str, object]:
        async with self.awake(), self.model.adapted(adapter) as model:
            return model.tokenizer_info()
