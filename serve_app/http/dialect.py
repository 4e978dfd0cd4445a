"""The router that every dialect builds on: it checks the key and the body, and formats errors.

When a route falls back, the dialect's handler runs again with the next model. So all that a reply
takes from its model, such as its name and its defaults, is that of the one which answers.
"""

import secrets
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from deployments.errors import FleetError, InvalidRequest, UnknownModel
from deployments.protocol.specs import Kind
from serve_app.http.body import ValidatedRequest
from serve_app.http.conversation_key import conversation_key
from serve_app.http.errors import Json, Problem, detail_error, to_problem
from serve_app.http.sse import EventStream
from serve_app.routing.clients import CALLER_KEY, current_caller
from serve_app.routing.model_table import Fleet
from serve_app.routing.router import Model

Answer = TypeVar("Answer")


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
                        return await with_fallback(partial(handle, request))
                    except UnknownModel:  # its adapter may have come a moment ago
                        adapters = fleet_of(request).adapters
                        if not (self.body_field and adapters.are_configured):
                            raise
                    await adapters.refresh()
                    return await with_fallback(partial(handle, request))
                except ClientDisconnect:
                    return Response(status_code=499)
                except Exception as error:
                    return format_error(to_problem(error))

            return guarded

    return APIRouter(route_class=Route, tags=[tag], default_response_class=Json)


def fleet_of(request: Request) -> Fleet:
    return request.app.state.fleet


def model_for(
    request: Request,
    *kinds: Kind,
    name: str | None = None,
    sticks_to: Sequence[Mapping[str, Any]] = (),
    splits: bool = True,
) -> Model:
    """The model named in the path, else the one that the body names, else the default.

    Of a route, it is the one to try now. The messages in `sticks_to` choose the side of its split,
    and without them chance does. A GET takes the heaviest side, as does one that never `splits`.
    """
    require_key()
    caller, fleet = current_caller(), fleet_of(request)
    in_path, is_work = request.path_params.get("name"), request.method == "POST"
    meant = caller.routing.route if caller.routing else fleet.permitted(in_path or name, kinds)
    if not caller.routing and meant in fleet.routes.specs:
        key = secrets.token_bytes()
        if sticks_to:
            key = conversation_key(caller.client.name, sticks_to)
        caller.routing = fleet.routes.begin(meant, key if is_work and splits else None, caller)
    if caller.routing:
        model, names = caller.routing.choose(starts_idle=is_work), [meant]
    else:
        model = fleet.find(meant)
        names = [model.name, model.source, *model.aliases]
    if in_path and name and name not in names:
        raise InvalidRequest(f"is '{name[:100]}', but the path names '{in_path}'", "model")
    caller.model = model.name
    return model


async def with_fallback(answer: Callable[[], Awaitable[Answer]]) -> Answer:
    """Calls `answer` again for as long as the request's route passes it to another model."""
    caller = current_caller()

    def falls_back(error: FleetError) -> bool:
        return caller.routing is not None and caller.routing.fall_back(error)

    async def instead(error: FleetError) -> Any:
        if not falls_back(error):
            raise error
        return await with_fallback(answer)

    try:
        response = await answer()
    except FleetError as error:
        if not falls_back(error):
            raise
        return await with_fallback(answer)
    if caller.routing and isinstance(response, EventStream):
        response.instead = response.instead or instead
    return response


def require_key() -> None:
    if not current_caller().is_known:
        raise HTTPException(401, "send a valid API key as `Authorization: Bearer KEY`")


async def _identify(request: Request, public: bool) -> None:
    if CALLER_KEY in request.scope:
        return
    caller, state = current_caller(), request.app.state
    keys = state.keys
    if not keys:
        state.hosts.check(request.headers)
    if (name := await keys.name_of(request.headers)) is not None:
        caller.client, caller.is_known = state.clients[name], True
        caller.is_admin = keys.is_admin(name)
    if not public:
        require_key()
