"""How each model is doing, from Ray Serve's controller. It describes what really serves."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from deployments.errors import Unavailable
from serve_app import ray_private
from serve_app.config import INGRESS
from serve_app.deploying.statuses import is_updating, last_error, load_failure
from serve_app.deploying.table import FleetTable, ModelVersion
from serve_app.ray_private import DeploymentState

logger = logging.getLogger("ray.serve")


@dataclass(frozen=True)
class ModelHealth:
    """`idle` is a model that may have no replicas, and has none."""

    status: Literal["healthy", "idle", "starting", "failed"]
    replicas: int = 0
    error: str | None = None
    is_updating: bool = False  # a deploy is still changing it
    is_given_up: bool = False  # Ray has stopped trying to load it
    update_error: str | None = None  # why its new version does not replace the one that serves

    @property
    def ready(self) -> bool:
        return self.status in ("healthy", "idle")

    @property
    def can_serve(self) -> bool:
        return self.replicas > 0 or self.status == "idle"


@dataclass(frozen=True)
class FleetHealth:
    table: FleetTable  # that it describes
    models: dict[str, ModelHealth]
    serving: dict[str, ModelVersion]
    deploy_error: str | None  # why the latest deploy did not take effect


def read_health(app_name: str, table: FleetTable) -> FleetHealth:
    """Blocks while it asks the controller. Raises Unavailable if that does not answer."""
    try:
        application = serve.status().applications.get(app_name)
    except (RayError, RayServeException) as error:
        raise Unavailable(f"Serve's controller does not answer ({type(error).__name__})") from error
    states, deploy_error = {}, table.refusal
    for name, listed in application.deployments.items() if application else ():
        # A replica is UPDATING for the moment in which it takes new settings.
        count = sum(
            n for state, n in listed.replica_states.items() if state in ("RUNNING", "UPDATING")
        )
        states[name] = DeploymentState(listed.status, listed.message, (None,) * count)
    if application and application.status == "DEPLOY_FAILED" and not states:
        deploy_error = last_error(application.message)
    if not states or table.replaced:
        try:
            found = ray_private.deployment_states(app_name)
        except (RayError, RayServeException) as error:
            logger.warning("Serve's controller does not say which replicas run: %r", error)
        except ray_private.CHANGED:
            logger.exception("Cannot read replicas' versions from this version of Ray")
        else:
            states |= {name: s for name, s in found.items() if s.versions or name not in states}
    return judge(table, states, deploy_error)


def judge(
    table: FleetTable, states: Mapping[str, DeploymentState], deploy_error: str | None
) -> FleetHealth:
    serving = {name: table.serving(name, states.get(name)) for name in table.plan.models}
    models = {
        name: _model_health(serving[name], table.plan.models[name].version, states.get(name))
        if name in serving
        else ModelHealth("failed", error=hide_paths(table.plan.failed[name]))
        for name in table.config.models
    }
    if ingress := states.get(INGRESS):
        deploy_error = deploy_error or load_failure(ingress.status, ingress.message)
    return FleetHealth(table, models, serving, deploy_error and hide_paths(deploy_error))


def _model_health(
    serving: ModelVersion, version: str, state: DeploymentState | None
) -> ModelHealth:
    state = state or DeploymentState("UPDATING", "", ())
    replicas, least = len(state.versions), serving.plan.min_replicas
    cause = load_failure(state.status, state.message)
    cause = cause and hide_paths(cause)
    is_behind = bool(set(state.versions) - {None, version})
    health = ModelHealth("healthy", replicas, is_updating=is_updating(state.status, is_behind))
    if serving.plan.version != version:
        return replace(health, update_error=cause)
    if replicas >= max(1, least):
        return health
    if cause:
        is_given_up = state.status == "DEPLOY_FAILED" and not replicas
        return replace(health, status="failed", error=cause, is_given_up=is_given_up)
    return replace(health, status="starting" if least else "idle")


def hide_paths(text: str) -> str:
    """Clients learn a file's name, and never its folder."""
    return re.sub(r"(?<![\w./:])/(?:[^\s/'\"]+/)+", "", text)
