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
from serve_app.routing.model_table import Fleet, ModelHealth, hide_paths, public_source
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


@probes.get("/health")
async def health(request: Request) -> Json:
    """200 once every model has its minimum of warmed-up replicas, and 503 until then."""
    fleet = fleet_of(request)
    healths, views = await fleet.healths(), await _views_if_any(fleet, list(fleet.models))
    models = {}
    for name, state in healths.items():
        info = views[name].info if name in views else ModelInfo()
        planned = fleet.models[name].plan.backend if name in fleet.models else None
        notes = {"error": state.error, "fallback_reason": info.fallback_reason}
        models[name] = {
            "status": state.status,
            "backend": info.backend or planned,
            "replicas": state.replicas,
            **{key: hide_paths(text) for key, text in notes.items() if text},
        }
    ready = all(state.ready for state in healths.values())
    failed = any(state.status == "failed" for state in healths.values())
    status = "healthy" if ready else "degraded" if failed else "starting"
    return Json({"status": status, "model_loaded": ready, "models": models}, 200 if ready else 503)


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
    healths, views = await fleet.healths(), await _views_if_any(fleet, [*fleet.models, INGRESS])
    document = fleet.plan.model_dump(mode="json")
    document["failed"] = {name: each.error for name, each in healths.items() if each.error}
    document["dashboard_url"] = fleet.dashboard_url
    document["scalings"] = [asdict(scaling) for scaling in await fleet.latest_scalings()]
    for name, entry in document["models"].items():
        entry |= {"status": healths[name].status, "replicas": healths[name].replicas}
        if view := views.get(name):
            entry |= {"backend": view.info.backend or entry["backend"], "load": _load(view)}
    for name, view in views.items():
        entry = document["ingress"] if name == INGRESS else document["models"][name]
        entry["last_scaling"] = view.last_scaling and asdict(view.last_scaling)
    return Json(document)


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
