"""What every model deployment does besides its work: load, warm up, report, and stay healthy."""

import asyncio
import os
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Generic, TypeVar, cast

import psutil
from ray import serve
from ray.serve import metrics

from deployments.engine.interfaces import Engine, LoadedModel
from deployments.loading import AnyModel, load_model
from deployments.model_info import ModelInfo, TextInfo
from deployments.protocol import Delta, GenerateRequest, Prompt, ReplicaReport, merge, p90
from deployments.scoring.interfaces import Embedder, Scorer
from deployments.specs import ModelSpec, Share, TextSpec
from deployments.text.model import TextModel

Publish = Callable[[ReplicaReport], Awaitable[None]]
Spec = TypeVar("Spec", bound=ModelSpec)
Text = TypeVar("Text", bound=TextSpec)
Model = TypeVar("Model", bound=AnyModel)
Info = TypeVar("Info", bound=ModelInfo)

_REPORT_PERIOD_S = 0.5  # while something changes
_HEARTBEAT_S = 2.0
_EXIT_DELAY_S = 1.0  # for the failed health check to reach the controller's log
_LATENCY_WINDOW_S = 10.0


class Replica(ABC, Generic[Spec, Model, Info]):
    """Ray Serve sends no request until the constructor has returned."""

    info: Info

    async def __init__(  # type: ignore[misc]
        self, name: str, spec: Spec, shares: Sequence[Share], publish: Publish
    ) -> None:
        self.name = name
        self.worker = serve.get_replica_context().replica_id.unique_id
        loaded = await asyncio.to_thread(lambda: load_model(spec, shares))
        self.share = loaded.share
        self._latencies: deque[tuple[float, float]] = deque(maxlen=1000)  # when, and how long
        self._runtime = await self.start(cast(Model, loaded.model), spec)
        self.info = replace(
            self.info, backend=loaded.share.backend, fallback_reason=loaded.fallback_reason
        )
        await publish(self._report())
        self._reporting = asyncio.create_task(self._keep_reporting(publish))

    @abstractmethod
    async def start(self, model: Model, spec: Spec) -> Engine | Scorer | Embedder:
        """Take what the backend loaded, warm it up, and set `info`."""

    async def describe(self) -> Info:
        return self.info

    async def check_health(self) -> None:
        try:
            self._runtime.check_health()
        except Exception:
            # Serve would drain this replica, and its requests would wait on an engine that will
            # never answer. Once the process is gone, the ingress moves them.
            asyncio.get_running_loop().call_later(_EXIT_DELAY_S, os._exit, 1)
            raise

    async def record_autoscaling_stats(self) -> dict[str, float]:
        since_s = time.monotonic() - _LATENCY_WINDOW_S
        recent = [seconds for at_s, seconds in self._latencies if at_s > since_s]
        return {"latency_ms": 1000 * p90(recent)}

    def record_latency(self, started_s: float) -> None:
        now_s = time.monotonic()
        self._latencies.append((now_s, now_s - started_s))

    def __del__(self) -> None:
        if hasattr(self, "_runtime"):
            self._runtime.close()

    def _report(self) -> ReplicaReport:
        activity, memory_percent = self._runtime.activity(), round(psutil.virtual_memory().percent)
        return ReplicaReport(self.name, self.worker, activity, self.info, memory_percent)

    async def _keep_reporting(self, publish: Publish) -> None:
        tags = {"model": self.name}
        batch_size = metrics.Gauge("fleetserve_batch_size", "Size of the latest step", ("model",))
        kv_use = metrics.Gauge("fleetserve_kv_used_ratio", "KV budget in use", ("model",))
        last, last_s = None, 0.0
        while True:
            report = self._report()
            if report != last or time.monotonic() - last_s > _HEARTBEAT_S:
                last, last_s = report, time.monotonic()
                batch_size.set(report.activity.batch_size, tags)
                kv_use.set(report.activity.kv_used_tokens / max(1, self.share.kv_tokens), tags)
                await publish(report)
            await asyncio.sleep(_REPORT_PERIOD_S)


class TextReplica(Replica[Text, LoadedModel, TextInfo]):
    """The base of the three kinds that generate text."""

    async def start(self, model: LoadedModel, spec: Text) -> Engine:
        self.model = TextModel(model, spec, self.share, self.worker)
        sample = await self.model.warm_up()
        self.info = replace(model.facts, vocab_size=model.vocab_size, test_generation=sample)
        return self.model.engine

    def reply(self, request: GenerateRequest) -> AsyncGenerator[Delta, None]:
        """The kind's own way to answer."""
        return self.model.generate(request)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Delta, None]:
        started_s: float | None = time.monotonic()
        whole = []
        async with aclosing(self.reply(request)) as deltas:
            async for delta in deltas:
                if started_s is not None and delta.token_ids:
                    self.record_latency(started_s)
                    started_s = None
                if request.stream:
                    yield delta
                else:
                    whole.append(delta)
        if whole:
            yield merge(whole)

    async def tokenize(self, prompt: Prompt, add_bos: bool) -> list[int]:
        return await asyncio.to_thread(self.model.tokenize, prompt, add_bos)

    async def detokenize(self, ids: Sequence[int]) -> str:
        return await asyncio.to_thread(self.model.detokenize, ids)
