"""Finds and lists what belongs to the caller."""

import re
from collections.abc import Callable
from typing import Any

from fastapi import HTTPException, Request
from sqlalchemy import ColumnElement, Connection, Row, Table, select

from deployments.errors import InvalidRequest
from serve_app.http.errors import Json
from serve_app.routing.clients import current_caller
from serve_app.store.store import Store

_ID = re.compile(r"(file-|batch_)[0-9a-f]{32}")


def store_of(request: Request) -> Store:
    return request.app.state.store


def owner() -> str:
    return current_caller().client.name


def checked(kind: str, wanted_id: str) -> str:
    """Any other text is no id of ours, and may be one that a database refuses."""
    if not _ID.fullmatch(wanted_id):
        raise _missing(kind, wanted_id)
    return wanted_id


def found(kind: str, wanted_id: str, row: Row[Any] | None) -> Row[Any]:
    if row is None:
        raise _missing(kind, wanted_id)
    return row


async def page_of(
    request: Request,
    table: Table,
    condition: ColumnElement[bool],
    describe: Callable[[Row[Any]], dict[str, Any]],
    after: str | None,
    limit: int,
    is_newest_first: bool = True,
) -> Json:
    order = table.c.id.desc() if is_newest_first else table.c.id
    query = select(table).where(condition).order_by(order).limit(limit + 1)
    if after:
        if not _ID.fullmatch(after):
            raise InvalidRequest("must be an id from an earlier page", "after")
        query = query.where(table.c.id < after if is_newest_first else table.c.id > after)

    def read(connection: Connection) -> Json:
        rows = connection.execute(query).all()
        data = [describe(row) for row in rows[:limit]]
        first_id, last_id = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        ends = {"first_id": first_id, "last_id": last_id, "has_more": len(rows) > limit}
        return Json({"object": "list", "data": data, **ends})

    return await store_of(request).read(read)


def _missing(kind: str, wanted_id: str) -> HTTPException:
    return HTTPException(404, f"you have no {kind} '{wanted_id[:100]}', or it has expired")
