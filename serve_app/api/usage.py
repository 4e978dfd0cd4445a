"""`/usage`: what the caller has asked of each model."""

from fastapi import Request

from serve_app.http.dialect import dialect, fleet_of, may_use
from serve_app.http.errors import Json
from serve_app.routing.clients import current_caller

routes = dialect("Fleet")

_FIELDS = {
    "requests": "requests",
    "errors": "errors",
    "prompt_tokens": "prompt_tokens",
    "cached_tokens": "prefix_hit_tokens",
    "completion_tokens": "generated_tokens",
}


@routes.get("/usage", summary="Count the caller's requests and tokens")
async def usage(request: Request) -> Json:
    """By model, since the fleet was first deployed. Keys without a name share one count."""
    fleet, client = fleet_of(request), current_caller().client
    names = [name for name in fleet.models if may_use(request, name)]
    models = {
        name: {field: view.by_client[client.name, counter] for field, counter in _FIELDS.items()}
        for name, view in zip(names, await fleet.views(names), strict=True)
    }
    return Json(
        {"client": client.name or None, "limits": client.limits.model_dump(), "models": models}
    )
