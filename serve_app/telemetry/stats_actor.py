"""The one named actor on which a fleet's processes post what they know.

Replicas post their activity, the ingress its counts and the plan, and the policy its decisions.
Reading it gives whole-model figures and wakes no model. Serving never depends on it.
"""

import asyncio
import logging
import statistics
import time
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from deployments.errors import Unavailable
from deployments.protocol.messages import Activity, ReplicaReport, p90
from deployments.protocol.model_info import ModelInfo, TextInfo
from serve_app.planning.plan import Plan

logger = logging.getLogger(__name__)

# The actor is detached, so it outlives an upgrade, and it unpickles its arguments by module path.
# Raise this when its methods or their types change: the old actor is then left to exit by itself.
_INTERFACE = 8
_SILENCE_S = 5  # a replica that has not posted for this long is taken to be gone
_RATE_WINDOW_S = 10
_LATENCY_WINDOW_S = 60
_ABANDONED_S = 900  # without an ingress for this long, the application has been deleted
_CALL_TIMEOUT_S = 10

BOUNDARIES_S = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300]


@dataclass
class Counts:
    """What one ingress has seen of one model since it last posted."""

    totals: Counter[str] = field(default_factory=Counter)
    by_client: Counter[tuple[str, str]] = field(default_factory=Counter)  # client, counter
    observations_s: dict[str, list[float]] = field(default_factory=dict)  # by histogram
    in_flight: int = 0
    parent: str | None = None  # an adapter's base model, whose totals and rates include these


class RouteKey(NamedTuple):
    route: str
    model: str  # that answered, or "" if none did
    client: str
    counter: str


RouteCounts = Counter[RouteKey]
"""Of requests that named a route. Their models' own counts include them too."""


@dataclass
class Histogram:
    """`counts` has an entry for each of `BOUNDARIES_S`, and one for all beyond."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDARIES_S) + 1))
    sum_s: float = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDARIES_S, seconds)] += 1
        self.sum_s += seconds


@dataclass(frozen=True)
class ClientLoad:
    in_flight: int = 0
    tokens: int = 0  # since the last exchange
    reserved_tokens: int = 0  # for its requests in flight


@dataclass(frozen=True)
class Scaling:
    deployment: str
    replicas: int
    reason: str
    at: float  # seconds since the epoch


@dataclass(frozen=True)
class ModelStatus:
    """A whole model: all its replicas, through all ingresses."""

    info: ModelInfo  # the latest, which outlives a scale to zero
    reporting: int  # replicas
    activity: Activity
    in_flight: int


@dataclass(frozen=True)
class ModelView(ModelStatus):
    """With its counts and latencies."""

    totals: Counter[str]
    cache_size: int
    memory_percent: float
    requests_per_s: float
    tokens_per_s: float
    latency_p50_ms: float | None
    latency_p90_ms: float | None
    last_scaling: Scaling | None
    by_client: Counter[tuple[str, str]] = field(default_factory=Counter)
    histograms: Mapping[str, Histogram] = field(default_factory=dict)


class StatsActor:
    def __init__(self) -> None:
        self._plan: Plan | None = None
        self._planned_at = 0.0
        self._posted_s = time.monotonic()
        self._reports: dict[str, tuple[float, ReplicaReport]] = {}  # by worker
        self._infos: dict[str, ModelInfo] = {}
        self._totals: dict[str, Counter[str]] = defaultdict(Counter)
        self._by_client: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
        self._route_counts: RouteCounts = Counter()
        self._histograms: dict[str, dict[str, Histogram]] = defaultdict(dict)
        self._client_loads: dict[str, tuple[float, Mapping[str, ClientLoad]]] = {}  # by ingress
        self._unheard_tokens: dict[str, Counter[str]] = defaultdict(Counter)  # by ingress
        self._recent: dict[str, deque[tuple[float, str, Counts]]] = defaultdict(deque)
        self._scalings: dict[str, Scaling] = {}
        self._latest_scalings: deque[Scaling] = deque(maxlen=20)  # newest first
        self._watch = asyncio.get_event_loop().create_task(self._exit_when_abandoned())

    async def get_plan(self) -> Plan | None:
        return self._plan

    async def post_plan(self, plan: Plan, planned_at: float) -> None:
        if planned_at > self._planned_at:  # an ingress that is draining has an older one
            self._plan, self._planned_at = plan, planned_at

    async def post_counts(
        self, ingress: str, counts: Mapping[str, Counts], route_counts: RouteCounts
    ) -> tuple[float, dict[str, ModelStatus]]:
        """Returns when its plan was made, which may be stale, and the status of those models."""
        self._posted_s = now_s = time.monotonic()
        self._route_counts.update(route_counts)
        for model, new in counts.items():
            self._totals[model].update(new.totals)
            self._by_client[model].update(new.by_client)
            for name, observations_s in new.observations_s.items():
                histogram = self._histograms[model].setdefault(name, Histogram())
                for seconds in observations_s:
                    histogram.add(seconds)
            if new.parent:
                self._totals[new.parent].update(new.totals)
            recent = self._recent[new.parent or model]
            recent.append((now_s, ingress, new))
            while recent[0][0] < now_s - _LATENCY_WINDOW_S:
                recent.popleft()
        self._reports = {w: r for w, r in self._reports.items() if r[0] > now_s - _SILENCE_S}
        return self._planned_at, {m: self._status(m) for m, new in counts.items() if not new.parent}

    async def exchange_client_loads(
        self, ingress: str, loads: Mapping[str, ClientLoad]
    ) -> dict[str, ClientLoad]:
        """Take one ingress's load from each client, and return that of all the others."""
        now_s = time.monotonic()
        in_flight: Counter[str] = Counter()
        reserved: Counter[str] = Counter()
        for other, (at_s, theirs) in list(self._client_loads.items()):
            if at_s < now_s - _SILENCE_S:
                del self._client_loads[other]
                self._unheard_tokens.pop(other, None)
            elif other != ingress:
                in_flight.update({name: load.in_flight for name, load in theirs.items()})
                reserved.update({name: load.reserved_tokens for name, load in theirs.items()})
                self._unheard_tokens[other].update({n: load.tokens for n, load in loads.items()})
        self._client_loads[ingress] = now_s, loads
        tokens = self._unheard_tokens.pop(ingress, Counter())
        return {name: ClientLoad(in_flight[name], tokens[name], reserved[name]) for name in loads}

    async def post_report(self, report: ReplicaReport) -> None:
        self._reports[report.worker] = time.monotonic(), report
        self._infos[report.model] = report.info

    async def record_scaling(self, deployment: str, replicas: int, reason: str) -> None:
        self._scalings[deployment] = Scaling(deployment, replicas, reason, time.time())
        self._latest_scalings.appendleft(self._scalings[deployment])

    async def latest_scalings(self) -> list[Scaling]:
        return list(self._latest_scalings)

    async def route_counts(self) -> RouteCounts:
        return self._route_counts

    async def views(self, models: Sequence[str]) -> list[ModelView]:
        return [self._view(model) for model in models]

    def _reports_of(self, model: str) -> list[ReplicaReport]:
        return [report for _, report in self._reports.values() if report.model == model]

    def _status(self, model: str) -> ModelStatus:
        reports, since_s = self._reports_of(model), time.monotonic() - _RATE_WINDOW_S
        activity: Counter[str] = Counter()
        for report in reports:
            activity.update(asdict(report.activity))
        own = (posted for posted in self._recent[model] if not posted[2].parent)
        latest = {name: each for at_s, name, each in own if at_s > since_s}
        in_flight = sum(counts.in_flight for counts in latest.values())
        info = self._infos.get(model, ModelInfo())
        return ModelStatus(info, len(reports), Activity(**activity), in_flight)

    def _view(self, model: str) -> ModelView:
        reports, since_s = self._reports_of(model), time.monotonic() - _RATE_WINDOW_S
        rates: Counter[str] = Counter()
        latencies_ms = []
        for at_s, _, counts in self._recent[model]:
            firsts_s = counts.observations_s.get("first_token_seconds", ())
            latencies_ms += [1000 * seconds for seconds in firsts_s]
            if at_s > since_s:
                rates.update(counts.totals)
        return ModelView(
            **vars(self._status(model)),
            totals=self._totals[model],
            cache_size=sum(r.info.cache_size or 0 for r in reports if isinstance(r.info, TextInfo)),
            memory_percent=max((report.memory_percent for report in reports), default=0),
            requests_per_s=rates["requests"] / _RATE_WINDOW_S,
            tokens_per_s=rates["generated_tokens"] / _RATE_WINDOW_S,
            latency_p50_ms=statistics.median(latencies_ms) if latencies_ms else None,
            latency_p90_ms=p90(latencies_ms) if latencies_ms else None,
            last_scaling=self._scalings.get(model),
            by_client=self._by_client[model],
            histograms=self._histograms[model],
        )

    async def _exit_when_abandoned(self) -> None:
        while True:
            await asyncio.sleep(_ABANDONED_S)
            if time.monotonic() - self._posted_s > _ABANDONED_S:
                ray.kill(ray.get_runtime_context().current_actor)


# Once, because each `ray.remote` makes a class that Ray then keeps for ever.
_REMOTE_CLASS = ray.remote(StatsActor)


def find_stats_actor(app_name: str) -> Any:
    """The stats actor's handle. Starts it if need be, and can block briefly."""
    options = _REMOTE_CLASS.options(
        name=f"stats-{_INTERFACE}:{app_name}",
        namespace="fleetserve",
        get_if_exists=True,
        lifetime="detached",
        num_cpus=0,
        resources={"node:__internal_head__": 0.001},  # so that no worker node is kept up for it
        max_restarts=-1,
        enable_task_events=False,  # or Ray's GCS keeps a record of each of the last 100,000 calls
    )
    return options.remote()


class StatsClient:
    """Calls the stats actor from inside a replica, without ever blocking its event loop."""

    def __init__(self) -> None:
        self._stats: Any = None

    async def call(self, method: str, *args: Any) -> Any:
        try:
            async with asyncio.timeout(_CALL_TIMEOUT_S):
                if self._stats is None:
                    app_name = serve.get_replica_context().app_name
                    self._stats = await asyncio.to_thread(find_stats_actor, app_name)
                return await getattr(self._stats, method).remote(*args)
        except (RayError, RayServeException, TimeoutError, ValueError) as error:
            logger.warning("The stats actor did not answer: %s", type(error).__name__)
            self._stats = None
            raise Unavailable("the fleet's figures are not available just now") from error

    async def post_report(self, report: ReplicaReport) -> None:
        with suppress(Unavailable):
            await self.call("post_report", report)
