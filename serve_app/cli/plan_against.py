"""`fleetserve plan --against URL`: the plan that a deploy to a running fleet would make."""

from typing import Any

from pydantic import ValidationError

from deployments.errors import FleetError
from serve_app.cli.status_view import is_whole
from serve_app.config import parse_args
from serve_app.deploying.changes import ModelChange, list_changes, next_plan
from serve_app.planning.nodes import declared_cluster
from serve_app.planning.plan import Plan


def plan_against(
    application: dict[str, Any], answer: dict[str, Any]
) -> tuple[Plan, dict[str, ModelChange]]:
    """`answer` is the fleet's `/plan`. Its nodes are those of its latest deploy."""
    config = parse_args(application["args"])
    if not is_whole(answer):
        raise FleetError("--against needs an admin's key: this one sees only its own models")
    try:
        running = Plan.model_validate(answer)
    except ValidationError:
        running = None
    if running is None or not running.code_digest:
        raise FleetError("that fleet runs another release of Fleetserve: a deploy restarts it all")
    serving = {
        name: model
        for name, model in running.models.items()
        if name not in running.failed or answer["models"][name]["replicas"]
    }
    running = running.model_copy(update={"models": serving})
    cluster = declared_cluster(config.cluster) if config.cluster else running.cluster
    runtime_env = application.get("runtime_env") or {}
    plan = next_plan(config, runtime_env, cluster, running, {}, running.code_digest)
    return plan, list_changes(running, plan)
