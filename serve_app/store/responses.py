"""Keeps responses, and the events of those that run in the background. Each is one client's."""

import json
import re
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, delete, insert, select, update

from serve_app.store import inputs, quota
from serve_app.store.tables import response_events, responses

RUNNING = ("queued", "in_progress")
_ID = re.compile(r"resp_[0-9a-f]{24}")
_ROWS_AT_ONCE = 32
_INSERT = insert(responses)
_SMALL_COLUMNS = [column for column in responses.c if column.name not in ("head", "output")]

Response = Mapping[str, Any]
Event = Mapping[str, Any]


@dataclass(frozen=True)
class Owner:
    client: str
    keep_s: float

    def has(self, response_id: str) -> ColumnElement[bool]:
        """What has expired is gone at once, though it is deleted a moment later."""
        safe_id = response_id if _ID.fullmatch(response_id) else ""  # PostgreSQL takes no NUL
        is_own = (responses.c.id == safe_id) & (responses.c.client == self.client)
        return is_own & ~_has_expired(self.keep_s)


def add(
    connection: Connection, client: str, response: Response, sent: inputs.Input, quota_bytes: int
) -> None:
    """Raises OverQuota."""
    row = _columns_of(response)
    row |= {"id": response["id"], "client": client, "input": sent.digest}
    size_bytes = inputs.ROW_BYTES + len(row["head"]) + len(row["output"])
    quota.charge(connection, client, size_bytes, quota_bytes)  # which locks the client, too
    if added_bytes := inputs.add(connection, sent):
        quota.charge(connection, client, added_bytes, quota_bytes)
    connection.execute(_INSERT, row | {"size_bytes": size_bytes, "event_count": 0})


def find(connection: Connection, owner: Owner, response_id: str) -> Row[Any] | None:
    """Its row without the two of JSON, which may be large."""
    return connection.execute(select(*_SMALL_COLUMNS).where(owner.has(response_id))).first()


def read(connection: Connection, owner: Owner, response_id: str) -> Response | None:
    query = select(responses.c.head, responses.c.output).where(owner.has(response_id))
    row = connection.execute(query).first()
    return json.loads(row.head) | {"output": json.loads(row.output)} if row else None


def read_output(connection: Connection, owner: Owner, response_id: str) -> bytes | None:
    return connection.scalar(select(responses.c.output).where(owner.has(response_id)))


def advance(
    connection: Connection,
    owner: Owner,
    response_id: str,
    response: Response | None,
    events: Sequence[Event],
) -> bool:
    """Note that a response still runs, or how it ended. False if it had ended, or is deleted.

    Events that it has already are skipped. The quota is not held against work that has begun.
    """
    quota.lock(connection, owner.client)
    row = find(connection, owner, response_id)
    if not (row and row.is_running):
        return False
    changes: dict[str, Any] = {"written_at": time.time()}
    is_it, added_bytes = responses.c.id == response_id, 0
    if events := [each for each in events if each["sequence_number"] >= row.event_count]:
        lines, last_number = b"\n".join(map(_to_json, events)), events[-1]["sequence_number"]
        chunk = {"response": response_id, "last_number": last_number, "lines": lines}
        connection.execute(insert(response_events), chunk)
        changes["event_count"], added_bytes = last_number + 1, inputs.ROW_BYTES + len(lines)
    if response:
        before = connection.execute(select(responses.c.head, responses.c.output).where(is_it)).one()
        changes |= _columns_of(response)
        added_bytes += len(changes["head"]) + len(changes["output"]) - sum(map(len, before))
    changes["size_bytes"] = row.size_bytes + added_bytes
    connection.execute(update(responses).where(is_it), changes)
    quota.charge(connection, owner.client, added_bytes, None)
    return True


def events_after(connection: Connection, response_id: str, number: int) -> list[dict[str, Any]]:
    """The next few."""
    columns = response_events.c
    query = select(columns.lines).where(columns.response == response_id)
    query = query.where(columns.last_number > number).order_by(columns.last_number)
    chunks = connection.scalars(query.limit(_ROWS_AT_ONCE))
    events = (json.loads(line) for lines in chunks for line in lines.split(b"\n"))
    return [each for each in events if each["sequence_number"] > number]


def silent(connection: Connection, for_s: float, but: Collection[str]) -> Sequence[Row[str, str]]:
    """A few that should be running, and of which nothing has been heard."""
    is_silent = responses.c.is_running.is_(True) & (responses.c.written_at < time.time() - for_s)
    query = select(responses.c.id, responses.c.client).where(is_silent, responses.c.id.not_in(but))
    return connection.execute(query.order_by(responses.c.client).limit(_ROWS_AT_ONCE)).all()


def remove(connection: Connection, owner: Owner, response_id: str) -> bool:
    return bool(_remove(connection, owner.client, owner.has(response_id)))


def remove_expired(connection: Connection, keep_s: float) -> int:
    """A few of one client's. Returns how many it found."""
    query = select(responses.c.id, responses.c.client).where(_has_expired(keep_s))
    rows = connection.execute(query.order_by(responses.c.written_at).limit(_ROWS_AT_ONCE)).all()
    if own := [row.id for row in rows if row.client == rows[0].client]:
        _remove(connection, rows[0].client, responses.c.id.in_(own))
    return len(own)


def _remove(connection: Connection, client: str, which: ColumnElement[bool]) -> int:
    quota.lock(connection, client)
    deleting = delete(responses).where(which).returning(responses.c.input, responses.c.size_bytes)
    rows = connection.execute(deleting).all()
    freed_bytes = sum(row.size_bytes + inputs.release(connection, row.input) for row in rows)
    quota.refund(connection, client, freed_bytes)
    return len(rows)


def _has_expired(keep_s: float) -> ColumnElement[bool]:
    return responses.c.is_running.is_(False) & (responses.c.written_at < time.time() - keep_s)


def _columns_of(response: Response) -> dict[str, Any]:
    return {
        "is_running": response["status"] in RUNNING,
        "written_at": time.time(),
        "head": _to_json({**response, "output": None}),
        "output": _to_json(response["output"]),
    }


def _to_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
