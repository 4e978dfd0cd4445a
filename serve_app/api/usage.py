"""`/usage`: what the caller has asked of each model."""

from typing import Any

from fastapi import Request

from serve_app.http.dialect import dialect, fleet_of
from serve_app.http.errors import Json
from serve_app.routing.clients import current_caller

routes = dialect("Fleet")

_FIELDS = {
    "requests": "requests",
    "errors": "errors",
    "prompt_tokens": "prompt_tokens",
    "cached_tokens": "prefix_hit_tokens",
    "completion_tokens": "generated_tokens",
    "audio_seconds": "audio_seconds",
}


@routes.get("/usage", summary="Count the caller's requests and tokens")
async def usage(request: Request) -> Json:
    """By model, since the fleet was first deployed. Keys without a name share one count.

    An admin also gets every client's counts.
    """
    fleet, caller = fleet_of(request), current_caller()
    names = [name for name in fleet.visible() if name in fleet.models]
    names += fleet.visible_adapters()
    views = dict(zip(names, await fleet.views(names), strict=True))

    def counts(client: str) -> dict[str, dict[str, int]]:
        return {
            name: {field: view.by_client[client, counter] for field, counter in _FIELDS.items()}
            for name, view in views.items()
        }

    body: dict[str, Any] = {
        "client": caller.client.name or None,
        "limits": caller.client.limits.model_dump(exclude={"admin"}),
        "models": counts(caller.client.name),
    }
    if caller.is_admin:
        clients = {client for view in views.values() for client, _ in view.by_client}
        body["clients"] = {client: counts(client) for client in sorted(clients)}
    return Json(body)
