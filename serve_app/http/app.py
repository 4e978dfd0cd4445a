"""The FastAPI application around the dialects."""

from collections.abc import Sequence
from importlib.metadata import version

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from serve_app.config import FleetConfig
from serve_app.http.auth import ApiKeys
from serve_app.http.errors import detail_error, openai_error, to_problem


def create_app(
    config: FleetConfig, at_root: Sequence[APIRouter], per_model: Sequence[APIRouter]
) -> FastAPI:
    api = FastAPI(
        title="Fleetserve",
        version=version("fleetserve"),
        openapi_url=None,
        strict_content_type=False,
    )
    api.state.keys = ApiKeys(config)
    for routes in (*at_root, *per_model):
        api.include_router(routes)
    for routes in per_model:
        api.include_router(routes, prefix="/models/{name}", dependencies=[Depends(_named)])
    api.add_exception_handler(HTTPException, _no_such_route)
    if config.cors_origins:
        api.add_middleware(
            CORSMiddleware,
            allow_origins=config.cors_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id"],
        )
    return api


async def _named(name: str) -> None:
    """Puts the prefix's parameter into the OpenAPI document."""


async def _no_such_route(request: Request, error: Exception) -> Response:
    format_error = openai_error if "/v1/" in request.url.path else detail_error
    response = format_error(to_problem(error))
    response.headers.update(getattr(error, "headers", None) or {})
    return response
