"""The FastAPI application around the dialects."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from serve_app.access.api_keys import ApiKeys
from serve_app.access.hosts import OwnHosts
from serve_app.config import FleetConfig
from serve_app.http.access_log import AccessLog
from serve_app.http.image_memory import ImageMemory
from serve_app.http.missing_routes import no_such_route
from serve_app.http.openapi import with_security
from serve_app.routing.clients import Clients
from serve_app.telemetry.stats_actor import StatsClient


def create_app(
    config: FleetConfig, at_root: Sequence[APIRouter], per_model: Sequence[APIRouter]
) -> FastAPI:
    api = _Api(
        title="Fleetserve",
        version=version("fleetserve"),
        openapi_url=None,
        strict_content_type=False,
        lifespan=_exchanging_client_loads,
    )
    api.state.clients, api.state.keys = Clients(), None
    apply_config(api, config)
    for routes in (*at_root, *per_model):
        api.include_router(routes)
    for routes in per_model:
        api.include_router(routes, prefix="/models/{name}", dependencies=[Depends(_named)])
    api.state.public_paths = {
        getattr(route, "path", "")
        for routes in at_root
        for route in routes.routes
        if getattr(route, "is_public", False)
    }
    api.add_exception_handler(HTTPException, no_such_route)
    api.add_middleware(ImageMemory)
    api.add_middleware(_HeadAsGet)
    if config.cors_origins:
        api.add_middleware(
            CORSMiddleware,
            allow_origins=config.cors_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id", "X-Fleetserve-Model"],
        )
    api.add_middleware(AccessLog)
    return api


def apply_config(api: FastAPI, config: FleetConfig, has_keys: bool = False) -> None:
    """Take a config's keys, host names and client limits. `has_keys` is what its deploy found."""
    api.state.keys = ApiKeys(config, required=has_keys, replacing=api.state.keys)
    api.state.hosts, api.state.image_hosts = OwnHosts(config), config.image_hosts
    api.state.clients.set_limits(config.clients)


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        return with_security(super().openapi(), self.state.public_paths)


class _HeadAsGet:
    """ASGI middleware. The server still sees HEAD in its own scope, and sends no body."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_head = scope.get("method") == "HEAD"
        await self._app({**scope, "method": "GET"} if is_head else scope, receive, send)


@asynccontextmanager
async def _exchanging_client_loads(api: FastAPI) -> AsyncIterator[None]:
    exchanging = asyncio.create_task(
        api.state.clients.keep_exchanging_loads(StatsClient(), secrets.token_hex())
    )
    try:
        yield
    finally:
        exchanging.cancel()


async def _named(name: str) -> None:
    """Puts the prefix's parameter into the OpenAPI document."""
