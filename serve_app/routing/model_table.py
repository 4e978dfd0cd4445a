"""The ingress's view of the whole fleet: its names, and how each model is doing.

A deploy changes it in place. `config`, `plan`, `specs` and `models` are then bound anew.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from deployments.errors import Unavailable
from deployments.protocol.kinds import kinds_of
from serve_app import ray_private
from serve_app.autoscaling.reported_load import as_metrics
from serve_app.deploying import kuberay
from serve_app.deploying.table import FleetTable, ModelVersion
from serve_app.routing.clients import current_caller
from serve_app.routing.health import FleetHealth, ModelHealth, read_health
from serve_app.routing.link import Link
from serve_app.routing.names import Names
from serve_app.routing.own_view import own_status, own_view
from serve_app.routing.router import Model
from serve_app.telemetry.stats_actor import (
    Counts,
    ModelStatus,
    ModelView,
    RouteCounts,
    Scaling,
    StatsClient,
)

logger = logging.getLogger("ray.serve")

GENERATIVE = kinds_of("generate")
_POST_PERIOD_S = 1.0
# Asking the controller costs tens of milliseconds of CPU.
_STATUS_MAX_AGE_S = 0.5
_QUEUEING_MAX_AGE_S = 3
_QUIET_MAX_AGE_S = 30
_PROBE_WAIT_S = 0.2


class Fleet(Names):
    on_counts: Callable[[Mapping[str, Counts], RouteCounts], None] | None = None
    """Hears of each count once, even while the stats actor is away."""

    def __init__(self, table: FleetTable, handles: Mapping[str, DeploymentHandle]) -> None:
        super().__init__()
        self.started_at = time.time()
        self.is_stopping = False
        self._handles = dict(handles)
        self._context = serve.get_replica_context()
        self._stats = StatsClient()
        self._health: FleetHealth | None = None
        self._reading: asyncio.Task[None] | None = None
        self._read_s = 0.0
        self._statuses: dict[str, ModelStatus] = {}
        self.config = table.config
        self.update(table)
        self._posting = asyncio.create_task(self._keep_posting())
        self._watching = asyncio.create_task(self.adapters.keep_watching())

    def update(self, table: FleetTable) -> None:
        """Take a deploy's table. Open requests go on, those of a removed model too."""
        self._warming = {
            name
            for name in table.config.models
            if name in self._warming or name not in self.config.models
        }
        self.table, self.config, self.plan = table, table.config, table.plan
        before, self.models = self.models, {}
        for name, plan in table.plan.models.items():
            if name in before:
                self.models[name] = before.pop(name)
            else:
                handle = self._handles.pop(name, None) or ray_private.handle_for(name)
                self.models[name] = Model(Link(name, table.config.models[name], plan, handle))
        for removed in before.values():
            removed.link.close()
        self._route_to({n: table.replaced.get(n) or table.serving(n, None) for n in self.models})

    async def health(self) -> FleetHealth:
        """From Ray Serve's controller, which is asked at most twice a second."""
        is_stale = self._health_age_s > _STATUS_MAX_AGE_S
        while is_stale or self._health is None or self._health.table is not self.table:
            await asyncio.shield(self._start_reading())
            is_stale = False
        return self._health

    async def known_health(self) -> FleetHealth:
        """From memory, for probes. It is read again meanwhile, so that the next one is current."""
        if self._health is None:
            return await self.health()
        if self._health_age_s > _STATUS_MAX_AGE_S or self._health.table is not self.table:
            reading = self._start_reading()
            if self._max_health_age_s() < _QUIET_MAX_AGE_S:  # it is known to be changing
                await asyncio.wait([reading], timeout=_PROBE_WAIT_S)
        return self._health

    async def healths(self) -> dict[str, ModelHealth]:
        return (await self.health()).models

    def status_of(self, name: str) -> ModelStatus | None:
        """From memory, as of the last second, and as far as the client may know it."""
        status, caller = self._statuses.get(name), current_caller()
        if status is None or caller.is_admin:
            return status
        return own_status(status, self._own_in_flight(name))

    async def views(self, names: Sequence[str]) -> list[ModelView]:
        """Current figures. Those of a client that is no admin count only its own requests."""
        await self.post_counts()  # so that a client sees its own requests
        views, caller = await self._stats.call("views", names), current_caller()
        if caller.is_admin:
            return views
        uptime_s = max(1, time.time() - self.started_at)
        return [
            own_view(view, caller.client.name, self._own_in_flight(name), uptime_s)
            for name, view in zip(names, views, strict=True)
        ]

    async def route_counts(self) -> RouteCounts:
        """Current, and of the routes that the client may know of. An admin gets all clients'."""
        if not (routes := self.visible_routes()):
            return Counter()
        await self.post_counts()
        counts: RouteCounts = await self._stats.call("route_counts")
        caller = current_caller()
        return Counter(
            {
                key: amount
                for key, amount in counts.items()
                if key.route in routes and (caller.is_admin or key.client == caller.client.name)
            }
        )

    async def latest_scalings(self) -> list[Scaling]:
        with suppress(Unavailable):
            return await self._stats.call("latest_scalings")
        return []

    def stop_admitting(self) -> None:
        self.is_stopping = True
        for model in self.models.values():
            model.link.stop_admitting()

    def abort(self) -> None:
        for model in self.models.values():
            model.link.abort("the server is stopping")

    def count_in_flight(self) -> int:
        return sum(model.in_flight for model in self.models.values())

    def autoscaling_stats(self) -> dict[str, float]:
        return as_metrics({name: model.link.reported_load() for name, model in self.models.items()})

    def _own_in_flight(self, name: str) -> int:
        model = self.models.get(name)
        return (
            model.link.admission.in_flight_by_client[current_caller().client.name] if model else 0
        )

    def _route_to(self, serving: Mapping[str, ModelVersion]) -> None:
        self.specs = {
            name: serving[name].spec if name in serving else spec
            for name, spec in self.config.models.items()
        }
        for name, version in serving.items():
            self.models[name].link.update(version.spec, version.plan, self.config.start_wait_s)
        self.adapters.configure(self.models, self.config.models, self.config.routes)
        self.routes.specs = self.config.routes
        self._assign_aliases(self.config.models)

    @property
    def _health_age_s(self) -> float:
        return time.monotonic() - self._read_s

    def _start_reading(self) -> asyncio.Task[None]:
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read_health())
            self._reading.add_done_callback(_log_failure)
        return self._reading

    async def _read_health(self) -> None:
        health = None
        while health is None or health.table is not self.table:  # a deploy may come meanwhile
            health = await asyncio.to_thread(read_health, self._context.app_name, self.table)
        if self._health is None or self._is_unsettled(self._health):
            with suppress(Unavailable, TimeoutError):  # so that a ready model has its ModelInfo
                await asyncio.wait_for(self.post_counts(), _POST_PERIOD_S)
        self._health, self._read_s = health, time.monotonic()
        if health.table is self.table:
            self._warming -= {name for name, state in health.models.items() if state.can_serve}
            self._route_to(health.serving)
            for name, model in self.models.items():
                state, link = health.models[name], model.link
                link.replicas = state.replicas
                link.has_failed = bool(state.error) and not state.replicas
            for model in self.models.values():  # once it is known which others can serve
                model.link.release_waiting()
            await self._leave_out_failed(health)

    async def _leave_out_failed(self, health: FleetHealth) -> None:
        failed = [name for name, state in health.models.items() if state.is_given_up]
        if failed and kuberay.is_in_use() and any(s.can_serve for s in health.models.values()):
            app_name, deploy_id = self._context.app_name, health.table.deploy_id
            try:
                await asyncio.to_thread(kuberay.leave_out, app_name, deploy_id, failed)
            except (RayError, RayServeException, *ray_private.CHANGED):
                logger.warning("Cannot leave out %s, so KubeRay will wait", failed, exc_info=True)

    async def post_counts(self) -> None:
        counts = {name: model.meter.take(model.in_flight) for name, model in self.models.items()}
        counts |= self.adapters.take_counts()
        route_counts = self.routes.take_counts()
        if self.on_counts:
            self.on_counts(counts, route_counts)
        ingress = self._context.replica_id.unique_id
        planned_at, self._statuses = await self._stats.call(
            "post_counts", ingress, counts, route_counts
        )
        if planned_at < self.table.planned_at:
            await self._stats.call("post_plan", self.plan, self.table.planned_at)

    async def _keep_posting(self) -> None:
        while True:
            with suppress(Unavailable):
                await self.post_counts()
            if (
                self._is_changing()
                or any(map(self._has_stale_count, self.models.values()))
                or self._health_age_s > self._max_health_age_s()
            ):
                self._start_reading()
            await asyncio.sleep(_POST_PERIOD_S)

    def _max_health_age_s(self) -> float:
        """Short while the replicas that report to the stats actor differ from the last reading."""
        if self._health is None or self._health.table is not self.table:
            return 0
        states = self._health.models
        is_outdated = self._is_unsettled(self._health) or any(
            name in states and status.reporting != states[name].replicas
            for name, status in self._statuses.items()
        )
        return _QUEUEING_MAX_AGE_S if is_outdated else _QUIET_MAX_AGE_S

    def _is_unsettled(self, health: FleetHealth) -> bool:
        states = health.models.values()
        return health.table is not self.table or any(
            state.status == "starting" or state.is_updating for state in states
        )

    def _is_changing(self) -> bool:
        """Whether routing waits for a new model or a new version to load."""
        if not (self._warming or self.table.replaced or kuberay.is_in_use()):
            return False
        return self._health is None or self._is_unsettled(self._health)

    def _has_stale_count(self, model: Model) -> bool:
        """Whether its count of replicas may be outdated, while requests depend on that.

        It bounds the queue, and says when a waiting request should fall back.
        """
        link = model.link
        is_queueing = model.in_flight > model.plan.share.max_concurrency * min(1, link.replicas)
        is_old = self._health_age_s > _QUEUEING_MAX_AGE_S
        return is_old and (is_queueing or link.has_calls_that_can_leave)


def _log_failure(reading: asyncio.Task[None]) -> None:
    """Routing goes on with the last reading."""
    error = None if reading.cancelled() else reading.exception()
    if isinstance(error, Unavailable):
        logger.warning("Cannot read the models' health: %s", error)
    elif error:
        logger.error("Reading the models' health failed", exc_info=error)
