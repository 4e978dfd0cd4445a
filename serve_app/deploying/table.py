"""The fleet as deployed. It is the ingress's `user_config`, which Serve changes in place.

Serve's controller stores it, so the next build reads it from there to learn what runs.
"""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from deployments.errors import FleetError
from deployments.protocol.specs import ModelSpec
from serve_app import ray_private
from serve_app.access.api_keys import check_access
from serve_app.access.hosts import is_loopback
from serve_app.config import IMPORT_PATH, INGRESS, FleetConfig, parse_args
from serve_app.deploying import kuberay
from serve_app.deploying.changes import next_plan
from serve_app.deploying.statuses import load_failure
from serve_app.planning.nodes import live_cluster
from serve_app.planning.plan import ModelPlan, Plan
from serve_app.ray_private import DeploymentState

logger = logging.getLogger("ray.serve")


class ModelVersion(BaseModel):
    spec: ModelSpec
    plan: ModelPlan


class FleetTable(BaseModel):
    model_config = ConfigDict(frozen=True)

    config: FleetConfig
    plan: Plan
    planned_at: float
    replaced: dict[str, ModelVersion] = {}  # each may serve until its new version has loaded
    deploy_id: str | None = None  # of the latest deploy, even if it was refused
    refusal: str | None = None  # why the latest deploy changed nothing
    warning: str | None = None  # why a deploy restarts everything
    has_keys: bool = False  # so an ingress that finds none lets nobody in
    keys_error: str | None = None  # the lines that granted nothing when it was deployed
    has_one_node: bool = True  # so a store in a folder is the same for every ingress
    port: int = 8000  # of the API

    def serving(self, name: str, state: DeploymentState | None) -> ModelVersion:
        """The version whose replicas answer a model's requests, or are about to."""
        old, new = self.replaced.get(name), self.plan.models[name]
        versions = state.versions if state else ()
        if old and old.plan.version in versions and new.version not in versions:
            return old
        return ModelVersion(spec=self.config.models[name], plan=new)


@dataclass(frozen=True)
class RunningFleet:
    """What Serve's controller knows of the application that is being built."""

    runtime_env: Mapping[str, Any]
    table: FleetTable | None = None
    states: Mapping[str, DeploymentState] | None = None
    host: str = "127.0.0.1"  # that Serve listens on; this is its default under `serve run`
    port: int = 8000


def find_running(args: Mapping[str, Any], host: str, port: int) -> RunningFleet:
    """A builder is not told its application's name, so that is found by its `args`."""
    configs = ray_private.application_configs()
    ours = [
        name
        for name, config in configs.items()
        if config.get("import_path") == IMPORT_PATH and config.get("args", {}) == args
    ]
    if len(ours) != 1:
        return RunningFleet({}, host=host, port=port)
    runtime_env = configs[ours[0]].get("runtime_env") or {}
    try:
        table = FleetTable.model_validate(ray_private.user_config(ours[0], INGRESS))
    except ValidationError:  # a first deploy, or one over another release
        return RunningFleet(runtime_env, host=host, port=port)
    return RunningFleet(runtime_env, table, ray_private.deployment_states(ours[0]), host, port)


def next_table(args: Mapping[str, Any], running: RunningFleet) -> FleetTable:
    """A config that is refused yields the running table, with the cause.

    Raising would stop the application's autoscaling until the next deploy.
    """
    try:
        return _accept(parse_args(args), running)
    except FleetError as error:
        if running.table is None:
            raise
        logger.error("The config is refused, and the fleet goes on as it was: %s", error)
        update = {"refusal": str(error), "deploy_id": str(args.get("deploy_id", ""))}
        return running.table.model_copy(update=update)


def _accept(config: FleetConfig, running: RunningFleet) -> FleetTable:
    table, states = running.table, running.states or {}
    keys = check_access(
        config, running.host, running=table.config if table and table.has_keys else None
    )
    serving, failed_versions, running_plan = {}, {}, None
    if table:
        for name, model in table.plan.models.items():
            state = states.get(name)
            has_failed = state and state.has_failed and model.version not in state.versions
            if has_failed:
                failed_versions[name] = model.version
            if not has_failed or (state and state.versions):
                serving[name] = table.serving(name, state)
        plans = {name: each.plan for name, each in serving.items()}
        running_plan = table.plan.model_copy(update={"models": plans})
    left_out = _left_out(config, running)
    models = {name: spec for name, spec in config.models.items() if name not in left_out}
    cluster = live_cluster(config.cluster)
    plan = next_plan(
        config.model_copy(update={"models": models}),
        running.runtime_env,
        cluster,
        running_plan,
        failed_versions,
        # KubeRay would move the traffic from the old cluster to a fleet that lacks the model.
        refuses_transient_failure=kuberay.is_in_use(),
        has_all_models=not left_out,
    )
    replaced = {
        name: old
        for name, old in serving.items()
        if name in plan.models
        and plan.models[name].version != old.plan.version
        and plan.models[name].kind == old.plan.kind
    }
    if not is_loopback(running.host):  # it may be a name, and is then one of the fleet's own
        config = config.model_copy(update={"allowed_hosts": (*config.allowed_hosts, running.host)})
    return FleetTable(
        config=config,
        plan=plan.model_copy(update={"failed": plan.failed | left_out}),
        planned_at=time.time(),
        replaced=replaced,
        deploy_id=config.deploy_id,
        has_keys=bool(keys),
        keys_error=keys.problem,
        has_one_node=len(cluster.nodes) == 1,
        port=running.port,
    )


def _left_out(config: FleetConfig, running: RunningFleet) -> dict[str, str]:
    """The models that the ingress has asked to leave out, and why each cannot load."""
    causes = dict(running.table.plan.failed) if running.table else {}
    for name, state in (running.states or {}).items():
        if cause := load_failure(state.status, state.message):
            causes[name] = cause
    return {name: causes[name] for name in kuberay.left_out(config.deploy_id) & causes.keys()}
