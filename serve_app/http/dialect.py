"""The router that every dialect builds on: it checks the key and the body, and words the errors."""

from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from deployments.specs import Kind
from serve_app.http.errors import Json, Problem, detail_error, to_problem
from serve_app.http.limits import MAX_BODY_BYTES, MAX_JSON_DEPTH
from serve_app.routing.model_table import Fleet
from serve_app.routing.router import Model


def dialect(
    tag: str, format_error: Callable[[Problem], Response] = detail_error, public: bool = False
) -> APIRouter:
    """Routes with one error envelope. `public` ones need no API key."""

    class Route(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle: Callable[[Request], Awaitable[Response]] = super().get_route_handler()

            async def guarded(request: Request) -> Response:
                try:
                    if not public:
                        request.app.state.keys.check(request)
                    if self.body_field:
                        request = await _JsonRequest(request.scope, request.receive).read()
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
    return fleet_of(request).find(request.path_params.get("name", name), kinds)


class _JsonRequest(Request):
    """Reads a body within the limits, and as strict JSON: no NaN and no lone surrogate."""

    async def read(self) -> "_JsonRequest":
        too_large = HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES} bytes")
        if int(self.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        body = bytearray()
        async for chunk in self.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
        # Other types are what a foreign web page can send without the browser asking first.
        if "json" not in self.headers.get("content-type", "json").lower():
            raise HTTPException(415, "send the body with `Content-Type: application/json`")
        self._bytes = bytes(body).removeprefix(b"\xef\xbb\xbf")
        try:
            self._value = from_json(self._bytes, allow_inf_nan=False)
            _check_depth(self._value)
        except ValueError as error:
            violation = {"loc": ("body",), "msg": f"invalid JSON: {error}", "type": "json_invalid"}
            raise RequestValidationError([violation]) from None
        return self

    async def body(self) -> bytes:
        return self._bytes

    async def json(self) -> Any:
        return self._value


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return
        level = [x for each in containers for x in (each.values() if type(each) is dict else each)]
    raise ValueError(f"nested more than {MAX_JSON_DEPTH} levels deep")
