"""The routes of a response that is stored. To anyone but its client, there is no such response."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal, TypeVar

from fastapi import HTTPException, Query, Request, Response
from sqlalchemy import Connection

from deployments.errors import InvalidRequest
from serve_app.api.responses.background import end_early
from serve_app.api.responses.input_items import Page, list_page
from serve_app.api.responses.output import error_event
from serve_app.api.responses.recall import WHY_MISSING, owner_in
from serve_app.http.blocks import Event, frames_of
from serve_app.http.dialect import dialect
from serve_app.http.errors import Json, openai_error
from serve_app.http.openapi import OPENAI_ERRORS
from serve_app.http.sse import EventStream
from serve_app.store import responses
from serve_app.store.responses import Owner
from serve_app.store.store import Store

T = TypeVar("T")

_POLL_PERIOD_S = 0.1

routes = dialect("Responses", openai_error)
routes.responses = OPENAI_ERRORS


@routes.get("/v1/responses/{response_id}", summary="Read a stored response, or resume its stream")
async def retrieve(
    response_id: str,
    request: Request,
    stream: bool = False,
    starting_after: Annotated[int, Query(ge=-1, lt=2**31)] = -1,
) -> Response:
    """Only a `background` response has a stream to resume."""
    store: Store = request.app.state.store
    response = _found(await store.read(responses.read, owner_in(store), response_id), response_id)
    if not stream:
        return Json(response)
    _require_background(response, "streamed again")
    return await follow(store, response_id, starting_after)


@routes.delete("/v1/responses/{response_id}", summary="Delete a stored response")
async def delete(response_id: str, request: Request) -> Json:
    store: Store = request.app.state.store
    _found(await store.write(responses.remove, owner_in(store), response_id), response_id)
    request.app.state.background.stop(response_id)
    await store.scrub()
    return Json({"id": response_id, "object": "response", "deleted": True})


@routes.post("/v1/responses/{response_id}/cancel", summary="Cancel a background response")
async def cancel(response_id: str, request: Request) -> Json:
    """One that has ended stays as it is."""
    store: Store = request.app.state.store
    ended = await store.write(end_early, owner_in(store), response_id, {"status": "cancelled"})
    _require_background(_found(ended, response_id), "cancelled")
    request.app.state.background.stop(response_id)
    return Json(ended)


@routes.get("/v1/responses/{response_id}/input_items", summary="List a stored response's input")
async def input_items(
    response_id: str,
    request: Request,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Json:
    """With its history. Images come only with `include[]=message.input_image.image_url`."""
    store: Store = request.app.state.store
    included = [
        *request.query_params.getlist("include[]"),
        *request.query_params.getlist("include"),
    ]
    page = Page(after, limit, order == "desc", "message.input_image.image_url" in included)
    return Json(
        _found(await store.read(list_page, owner_in(store), response_id, page), response_id)
    )


async def follow(store: Store, response_id: str, after: int = -1) -> Response:
    """A background response's events, until it ends. Hanging up does not stop it."""
    owner = owner_in(store)

    async def frames() -> AsyncGenerator[str, None]:
        nonlocal after
        while True:
            events, is_running = await store.read(_next_events, owner, response_id, after)
            yield frames_of(events)
            if events:
                after = events[-1]["sequence_number"]
            elif is_running:
                await asyncio.sleep(_POLL_PERIOD_S)
            else:
                return

    return await EventStream(
        frames(), lambda problem: frames_of([error_event(problem, after + 1)])
    ).opened()


def _next_events(
    connection: Connection, owner: Owner, response_id: str, after: int
) -> tuple[list[Event], bool]:
    row = _found(responses.find(connection, owner, response_id), response_id)
    has_more = row.event_count > after + 1
    return responses.events_after(
        connection, response_id, after
    ) if has_more else [], row.is_running


def _found(value: T | None, response_id: str) -> T:
    if not value:
        raise HTTPException(404, f"there is no response '{response_id[:100]}'. {WHY_MISSING}")
    return value


def _require_background(response: Any, action: str) -> None:
    if not response["background"]:
        raise InvalidRequest(f"only a response that was made with `background` can be {action}")
