"""The one deployment that speaks HTTP. It mounts every dialect, and loads no model."""

from collections.abc import Mapping

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.openapi.docs import get_swagger_ui_html
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.exceptions import HTTPException

from serve_app.api import (
    action,
    chat,
    cohere,
    console,
    gpt,
    openai,
    rerank,
    status,
    tei,
    tokens,
    vllm_score,
)
from serve_app.config import FleetConfig
from serve_app.http.auth import ApiKeys
from serve_app.http.dialect import dialect
from serve_app.http.errors import Json, detail_error, openai_error, to_problem
from serve_app.planning.plan import Plan
from serve_app.routing.model_table import Fleet

_NAMED_IN_PATH = (chat, rerank, tei, action, gpt)
_NAMED_IN_BODY = (openai, tokens, cohere, vllm_score)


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
    api = FastAPI(
        title="Fleetserve", version=status.VERSION, openapi_url=None, strict_content_type=False
    )
    api.state.keys = ApiKeys(config)
    for routes in (status.probes, status.routes, console.routes, _docs):
        api.include_router(routes)
    for module in (*_NAMED_IN_BODY, *_NAMED_IN_PATH):
        api.include_router(module.routes)
    for module in _NAMED_IN_PATH:
        api.include_router(module.routes, prefix="/models/{name}", dependencies=[Depends(_named)])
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


_docs = dialect("Docs")  # FastAPI's own would not ask for the API key


@_docs.get("/openapi.json", include_in_schema=False)
async def openapi(request: Request) -> Json:
    return Json(request.app.openapi())


@_docs.get("/docs", include_in_schema=False)
async def docs() -> Response:
    return get_swagger_ui_html(openapi_url="openapi.json", title="Fleetserve")


async def _named(name: str) -> None:
    """Puts the prefix's parameter into the OpenAPI document."""


async def _no_such_route(request: Request, error: Exception) -> Response:
    format_error = openai_error if "/v1/" in request.url.path else detail_error
    response = format_error(to_problem(error))
    response.headers.update(getattr(error, "headers", None) or {})
    return response
