"""The probes, which answer from memory, and what the fleet and each model are."""

import time
from importlib.metadata import version
from typing import Any

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from deployments.protocol.kinds import KINDS
from deployments.protocol.model_info import ModelInfo
from serve_app.api.status.states import adapters_state, model_state, problems
from serve_app.http.dialect import dialect, fleet_of, model_for, require_key
from serve_app.http.errors import Json
from serve_app.http.openapi import OPTIONAL_KEY
from serve_app.routing.clients import current_caller
from serve_app.routing.health import FleetHealth, ModelHealth
from serve_app.routing.model_table import Fleet
from serve_app.routing.router import Model, public_source

routes = dialect("Fleet")
public = dialect("Fleet", public=True)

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


@public.get("/live")
async def live() -> Json:
    """200 whenever the ingress is up."""
    return Json({"status": "alive"})


@public.get("/ready")
async def ready(request: Request) -> Json:
    """200 while any model can serve. For a load balancer."""
    fleet = fleet_of(request)
    if fleet.is_stopping:
        return Json({"status": "stopping"}, 503)
    can_serve = any(state.can_serve for state in (await fleet.known_health()).models.values())
    return Json({"status": "ready" if can_serve else "unavailable"}, 200 if can_serve else 503)


@public.get("/health", openapi_extra=OPTIONAL_KEY)
async def health(request: Request) -> Json:
    """200 once every model has its minimum of warmed-up replicas, and 503 until then.

    A client is told of its own models. Without a key, the answer is the fleet's status alone.
    """
    fleet, is_known = fleet_of(request), current_caller().is_known
    found = await fleet.known_health()
    shown = fleet.shown() if is_known else {name: name for name in found.models}
    states = {name: found.models[own] for name, own in shown.items() if own in found.models}
    routes = {
        name: _state_of(found, _best_of(fleet, found, name)) for name in fleet.visible_routes()
    }
    judged = [*states.values(), *routes.values()]
    ready = all(state.ready for state in judged)
    failed = any(state.status == "failed" for state in judged)
    body: dict[str, Any] = {"status": "healthy" if ready else "degraded" if failed else "starting"}
    if is_known:
        plans = {name: each.plan for name, each in found.serving.items()}
        models = {
            name: model_state(state, plans.get(shown[name]), fleet.status_of(shown[name]))
            | adapters_state(fleet, name)
            for name, state in states.items()
        }
        body |= {"model_loaded": ready, "models": models} | problems(request, found)
    if current_caller().is_admin:
        problem = request.app.state.store.problem
        body["store"] = {"status": "unavailable" if problem else "ok", "error": problem}
    if routes:
        body["routes"] = {name: {"status": state.status} for name, state in routes.items()}
    return Json(body, 200 if ready else 503)


@public.get("/", openapi_extra=OPTIONAL_KEY)
async def describe(request: Request) -> Response:
    """A browser is sent on to the console, which asks for the API key itself."""
    if "text/html" in request.headers.get("accept", ""):
        return RedirectResponse("index")  # relative, to stay under a route prefix
    require_key()
    specs = fleet_of(request).visible()
    models = {n: {"kind": s.kind, "model": public_source(s)} for n, s in specs.items()}
    return Json({"name": "Fleetserve", "version": VERSION, "status": "running", "models": models})


@routes.get("/models/{name}/")
async def describe_model(name: str, request: Request) -> Json:
    fleet, model = fleet_of(request), model_for(request, *KINDS)
    state, is_route = (await fleet.healths())[model.deployment], name in fleet.routes.specs
    return Json(
        {
            "name": name if is_route else model.name,
            "version": VERSION,
            "kind": model.spec.kind,
            "model": name if is_route else model.source,
            "status": "running",
            **_capacity(model, state),
        }
    )


@public.get("/models/{name}/health", openapi_extra=OPTIONAL_KEY)
async def model_health(name: str, request: Request) -> Json:
    """In the shape that clients of the model's kind expect. Without a key, the status alone."""
    fleet, caller = fleet_of(request), current_caller()
    found = await fleet.known_health()
    name = fleet.resolve(name, tuple(KINDS))
    is_route, kind = name in fleet.routes.specs, fleet.kind_of(name)
    model = _best_of(fleet, found, name) if is_route else fleet.deployed(name)
    state = _state_of(found, model)
    status = state.status if not state.ready else "ok" if kind == "reranker" else "healthy"
    body: dict[str, Any] = {"status": status}
    if caller.is_known:
        caller.model, body["model_loaded"] = name, state.ready
    if caller.is_known and model:
        load = fleet.status_of(model.deployment)
        info, running = (load.info, load.activity.running) if load else (ModelInfo(), 0)
        queued = max(0, load.in_flight - running) if load else 0
        body |= {"active_workers": running, "queue_size": queued, **_capacity(model, state)}
        if kind == "gpt":
            body["test_generation"] = info.get("test_generation")
        if kind == "reranker":
            body |= {key: info.get(key) for key in _RERANKER_FIELDS}
            body["uptime_seconds"] = time.time() - fleet.started_at
            body["model"] = name if is_route else model.source
    return Json(body, 200 if state.ready else 503)


def _best_of(fleet: Fleet, found: FleetHealth, route: str) -> Model | None:
    """A route is as well as the best of its models."""
    order = ("healthy", "idle", "starting", "failed")
    models = fleet.routes.models(route)
    return min(models, key=lambda each: order.index(_state_of(found, each).status), default=None)


def _state_of(found: FleetHealth, model: Model | None) -> ModelHealth:
    """None is a model that could not be planned."""
    if model is None:
        return ModelHealth("failed")
    return found.models.get(model.deployment, ModelHealth("starting"))


def _capacity(model: Model, state: ModelHealth) -> dict[str, Any]:
    share = model.plan.share
    return {"device": share.device, "max_workers": share.max_concurrency * state.replicas}
