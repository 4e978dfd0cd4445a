"""`/query` and `/stats`, for a game whose bots stop for good on any HTTP error status."""

import time
from dataclasses import asdict

from fastapi import Request

from deployments.protocol.messages import GameState, GenerateRequest
from deployments.protocol.specs import ActionSpec
from deployments.text.action_table import ActionTable
from serve_app.http.dialect import dialect, fleet_of, model_for
from serve_app.http.errors import Json, Problem, detail_error
from serve_app.http.limits import Body
from serve_app.http.openapi import DETAIL_ERRORS, example


def _format_error(problem: Problem) -> Json:
    if problem.status < 429:  # asking again would not help
        return detail_error(problem)
    return Json({"error": problem.message, "message": "Failed to process request", "action": {}})


routes = dialect("Action")
routes.responses = DETAIL_ERRORS
_query = dialect("Action", _format_error)
_query.responses = {status: DETAIL_ERRORS[status] for status in (400, 401, 404, 413, 415)}


class QueryBody(Body):
    model_config = example(state="BotPos=[0,0], BotRot=0, EnemyPos=[1,1], EnemyRot=0")

    state: str
    model: str | None = None


@_query.post("/query", summary="Pick actions for a game state")
async def query(body: QueryBody, request: Request) -> Json:
    """Overload, a missed deadline and a failed model are 200, with `error` and no actions."""
    started_s = time.monotonic()
    model = model_for(request, "action", name=body.model)
    assert isinstance(model.spec, ActionSpec)
    # Spelled out, so that the model's generation_config.json changes none of it.
    call = GenerateRequest(GameState(body.state), asdict(model.spec.default_sampling()))
    (reply,) = await model.complete([call], body.deadline_ms)
    assert reply.opening
    return Json(
        {
            "raw_output": reply.text,
            "action": ActionTable(model.spec).parse(reply.text),
            "inference_time_ms": 1000 * (time.monotonic() - started_s),
            "worker": reply.opening.worker,
        }
    )


routes.routes += _query.routes


@routes.get("/stats", summary="Count workers and queries")
async def stats(request: Request) -> Json:
    """`num_workers` is how many queries the running replicas work on at once."""
    model, fleet = model_for(request, "action"), fleet_of(request)
    replicas = (await fleet.healths())[model.deployment].replicas
    (view,) = await fleet.views([model.name])
    return Json(
        {
            "num_workers": replicas * model.plan.share.max_concurrency,
            "model_path": model.source,
            "replicas": replicas,
            "total_requests": view.totals["requests"],
            "errors": view.totals["errors"],
        }
    )
