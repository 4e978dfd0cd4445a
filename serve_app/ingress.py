"""The one deployment that speaks HTTP. It mounts every dialect, and loads no model."""

from collections.abc import Mapping

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from serve_app.config import FleetConfig
from serve_app.dialects import AT_ROOT, PER_MODEL
from serve_app.http.app import create_app
from serve_app.planning.plan import Plan
from serve_app.routing.model_table import Fleet


@serve.ingress()
class Ingress:
    async def __init__(  # type: ignore[misc]
        self,
        config: FleetConfig,
        plan: Plan,
        planned_at: float,
        handles: Mapping[str, DeploymentHandle],
    ) -> None:
        self._api = build_api(config)
        self._api.state.fleet = Fleet(config, plan, planned_at, handles)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api


def build_api(config: FleetConfig) -> FastAPI:
    return create_app(config, AT_ROOT, PER_MODEL)
