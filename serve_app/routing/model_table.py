"""The ingress's view of the whole fleet: which model a request means, and how each is doing.

A deploy changes it in place. `config`, `plan`, `specs` and `models` are then bound anew.
"""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import PurePath

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from deployments.errors import AdapterRefused, InvalidRequest, Unavailable, UnknownModel
from deployments.protocol.kinds import KINDS, kinds_of
from deployments.protocol.specs import Kind, ModelSpec
from serve_app import ray_private
from serve_app.deploying import kuberay
from serve_app.deploying.table import FleetTable, ModelVersion
from serve_app.routing.adapters import AdapterModel, Adapters
from serve_app.routing.clients import Client, Forbidden, current_caller
from serve_app.routing.health import FleetHealth, ModelHealth, hide_paths, read_health
from serve_app.routing.own_view import own_status, own_view
from serve_app.routing.router import Model
from serve_app.telemetry.stats_actor import ModelStatus, ModelView, Scaling, StatsClient

logger = logging.getLogger("ray.serve")

GENERATIVE = kinds_of("generate")
_POST_PERIOD_S = 1.0
# Asking the controller costs tens of milliseconds of CPU.
_STATUS_MAX_AGE_S = 0.5
_QUEUEING_MAX_AGE_S = 3
_QUIET_MAX_AGE_S = 30
_PROBE_WAIT_S = 0.2


class Fleet:
    def __init__(self, table: FleetTable, handles: Mapping[str, DeploymentHandle]) -> None:
        self.started_at = time.time()
        self.is_stopping = False
        self.models: dict[str, Model] = {}
        self._handles = dict(handles)
        self._aliases: dict[str, str] = {}
        self.adapters = Adapters()
        self._warming: set[str] = set()  # added by a deploy, and not yet able to serve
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
                self.models[name] = Model(name, table.config.models[name], plan, handle)
        for removed in before.values():
            removed.close()
        self._route_to({n: table.replaced.get(n) or table.serving(n, None) for n in self.models})

    def visible(self) -> dict[str, ModelSpec]:
        """The models that the current request's client may know of."""
        caller = current_caller()
        return {name: spec for name, spec in self.specs.items() if caller.may_see(name, spec)}

    def visible_adapters(self) -> dict[str, AdapterModel]:
        caller = current_caller()
        return {n: each for n, each in self.adapters.served.items() if caller.may_see(n)}

    def shown(self) -> dict[str, str]:
        """The client's models, with its adapters of other models. Each gives whose state it has."""
        own = self.visible()
        others = {n: each.deployment for n, each in self.visible_adapters().items()}
        return {name: name for name in own} | {n: d for n, d in others.items() if d not in own}

    def spec_of(self, name: str) -> ModelSpec:
        return self.specs[name] if name in self.specs else self.adapters.served[name].spec

    def find(self, name: str | None, kinds: Sequence[Kind]) -> Model:
        """The model that `resolve` names, if the client may use it."""
        name, client = self.resolve(name, kinds), current_caller().client
        if not client.may_use(name, self.spec_of(name)):
            raise _forbidden(client)
        if name not in self.specs:
            return self.adapters.served[name]
        if name not in self.models:
            raise Unavailable(f"model '{name}' could not be loaded")
        return self.models[name]

    def resolve(self, name: str | None, kinds: Sequence[Kind]) -> str:
        """The model with that name, alias or source; without one, the first kind's default.

        A client's own models come first, and no error names another.
        """
        caller = current_caller()
        if not name:
            meant = {n: spec for n, spec in self.specs.items() if spec.kind in kinds}
            if not any(caller.client.may_use(n, spec) for n, spec in meant.items()):
                adapters = self.visible_adapters().items()
                meant |= {n: each.spec for n, each in adapters if each.base.spec.kind in kinds}
        elif (owner := self._aliases.get(name, name)) in self.specs:
            meant = {owner: self.specs[owner]}
        elif name in self.adapters.served:
            meant = {name: self.adapters.served[name].spec}
        else:
            meant = {n: spec for n, spec in self.specs.items() if public_source(spec) == name}
        if not meant:
            for fault in self.adapters.faults:
                if fault.name == name and caller.may_see(name):
                    raise AdapterRefused.because(name, hide_paths(fault.cause))
            message = "unknown model" if name else f"this fleet has no {kinds[0]} model"
            if name and caller.is_known:
                message += f" '{name[:100]}'; the models are: {', '.join(self.visible())}"
                if count := len(self.visible_adapters()):
                    message += f", and {count} adapters that /v1/models lists"
            raise UnknownModel(message, "model", "model_not_found")
        own = {n: spec for n, spec in meant.items() if caller.client.may_use(n, spec)}
        if not (own or caller.is_admin):
            raise _forbidden(caller.client)
        name = self._first_of(kinds, own) or next(iter(own or meant))
        if (kind := meant[name].kind) not in kinds:
            raise InvalidRequest(
                f"model '{name}' is of kind {kind}: use {KINDS[kind].routes}", "model"
            )
        return name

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
        await self._post_counts()  # so that a client sees its own requests
        views, caller = await self._stats.call("views", names), current_caller()
        if caller.is_admin:
            return views
        uptime_s = max(1, time.time() - self.started_at)
        return [
            own_view(view, caller.client.name, self._own_in_flight(name), uptime_s)
            for name, view in zip(names, views, strict=True)
        ]

    async def latest_scalings(self) -> list[Scaling]:
        with suppress(Unavailable):
            return await self._stats.call("latest_scalings")
        return []

    def stop_admitting(self) -> None:
        self.is_stopping = True
        for model in self.models.values():
            model.stop_admitting()

    def abort(self) -> None:
        for model in self.models.values():
            model.abort("the server is stopping")

    def count_in_flight(self) -> int:
        return sum(model.in_flight for model in self.models.values())

    def _own_in_flight(self, name: str) -> int:
        model = self.models.get(name)
        return model.admission.in_flight_by_client[current_caller().client.name] if model else 0

    def _first_of(self, kinds: Sequence[Kind], specs: Mapping[str, ModelSpec]) -> str | None:
        """A model that was added becomes its kind's default only once it is warm."""
        names = (name for kind in kinds for name, spec in specs.items() if spec.kind == kind)
        return min(names, key=lambda name: name in self._warming, default=None)

    def _route_to(self, serving: Mapping[str, ModelVersion]) -> None:
        self.specs = {
            name: serving[name].spec if name in serving else spec
            for name, spec in self.config.models.items()
        }
        for name, version in serving.items():
            self.models[name].update(version.spec, version.plan, self.config.start_wait_s)
        self.adapters.configure(self.models, self.config.models)
        # An alias that moves to a new model stays with the old one until that is warm.
        self._aliases = {
            alias: before if name in self._warming and before in self.models else name
            for name, spec in self.config.models.items()
            for alias in spec.aliases
            for before in [self._aliases.get(alias, name)]
        }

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
                await asyncio.wait_for(self._post_counts(), _POST_PERIOD_S)
        self._health, self._read_s = health, time.monotonic()
        if health.table is self.table:
            self._warming -= {name for name, state in health.models.items() if state.can_serve}
            self._route_to(health.serving)
            for name, model in self.models.items():
                model.replicas = health.models[name].replicas
                if health.models[name].error and not model.replicas:
                    model.give_up()
            await self._leave_out_failed(health)

    async def _leave_out_failed(self, health: FleetHealth) -> None:
        failed = [name for name, state in health.models.items() if state.is_given_up]
        if failed and kuberay.is_in_use() and any(s.can_serve for s in health.models.values()):
            app_name, deploy_id = self._context.app_name, health.table.deploy_id
            try:
                await asyncio.to_thread(kuberay.leave_out, app_name, deploy_id, failed)
            except (RayError, RayServeException, *ray_private.CHANGED):
                logger.warning("Cannot leave out %s, so KubeRay will wait", failed, exc_info=True)

    async def _post_counts(self) -> None:
        counts = {name: model.meter.take(model.in_flight) for name, model in self.models.items()}
        counts |= self.adapters.take_counts()
        ingress = self._context.replica_id.unique_id
        planned_at, self._statuses = await self._stats.call("post_counts", ingress, counts)
        if planned_at < self.table.planned_at:
            await self._stats.call("post_plan", self.plan, self.table.planned_at)

    async def _keep_posting(self) -> None:
        while True:
            with suppress(Unavailable):
                await self._post_counts()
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
        """Whether it has a queue, whose bound depends on a replica count that may be outdated."""
        is_queueing = model.in_flight > model.plan.share.max_concurrency * min(1, model.replicas)
        return is_queueing and self._health_age_s > _QUEUEING_MAX_AGE_S


def _forbidden(client: Client) -> Forbidden:
    allowed = ", ".join(client.limits.models or ()) or "none"
    return Forbidden(f"this key may not use that model; its models are: {allowed}")


def _log_failure(reading: asyncio.Task[None]) -> None:
    """Routing goes on with the last reading."""
    error = None if reading.cancelled() else reading.exception()
    if isinstance(error, Unavailable):
        logger.warning("Cannot read the models' health: %s", error)
    elif error:
        logger.error("Reading the models' health failed", exc_info=error)


def public_source(spec: ModelSpec) -> str:
    is_local = spec.source.startswith(("/", "~", "."))
    return PurePath(spec.source).name if is_local else spec.source
