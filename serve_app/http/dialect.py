"""The router that every dialect builds on: it checks the key and the body, and formats errors."""

from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from deployments.errors import InvalidRequest, UnknownModel
from deployments.protocol.specs import Kind
from serve_app.http.body import ValidatedRequest
from serve_app.http.errors import Json, Problem, detail_error, to_problem
from serve_app.routing.clients import current_caller
from serve_app.routing.model_table import Fleet, public_source
from serve_app.routing.router import Model


def dialect(
    tag: str, format_error: Callable[[Problem], Response] = detail_error, public: bool = False
) -> APIRouter:
    """Routes with one error envelope. `public` ones need no API key."""

    class Route(APIRoute):
        is_public = public

        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle: Callable[[Request], Awaitable[Response]] = super().get_route_handler()

            async def guarded(request: Request) -> Response:
                try:
                    await _identify(request, public)
                    if self.body_field:
                        request = ValidatedRequest(request.scope, request.receive)
                        await request.read(self.body_field.field_info.annotation)
                    try:
                        return await handle(request)
                    except UnknownModel:  # its adapter may have come a moment ago
                        adapters = fleet_of(request).adapters
                        if not (self.body_field and adapters.are_configured):
                            raise
                    await adapters.refresh()
                    return await handle(request)
                except ClientDisconnect:
                    return Response(status_code=499)
                except Exception as error:
                    return format_error(to_problem(error))

            return guarded

    return APIRouter(route_class=Route, tags=[tag], default_response_class=Json)


def fleet_of(request: Request) -> Fleet:
    return request.app.state.fleet


def model_for(request: Request, *kinds: Kind, name: str | None = None) -> Model:
    """The model named in the path, else the one that the body names, else the default."""
    require_key()
    caller, fleet = current_caller(), fleet_of(request)
    in_path = request.path_params.get("name")
    model = fleet.find(in_path or name, kinds)
    if (
        in_path
        and name
        and name not in (model.name, public_source(model.spec), *model.spec.aliases)
    ):
        raise InvalidRequest(f"is '{name[:100]}', but the path names '{in_path}'", "model")
    caller.model = model.name
    return model


def may_use(request: Request, model_name: str) -> bool:
    return current_caller().client.may_use(model_name, fleet_of(request).specs.get(model_name))


def require_key() -> None:
    if not current_caller().is_known:
        raise HTTPException(401, "send a valid API key as `Authorization: Bearer KEY`")


async def _identify(request: Request, public: bool) -> None:
    caller, state = current_caller(), request.app.state
    keys = state.keys
    if not keys:
        state.hosts.check(request.headers)
    if (name := await keys.name_of(request.headers)) is not None:
        caller.client, caller.is_known = state.clients[name], True
        caller.is_admin = keys.is_admin(name)
    if not public:
        require_key()
