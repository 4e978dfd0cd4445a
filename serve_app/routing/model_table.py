"""The ingress's view of the whole fleet: which model a request means, and how each is doing."""

import asyncio
import logging
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Literal

from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.errors import InvalidRequest, Unavailable, UnknownModel
from deployments.kinds import KINDS, kinds_of
from deployments.specs import Kind, ModelSpec
from serve_app.config import FleetConfig
from serve_app.planning.plan import Plan
from serve_app.routing.router import Model
from serve_app.telemetry.stats_actor import ModelView, Scaling, StatsClient

logger = logging.getLogger(__name__)

GENERATIVE = kinds_of("generate")
_POST_PERIOD_S = 1.0
# Asking the controller costs tens of milliseconds of CPU.
_STATUS_MAX_AGE_S = 0.5
_QUEUEING_MAX_AGE_S = 3
_IN_USE_MAX_AGE_S = 30


@dataclass(frozen=True)
class ModelHealth:
    """`idle` is a model that may have no replicas, and has none."""

    status: Literal["healthy", "idle", "starting", "failed"]
    replicas: int = 0
    error: str | None = None

    @property
    def ready(self) -> bool:
        return self.status in ("healthy", "idle")


class Fleet:
    def __init__(
        self,
        config: FleetConfig,
        plan: Plan,
        planned_at: float,
        handles: Mapping[str, DeploymentHandle],
    ) -> None:
        self.specs = config.models
        self.plan = plan
        self.dashboard_url = config.dashboard_url
        self.started_at = time.time()
        self.models = {
            name: Model(name, self.specs[name], plan.models[name], handle)
            for name, handle in handles.items()
        }
        self._planned_at = planned_at
        self._context = serve.get_replica_context()
        self._stats = StatsClient()
        self._healths: asyncio.Task[dict[str, ModelHealth]] | None = None
        self._healths_s = 0.0
        self._posting = asyncio.create_task(self._keep_posting())

    def find(self, name: str | None, kinds: Sequence[Kind]) -> Model:
        """The model with that name or source; without one, the first kind's default."""
        if not name:
            defaults = (n for kind in kinds for n, spec in self.specs.items() if spec.kind == kind)
            if (name := next(defaults, None)) is None:
                raise UnknownModel(
                    f"this fleet has no {kinds[0]} model", "model", "model_not_found"
                )
        elif name not in self.specs:
            same = [n for n, spec in self.specs.items() if public_source(spec) == name]
            if not same:
                message = f"unknown model '{name[:100]}'; the models are: {', '.join(self.specs)}"
                raise UnknownModel(message, "model", "model_not_found")
            name = next((n for kind in kinds for n in same if self.specs[n].kind == kind), same[0])
        if (kind := self.specs[name].kind) not in kinds:
            raise InvalidRequest(
                f"model '{name}' is of kind {kind}: use {KINDS[kind].routes}", "model"
            )
        if name not in self.models:
            raise Unavailable(f"model '{name}' could not be loaded")
        return self.models[name]

    async def healths(self) -> dict[str, ModelHealth]:
        """From Ray Serve's controller, which is asked at most twice a second."""
        if self._healths is None or (
            self._healths.done() and time.monotonic() - self._healths_s > _STATUS_MAX_AGE_S
        ):
            self._healths_s = time.monotonic()
            self._healths = asyncio.create_task(asyncio.to_thread(self._read_healths))
        return await asyncio.shield(self._healths)

    async def views(self, names: Sequence[str]) -> list[ModelView]:
        await self._post_counts()  # so that a client sees its own requests
        return await asyncio.gather(*(self._stats.call("view", name) for name in names))

    async def latest_scalings(self) -> list[Scaling]:
        with suppress(Unavailable):
            return await self._stats.call("latest_scalings")
        return []

    def _read_healths(self) -> dict[str, ModelHealth]:
        application = serve.status().applications.get(self._context.app_name)
        deployments: Mapping[str, Any] = application.deployments if application else {}
        healths = {}
        for name in self.specs:
            if name in self.plan.failed:
                healths[name] = ModelHealth("failed", error=hide_paths(self.plan.failed[name]))
                continue
            deployment, model = deployments.get(name), self.models[name]
            model.replicas = deployment.replica_states.get("RUNNING", 0) if deployment else 0
            if model.replicas >= max(1, model.plan.min_replicas):
                healths[name] = ModelHealth("healthy", model.replicas)
            elif deployment and (cause := load_failure(deployment.status, deployment.message)):
                healths[name] = ModelHealth("failed", model.replicas, hide_paths(cause))
            else:
                status: Literal["idle", "starting"] = (
                    "starting" if model.plan.min_replicas else "idle"
                )
                healths[name] = ModelHealth(status, model.replicas)
        return healths

    async def _post_counts(self) -> None:
        counts = {name: model.meter.take(model.in_flight) for name, model in self.models.items()}
        ingress = self._context.replica_id.unique_id
        if await self._stats.call("post_counts", ingress, counts) < self._planned_at:
            await self._stats.call("post_plan", self.plan, self._planned_at)

    async def _keep_posting(self) -> None:
        while True:
            with suppress(Unavailable):
                await self._post_counts()
            if any(map(self._needs_a_look, self.models.values())):
                with suppress(Exception):  # admission then goes on with the counts that it has
                    for name, health in (await self.healths()).items():
                        if health.error and not health.replicas and name in self.models:
                            self.models[name].give_up()
            await asyncio.sleep(_POST_PERIOD_S)

    def _needs_a_look(self, model: Model) -> bool:
        """Whether its requests depend on a count of replicas that may have changed."""
        is_queueing = model.in_flight > model.plan.share.max_concurrency * min(1, model.replicas)
        max_age_s = _QUEUEING_MAX_AGE_S if is_queueing else _IN_USE_MAX_AGE_S
        return model.in_flight > 0 and time.monotonic() - self._healths_s > max_age_s


def load_failure(status: str, message: str) -> str | None:
    """Why a deployment cannot start, from Ray Serve's status and its message with a traceback."""
    if causes := re.findall(r"^[\w.]*LoadError: (.*)", message, re.MULTILINE):
        return causes[-1]
    # A replica that dies during a deploy gives this status too, but Ray replaces that one.
    if status == "DEPLOY_FAILED" and "failed to start" in message:
        return message.strip().splitlines()[-1]
    return None


def hide_paths(text: str) -> str:
    """Clients learn a file's name, and never its folder."""
    return re.sub(r"(?<![\w./:])/(?:[^\s/'\"]+/)+", "", text)


def public_source(spec: ModelSpec) -> str:
    is_local = spec.source.startswith(("/", "~", "."))
    return PurePath(spec.source).name if is_local else spec.source
