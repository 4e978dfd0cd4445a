"""The application-level autoscaling policy: `arbitration.decide`, run inside Serve's controller.

    autoscaling_policy: {policy_function: serve_app.policy:FleetPolicy}

Its `policy_kwargs` are the keys of `demand.Timing`. The plan comes in, and the reasons go out,
through the stats actor, on a thread: the controller's loop must never wait.
"""

import logging
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import ray
from ray.serve.config import AutoscalingContext

from serve_app.autoscaling.arbitration import decide
from serve_app.autoscaling.demand import LoadSample, ScalingLimits, Timing
from serve_app.autoscaling.memory import PolicyMemory, memory_of
from serve_app.autoscaling.reported_load import ReportedLoad, from_metrics
from serve_app.config import INGRESS
from serve_app.http.heap import keep_heap_trimmed
from serve_app.planning.plan import Plan
from serve_app.ray_private import replica_pids
from serve_app.telemetry.stats_actor import find_stats_actor

logger = logging.getLogger("ray.serve")

_DECIDE_EVERY_S = 1.0  # Serve calls ten times as often
_STATS_TIMEOUT_S = 10.0
_NO_DELAYS = {"upscale_delay_s": 0, "downscale_delay_s": 0, "downscale_to_zero_delay_s": 0}

Change = tuple[str, int, str]  # deployment, replicas, reason


@dataclass(frozen=True)
class ClusterNews:
    plan: Plan | None = None  # until it is known, deployments scale without regard to each other
    unplaced: Mapping[str, int] = field(default_factory=dict)
    placed: Mapping[str, int] = field(default_factory=dict)  # counted only while any is unplaced


class FleetPolicy:
    def __init__(self, **timing: float) -> None:
        self._timing = Timing(**timing)
        self._targets: dict[str, int] = {}
        self._decided_at = 0.0
        self._news: ClusterNews | None = None
        self._unsent: list[Change] = []
        self._thread = ThreadPoolExecutor(1, "fleet-policy")
        self._exchange: Future[ClusterNews] | None = None

    def __call__(
        self, contexts: Mapping[Any, AutoscalingContext]
    ) -> tuple[dict[Any, int], dict[Any, dict[str, Any]]]:
        by_name = {context.deployment_name: context for context in contexts.values()}
        for context in by_name.values():
            # Serve applies this config's delays to what is returned. They are meant for its own
            # policy, and would keep a GPU for a minute from the model that it was given to.
            assert context.config is not None
            context.config = context.config.model_copy(update=_NO_DELAYS)
        loads = _count_only_live(by_name)
        if first := next(iter(by_name.values()), None):
            now = first.current_time or 0.0
            if abs(now - self._decided_at) >= _DECIDE_EVERY_S:
                self._decided_at = now
                memory = memory_of(first.app_name or "", now)
                self._news = self._news or ClusterNews(memory.plan)
                changes = self._decide(by_name, loads, self._news, memory, now)
                self._news = self.trade_news(first.app_name or "", changes)
                memory.plan = self._news.plan
        targets = {
            key: self._targets.get(context.deployment_name, context.target_num_replicas)
            for key, context in contexts.items()
        }
        return targets, {}

    def trade_news(self, app_name: str, changes: list[Change]) -> ClusterNews:
        """Send `changes` on their way, and return the latest news that has arrived."""
        self._unsent += changes
        news = self._news or ClusterNews()
        if self._exchange is not None:
            if not self._exchange.done():
                return news
            if error := self._exchange.exception():
                logger.warning("The fleet's policy cannot reach its stats actor: %r", error)
                _stats_actor.cache_clear()
            else:
                news = self._exchange.result()
        self._exchange = self._thread.submit(_exchange, app_name, self._unsent)
        self._unsent = []
        return news

    def _decide(
        self,
        contexts: Mapping[str, AutoscalingContext],
        loads: Mapping[str, ReportedLoad],
        news: ClusterNews,
        memory: PolicyMemory,
        now: float,
    ) -> list[Change]:
        limits = {name: _limits(context, news.plan) for name, context in contexts.items()}
        samples = {n: _sample(context, loads.get(n), news) for n, context in contexts.items()}
        histories = {  # what was learnt under another max_concurrency no longer applies
            name: history
            for name, history in memory.histories.items()
            if name in limits and limits[name].target_load == memory.limits[name].target_load
        }
        decisions, memory.histories = decide(
            limits, _capacity(news.plan), samples, histories, now, self._timing
        )
        memory.limits = limits
        # Compared with its own last word, because Serve wakes a model without asking.
        changes = [
            (name, decision.replicas, decision.reason)
            for name, decision in decisions.items()
            if decision.replicas != self._targets.get(name, samples[name].target)
        ]
        self._targets = {name: decision.replicas for name, decision in decisions.items()}
        return changes


def _count_only_live(contexts: Mapping[str, AutoscalingContext]) -> dict[str, ReportedLoad]:
    """Corrects Serve's counts, on which it would start a first replica whatever the policy says."""
    if not (ingress := contexts.get(INGRESS)):
        return {}
    loads = from_metrics(ingress.aggregated_metrics or {})
    for name in loads.keys() & contexts.keys():
        contexts[name].total_num_requests = min(contexts[name].total_num_requests, loads[name].live)
    if loads:  # a batch's lines are no HTTP requests, so they may not be in the ingress's count
        live, background = map(sum, zip(*loads.values(), strict=True))
        total = ingress.total_num_requests
        ingress.total_num_requests = min(total, max(live, total - background))
    return loads


@cache
def _stats_actor(app_name: str) -> Any:
    """Kept, so that the controller does not ask Ray's GCS for it and build it every second."""
    return find_stats_actor(app_name)


def _exchange(app_name: str, changes: list[Change]) -> ClusterNews:
    keep_heap_trimmed()  # the controller's
    stats = _stats_actor(app_name)
    calls = [stats.record_scaling.remote(*change) for change in changes]
    plan = ray.get([stats.get_plan.remote(), *calls], timeout=_STATS_TIMEOUT_S)[0]
    # A policy's context does not tell a replica that is loading from one that has no place.
    pending = replica_pids(app_name, "PENDING_CREATION")
    # One with a process has its place, and stays pending while it imports its code.
    unplaced = Counter(name for name, pid in pending if not pid)
    replicas = pending + replica_pids(app_name, "ALIVE") if unplaced else []
    return ClusterNews(plan, unplaced, Counter(name for name, pid in replicas if pid))


def _capacity(plan: Plan | None) -> dict[str, float]:
    if plan is None:
        return {}
    gpus = {name: float(sum(pool.gpus_per_node)) for name, pool in plan.pools.items()}
    return gpus | {"cpus": plan.cpus, "ram_gib": plan.ram_bytes / (1 << 30)}


def _limits(context: AutoscalingContext, plan: Plan | None) -> ScalingLimits:
    model = plan.models.get(context.deployment_name) if plan else None
    takes = {}
    if model:
        takes = {model.pool or "": model.num_gpus, "cpus": model.num_cpus}
        takes["ram_gib"] = model.ram_bytes / (1 << 30)
    elif plan:
        takes = {"cpus": plan.ingress.num_cpus}
    assert context.config is not None
    return ScalingLimits(
        min_replicas=context.capacity_adjusted_min_replicas,
        max_replicas=context.capacity_adjusted_max_replicas,
        target_load=context.config.target_ongoing_requests,
        # Every model needs the ingress, so it outranks them all.
        priority=model.priority if model else 1 << 62,
        latency_target_ms=model.latency_target_ms if model else None,
        takes={resource: amount for resource, amount in takes.items() if amount},
        takes_turns=bool(model and model.claim),
    )


def _sample(
    context: AutoscalingContext, load: ReportedLoad | None, news: ClusterNews
) -> LoadSample:
    name, metrics = context.deployment_name, context.aggregated_metrics or {}
    latencies = [latency for latency in metrics.get("latency_ms", {}).values() if latency]
    pressures = metrics.get("kv_pressure", {}).values()
    starting = max(0, context.target_num_replicas - context.current_num_replicas)
    model = news.plan.models.get(name) if news.plan else None
    surge = int(model is not None and model.rollout == "surge")
    return LoadSample(
        target=context.target_num_replicas,
        running=context.current_num_replicas,
        ongoing=context.total_num_requests,
        latency_ms=sum(latencies) / len(latencies) if latencies else 0.0,
        unplaced=min(news.unplaced.get(name, 0), starting + surge),
        draining=max(0, news.placed.get(name, 0) - context.target_num_replicas),
        kv_pressure=sum(pressures) / len(pressures) if pressures else 0.0,
        is_waking=any(metrics.get("waking", {}).values()),
        background=load.background if load else 0.0,
    )
