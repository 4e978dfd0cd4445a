"""`/plan`: the whole fleet for an admin, and for any other client its own models."""

from dataclasses import asdict
from typing import Any

from fastapi import Request

from deployments.errors import Unavailable
from serve_app.api.status.states import adapters_state, model_state, problems
from serve_app.config import INGRESS
from serve_app.http.dialect import dialect, fleet_of
from serve_app.http.errors import Json
from serve_app.routing.clients import current_caller
from serve_app.telemetry.stats_actor import ModelView

routes = dialect("Fleet")

# Of a model's plan. The rest tells of its neighbours and its nodes.
_OWN_FIELDS = {
    *("kind", "backend", "share", "min_replicas", "max_replicas", "sleep_after_s"),
    *("num_cpus", "num_gpus", "memory_bytes", "ram_bytes", "latency_target_ms", "priority"),
}
_OWN_LOAD = ("in_flight", "asleep", "requests", "errors", "resumes")


@routes.get("/plan")
async def plan(request: Request) -> Json:
    """The plan, with each model's current replicas, load, latency and last scaling decision."""
    fleet, caller = fleet_of(request), current_caller()
    names = [name for name in fleet.visible() if name in fleet.models]
    names += [INGRESS] if caller.is_admin else []
    try:
        views = dict(zip(names, await fleet.views(names), strict=True))
    except Unavailable:
        views = {}
    found = await fleet.health()
    table, visible = found.table, fleet.visible()
    serving = {name: each.plan for name, each in found.serving.items() if name in visible}
    if caller.is_admin:
        document = table.plan.model_copy(update={"models": serving}).model_dump(mode="json")
        document["dashboard_url"] = table.config.dashboard_url
        document["deploy_id"] = table.deploy_id
        document["scalings"] = [asdict(scaling) for scaling in await fleet.latest_scalings()]
        for name, entry in {**document["models"], INGRESS: document["ingress"]}.items():
            if view := views.get(name):
                entry["last_scaling"] = view.last_scaling and asdict(view.last_scaling)
    else:
        blanks: dict[str, Any] = {"pool": None, "claim": None, "notes": []}
        models = {n: p.model_dump(mode="json", include=_OWN_FIELDS) for n, p in serving.items()}
        document = {"models": {name: entry | blanks for name, entry in models.items()}}
        document |= {"pools": {}, "scalings": [], "dashboard_url": None}
    for name, entry in document["models"].items():
        entry |= model_state(found.models[name], serving[name], views.get(name))
        entry |= adapters_state(fleet, name)
        entry["aliases"] = table.config.models[name].aliases
        if view := views.get(name):
            load = _load(view)
            entry["load"] = load if caller.is_admin else {key: load[key] for key in _OWN_LOAD}
    document["failed"] = {n: s.error for n, s in found.models.items() if s.error and n in visible}
    document["routes"] = {
        name: {"kind": fleet.kind_of(name), **fleet.visible_members(name)}
        for name in fleet.visible_routes()
    }
    client = {"name": caller.client.name, "admin": caller.is_admin}
    document["client"] = client if request.app.state.keys else None
    return Json(document | problems(request, found))


def _load(view: ModelView) -> dict[str, Any]:
    return {
        "in_flight": view.in_flight,
        **asdict(view.activity),
        **{key: view.totals[key] for key in ("requests", "errors", "resumes")},
        "requests_per_s": view.requests_per_s,
        "tokens_per_s": view.tokens_per_s,
        "latency_p50_ms": view.latency_p50_ms,
        "latency_p90_ms": view.latency_p90_ms,
    }
