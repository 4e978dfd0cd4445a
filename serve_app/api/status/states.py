"""The parts that `/health` and `/plan` share."""

from typing import Any

from fastapi import Request

from deployments.protocol.model_info import ModelInfo
from serve_app.planning.plan import ModelPlan
from serve_app.routing.clients import current_caller
from serve_app.routing.health import FleetHealth, ModelHealth, hide_paths
from serve_app.routing.model_table import Fleet
from serve_app.telemetry.stats_actor import ModelStatus
from serve_app.telemetry.tracing import tracing


def model_state(
    state: ModelHealth, plan: ModelPlan | None, view: ModelStatus | None
) -> dict[str, Any]:
    """What its replicas report, and until they do, what the plan expects."""
    info = view.info if view else ModelInfo()
    is_asleep = state.status == "healthy" and view and view.activity.asleep >= state.replicas
    entry: dict[str, Any] = {
        "status": "asleep" if is_asleep else state.status,
        "backend": info.backend or (plan and plan.backend),
        "replicas": state.replicas,
    }
    reasons = {"error": state.error, "update_error": state.update_error}
    reasons["fallback_reason"] = info.fallback_reason
    for key in ("batches", "kernels", "reply_format", "vision"):
        source = info if key in info else plan
        if (value := getattr(source, key, None)) is not None:
            entry[key], reasons[f"{key}_reason"] = value, getattr(source, f"{key}_reason")
    if execution := info.execution if "kernels" in info else plan and plan.execution:
        entry["execution"] = execution
    if info.wake_s is not None:
        entry["wake_s"] = info.wake_s
    if state.is_updating:
        entry["updating"] = True
    return entry | {key: hide_paths(text) for key, text in reasons.items() if text}


def adapters_state(fleet: Fleet, model: str) -> dict[str, Any]:
    """Of the client's own. One that serves has an error while its new files are at fault."""
    if model not in fleet.specs or fleet.config.models[model].adapters is None:
        return {}
    served = sum(each.deployment == model for each in fleet.visible_adapters().values())
    faults = (
        f for f in fleet.adapters.faults if f.base == model and current_caller().may_see(f.name)
    )
    return {"adapters": {"served": served, "errors": {f.name: hide_paths(f.cause) for f in faults}}}


def problems(request: Request, found: FleetHealth) -> dict[str, str]:
    """What the operator should know of a fleet that may be serving well."""
    if not current_caller().is_admin:
        return {}
    texts = {
        "deploy_error": found.deploy_error,
        "keys_error": request.app.state.keys.problem,
        "tracing_error": tracing().problem,
        "warning": found.table.warning,
    }
    return {key: hide_paths(text) for key, text in texts.items() if text}
