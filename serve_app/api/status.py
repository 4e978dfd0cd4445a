"""How the fleet and each model are doing. Nothing here wakes a model."""

import time
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from deployments.errors import Unavailable
from deployments.kinds import KINDS
from deployments.model_info import ModelInfo
from serve_app.config import INGRESS
from serve_app.http.dialect import dialect, fleet_of, model_for
from serve_app.http.errors import Json
from serve_app.planning.plan import ModelPlan
from serve_app.routing.health import FleetHealth, ModelHealth, hide_paths
from serve_app.routing.model_table import Fleet, public_source
from serve_app.routing.router import Model
from serve_app.telemetry.stats_actor import ModelView

routes = dialect("Fleet")
probes = dialect("Fleet", public=True)

VERSION = version("fleetserve")
_RERANKER_FIELDS = (
    "query_max_length",
    "document_max_length",
    "encoder_chunk_size",
    "max_model_len",
    "batch_size",
    "dtype",
    "gpu_memory_utilization",
    "tensor_parallel_size",
    "supported_encoder_chunk_sizes",
)


@probes.get("/live")
async def live() -> Json:
    """200 whenever the ingress is up."""
    return Json({"status": "alive"})


@probes.get("/ready")
async def ready(request: Request) -> Json:
    """200 while any model can serve. For a load balancer."""
    fleet = fleet_of(request)
    if fleet.is_stopping:
        return Json({"status": "stopping"}, 503)
    can_serve = any(state.can_serve for state in (await fleet.healths()).values())
    return Json({"status": "ready" if can_serve else "unavailable"}, 200 if can_serve else 503)


@probes.get("/health")
async def health(request: Request) -> Json:
    """200 once every model has its minimum of warmed-up replicas, and 503 until then."""
    fleet = fleet_of(request)
    views = await _views_if_any(fleet, list(fleet.models))
    found = await fleet.health()
    models = {}
    for name, state in found.models.items():
        serving = found.serving.get(name)
        models[name] = _model_state(state, serving.plan if serving else None, views.get(name))
    ready = all(state.ready for state in found.models.values())
    failed = any(state.status == "failed" for state in found.models.values())
    status = "healthy" if ready else "degraded" if failed else "starting"
    body = {"status": status, "model_loaded": ready, "models": models}
    return Json(body | _problems(request, found), 200 if ready else 503)


@probes.get("/")
async def describe(request: Request) -> Response:
    """A browser is sent on to the console, which asks for the API key itself."""
    if "text/html" in request.headers.get("accept", ""):
        return RedirectResponse("index")  # relative, to stay under a route prefix
    request.app.state.keys.check(request)
    fleet = fleet_of(request)
    models = {n: {"kind": s.kind, "model": public_source(s)} for n, s in fleet.specs.items()}
    return Json({"name": "Fleetserve", "version": VERSION, "status": "running", "models": models})


@routes.get("/plan")
async def plan(request: Request) -> Json:
    """The plan, with each model's current replicas, load, latency and last scaling decision."""
    fleet = fleet_of(request)
    views = await _views_if_any(fleet, [*fleet.models, INGRESS])
    scalings = await fleet.latest_scalings()
    found = await fleet.health()
    serving = {name: version.plan for name, version in found.serving.items()}
    document = found.table.plan.model_copy(update={"models": serving}).model_dump(mode="json")
    document["failed"] = {name: each.error for name, each in found.models.items() if each.error}
    document["dashboard_url"] = found.table.config.dashboard_url
    document["deploy_id"] = found.table.deploy_id
    document["scalings"] = [asdict(scaling) for scaling in scalings]
    for name, entry in document["models"].items():
        entry |= _model_state(found.models[name], serving[name], views.get(name))
        entry["aliases"] = found.table.config.models[name].aliases
        if view := views.get(name):
            entry["load"] = _load(view)
    for name, entry in {**document["models"], INGRESS: document["ingress"]}.items():
        if view := views.get(name):
            entry["last_scaling"] = view.last_scaling and asdict(view.last_scaling)
    return Json(document | _problems(request, found))


@routes.get("/models/{name}/")
async def describe_model(name: str, request: Request) -> Json:
    model = model_for(request, *KINDS)
    state = (await fleet_of(request).healths())[model.name]
    return Json(
        {
            "name": model.name,
            "version": VERSION,
            "kind": model.spec.kind,
            "model": public_source(model.spec),
            "status": "running",
            **_capacity(model, state),
        }
    )


@probes.get("/models/{name}/health")
async def model_health(name: str, request: Request) -> Json:
    """In the shape that clients of the model's kind expect."""
    model, fleet = model_for(request, *KINDS), fleet_of(request)
    state = (await fleet.healths())[model.name]
    view = (await _views_if_any(fleet, [model.name])).get(model.name)
    info, running = (view.info, view.activity.running) if view else (ModelInfo(), 0)
    body = {
        "status": "healthy" if state.ready else state.status,
        "model_loaded": state.ready,
        "active_workers": running,
        "queue_size": max(0, view.in_flight - running) if view else 0,
        **_capacity(model, state),
    }
    if model.spec.kind == "gpt":
        body["test_generation"] = info.get("test_generation")
    if model.spec.kind == "reranker":
        body |= {key: info.get(key) for key in _RERANKER_FIELDS} | {
            "status": "ok" if state.ready else state.status,
            "uptime_seconds": time.time() - fleet.started_at,
            "model": public_source(model.spec),
        }
    return Json(body, 200 if state.ready else 503)


async def _views_if_any(fleet: Fleet, names: list[str]) -> dict[str, ModelView]:
    """A probe must not fail because the figures are missing."""
    try:
        return dict(zip(names, await fleet.views(names), strict=True))
    except Unavailable:
        return {}


def _model_state(
    state: ModelHealth, plan: ModelPlan | None, view: ModelView | None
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
    for key in ("batches", "kernels", "reply_format"):
        source = info if key in info else plan
        if (value := getattr(source, key, None)) is not None:
            entry[key], reasons[f"{key}_reason"] = value, getattr(source, f"{key}_reason")
    if info.wake_s is not None:
        entry["wake_s"] = info.wake_s
    if state.is_updating:
        entry["updating"] = True
    return entry | {key: hide_paths(text) for key, text in reasons.items() if text}


def _problems(request: Request, found: FleetHealth) -> dict[str, str]:
    """What the operator should know of a fleet that may be serving well."""
    problems = {
        "deploy_error": found.deploy_error,
        "keys_error": request.app.state.keys.problem,
        "warning": found.table.warning,
    }
    return {key: hide_paths(text) for key, text in problems.items() if text}


def _capacity(model: Model, state: ModelHealth) -> dict[str, Any]:
    share = model.plan.share
    return {"device": share.device, "max_workers": share.max_concurrency * state.replicas}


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
