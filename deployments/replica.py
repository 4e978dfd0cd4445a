"""What every model deployment does besides its work: load, warm up, sleep, report, stay healthy."""

import asyncio
import gc
import logging
import os
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, Generic, TypeVar, cast

import psutil
from ray import serve
from ray.serve import metrics

from deployments.backends.loading import AnyModel, Loaded, load_model
from deployments.engine.interfaces import Engine
from deployments.errors import LoadError, Unavailable
from deployments.files.pins import MappedFiles, Pin
from deployments.files.replica_log import log_at_once
from deployments.protocol.messages import (
    Activity,
    ReplicaReport,
    p90,
)
from deployments.protocol.model_info import ModelInfo
from deployments.protocol.places import replica_places
from deployments.protocol.specs import ModelSpec, Share
from deployments.protocol.stopwatch import STOPWATCH, Stopwatch, Timed, current_stopwatch
from deployments.scoring.interfaces import Embedder, Scorer, TextClassifier
from deployments.sizing.hardware import return_freed_memory
from deployments.sleep.cycle import IN_BACKGROUND, SleepCycle
from deployments.sleep.ledger import Claim
from deployments.sleep.neighbours import Neighbours
from deployments.sleep.node_ledger import device_files, open_node_ledger
from deployments.sleep.suspension import Suspension, suspension_of
from deployments.speech.interfaces import Transcriber

logger = logging.getLogger(__name__)

Publish = Callable[[ReplicaReport], Awaitable[None]]
Runtime = Engine | Scorer | Embedder | TextClassifier | Transcriber
Spec = TypeVar("Spec", bound=ModelSpec)
Model = TypeVar("Model", bound=AnyModel)
Info = TypeVar("Info", bound=ModelInfo)

_REPORT_PERIOD_S = 0.5  # while something changes
_HEARTBEAT_S = 2.0
_EXIT_DELAY_S = 1.0  # for the failed health check to reach the controller's log
_LATENCY_WINDOW_S = 10.0
_HUB_PAUSE_S = 5.0  # between rounds of `load_retries`


class Replica(ABC, Generic[Spec, Model, Info]):
    """Ray Serve sends no request until the constructor has returned."""

    info: Info
    _model: Model | None = None  # None while a backend that cannot be suspended sleeps
    _runtime: Runtime | None = None
    _suspension: Suspension | None = None
    _mapped_files: MappedFiles | None = None

    async def __init__(  # type: ignore[misc]
        self,
        name: str,
        spec: Spec,
        shares: Sequence[Share],
        publish: Publish,
        version: str = "",
        claim: Claim | None = None,
        pin: Pin | None = None,
        waits_for_hub: bool = False,
    ) -> None:
        """`version` names the weights, and `pin` holds every load to them.

        `claim` is for a node whose memory is oversubscribed. With `waits_for_hub`, a load outlasts
        any outage of the hub.
        """
        log_at_once(logging.INFO)  # it logs nothing for a request, so a buffer gains nothing
        self._pin, self._waits_for_hub = pin or Pin(), waits_for_hub
        self.name, self.spec, self.version = name, self._pin.apply(spec), version
        self.worker = serve.get_replica_context().replica_id.unique_id
        self._latencies: deque[tuple[float, float]] = deque(maxlen=1000)  # when, and how long
        ledger = await asyncio.to_thread(open_node_ledger, claim, self.worker) if claim else None
        self._cycle = SleepCycle(self._sleep, self._wake, ledger)
        self._cycle.configure(spec.sleep_after_s, spec.priority)
        await self._cycle.start(lambda: self._load(shares))
        files = await asyncio.to_thread(device_files, self.share)
        self._neighbours = Neighbours(files, self._hold_background)
        await publish(self._report())
        self._reporting = asyncio.create_task(self._keep_reporting(publish))

    @abstractmethod
    async def start(self, model: Model, spec: Spec) -> Runtime:
        """Take what the backend loaded, warm it up, and set `info`."""

    def stop(self) -> None:
        """Drop whatever `start` kept of the model, so that its memory can be freed."""

    @asynccontextmanager
    async def awake(self) -> AsyncIterator[Model]:
        """Holds the replica awake for one request, and wakes it first if need be."""
        asked_s, last_wake_s = time.monotonic(), self._cycle.wake_s
        async with self._cycle.awake():
            if self._cycle.wake_s != last_wake_s:  # it woke meanwhile
                current_stopwatch().wake_s += time.monotonic() - asked_s
            assert self._model is not None
            self._check_weights()
            with self._neighbours.serving(IN_BACKGROUND.get()):
                yield self._model

    async def in_background(self, method: str, *args: Any) -> Any:
        """Any method, as background work. It raises Yielded to be sent later, or elsewhere."""
        async with self._cycle.background(replica_places(self.share.max_concurrency)):
            return await getattr(self, method)(*args)

    async def timed(self, method: str, *args: Any) -> Timed:
        """A method as the ingress calls it: its result comes with where its time went."""
        STOPWATCH.set(watch := Stopwatch())
        started_s = time.monotonic()
        result = await getattr(self, method)(*args)
        watch.compute_s = time.monotonic() - started_s - watch.wake_s - watch.queue_s
        return Timed(result, watch)

    async def reconfigure(self, user_config: Mapping[str, object]) -> None:
        """Takes the settings that need no load."""
        self.spec = self._pin.apply(cast(Spec, self.spec.model_validate(user_config["spec"])))
        self._cycle.configure(self.spec.sleep_after_s, self.spec.priority)

    async def describe(self) -> Info:
        return self.info

    async def check_health(self) -> None:
        try:
            self._cycle.check_health()
            self._check_weights()
            if self._runtime:
                self._runtime.check_health()
        except Exception:
            # Serve would drain this replica, and its requests would wait on an engine that will
            # never answer. Once the process is gone, the ingress moves them.
            asyncio.get_running_loop().call_later(_EXIT_DELAY_S, os._exit, 1)
            raise

    async def record_replica_metadata(self) -> dict[str, str]:
        """Serve's hook. By this, `/health` tells the replicas of an old version from the new."""
        return {"version": self.version}

    async def record_routing_stats(self) -> dict[str, object]:
        return {"asleep": self._cycle.phase != "awake", "crowded": not self._cycle.has_room}

    async def record_autoscaling_stats(self) -> dict[str, float]:
        since_s = time.monotonic() - _LATENCY_WINDOW_S
        recent = [seconds for at_s, seconds in self._latencies if at_s > since_s]
        return {
            "latency_ms": 1000 * p90(recent),
            "kv_pressure": self._kv_pressure(),
            "waking": float(self._cycle.waiting > 0),
        }

    def record_latency(self, started_s: float) -> None:
        if not IN_BACKGROUND.get():
            now_s = time.monotonic()
            self._latencies.append((now_s, now_s - started_s))

    def __del__(self) -> None:
        if self._runtime:
            self._runtime.close()

    async def _load(self, shares: Sequence[Share]) -> None:
        while True:
            try:
                loaded = await asyncio.to_thread(self._load_pinned, shares)
                break
            except LoadError as error:
                if not (error.transient and self._waits_for_hub):
                    logger.error("The model cannot load: %s", error)
                    raise
                logger.warning("%s. Waiting for the hub", error)
            await asyncio.sleep(_HUB_PAUSE_S)
        reason = loaded.fallback_reason or getattr(self, "info", ModelInfo()).fallback_reason
        self.share, self._model = loaded.share, cast(Model, loaded.model)
        self._runtime = await self.start(self._model, self.spec)
        self.info = replace(self.info, backend=loaded.share.backend, fallback_reason=reason)

    def _load_pinned(self, shares: Sequence[Share]) -> Loaded[AnyModel]:
        spec: ModelSpec = self.spec
        with self._pin.checking(spec):
            loaded = load_model(spec, shares)
            self._mapped_files = MappedFiles(spec) if self._pin.files else None
        return loaded

    def _hold_background(self, is_held: bool) -> None:
        if self._runtime:
            self._runtime.hold_background(is_held)

    def _check_weights(self) -> None:
        try:
            if self._mapped_files:
                self._mapped_files.check()
        except LoadError as error:
            logger.error("%s", error)
            raise Unavailable(f"the files of model '{self.name}' have changed") from None

    async def _sleep(self) -> None:
        assert self._model
        try:
            self._suspension = self._suspension or suspension_of(self._model, self.share)
            if self._suspension:
                await asyncio.to_thread(self._suspension.sleep)
        except OSError as error:
            logger.warning("The weights cannot be set aside, so a wake will load them: %s", error)
            self._suspension = None
        if not self._suspension and (runtime := self._runtime):
            self._model = self._runtime = self._mapped_files = None
            self.stop()
            await asyncio.to_thread(runtime.close)
            del runtime
            gc.unfreeze()  # Serve exempts all that exists at start-up from collection
        await asyncio.to_thread(return_freed_memory)

    async def _wake(self) -> None:
        if self._suspension:
            await asyncio.to_thread(self._suspension.wake)
        else:
            await self._load([self.share])

    def _activity(self) -> Activity:
        activity = self._runtime.activity() if self._runtime else Activity()
        waiting, is_asleep = activity.waiting + self._cycle.waiting, self._cycle.phase != "awake"
        return replace(activity, waiting=waiting, asleep=int(is_asleep))

    def _kv_pressure(self) -> float:
        """The part of the KV budget in live use; 1 while requests wait beside free slots."""
        activity = self._runtime.activity() if self._runtime else Activity()
        live_tokens = activity.kv_used_tokens - activity.kv_background_tokens
        used = live_tokens / max(1, self.share.kv_tokens)
        is_short = activity.waiting and activity.running < self.share.max_concurrency and used > 0.5
        return max(used, 1.0) if is_short else used

    def _report(self) -> ReplicaReport:
        info = replace(self.info, wake_s=self._cycle.wake_s)
        if self._suspension and self._suspension.lost:
            reasons = filter(None, (info.kernels_reason, self._suspension.lost))
            info = replace(info, kernels_reason="; ".join(reasons))
        memory_percent = round(psutil.virtual_memory().percent)
        return ReplicaReport(self.name, self.worker, self._activity(), info, memory_percent)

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
