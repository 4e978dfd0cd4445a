"""A batch's row, from its creation to its end. Each function is one transaction.

Those with a lease may be repeated, as they are when the store's answer was lost.
"""

import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Row, delete, func, insert, select, update

from deployments.errors import InvalidRequest
from serve_app.batches import files, leases, lines
from serve_app.batches.answers import Answer
from serve_app.batches.leases import Lease
from serve_app.batches.tables import KEEP_S, ROW_BYTES, batch_lines, batches, new_id
from serve_app.batches.tables import files as files_table
from serve_app.store import quota

_FILE_COLUMNS = {"output": "output_file_id", "error": "error_file_id"}


def create(
    connection: Connection, client: str, fields: Mapping[str, Any], window_s: int, quota_bytes: int
) -> Row[Any] | None:
    """None if the client has no such input file."""
    wanted = files_table.c.id == fields["input_file_id"], files.visible_to(client)
    purpose = connection.scalar(select(files_table.c.purpose).where(*wanted).with_for_update())
    if purpose is None:
        return None
    if purpose != "batch":
        raise InvalidRequest("is a batch's output, and holds no requests", "input_file_id")
    size_bytes, now = ROW_BYTES + len(json.dumps(fields["metadata"])), int(time.time())
    quota.charge(connection, client, size_bytes, quota_bytes)
    row = {"id": new_id("batch_"), "client": client, "size_bytes": size_bytes, **fields}
    row |= {"status": "validating", "created_at": now, "expires_at": now + window_s}
    return connection.execute(insert(batches).values(row).returning(batches)).one()


def find(connection: Connection, client: str, batch_id: str) -> Row[Any] | None:
    return connection.execute(select(batches).filter_by(id=batch_id, client=client)).first()


def cancel(connection: Connection, client: str, batch_id: str) -> Row[Any] | None:
    own = update(batches).filter_by(id=batch_id, client=client, ended_at=None, cancelling_at=None)
    connection.execute(own.values(status="cancelling", cancelling_at=int(time.time())))
    return find(connection, client, batch_id)


def begin(connection: Connection, lease: Lease, model: str | None, quota_bytes: int) -> None:
    """Its lines are valid. Room is kept for an error for each, so it can always end."""
    batch = leases.hold(connection, lease)
    if batch.in_progress_at:
        return
    sums = select(func.count(), func.sum(batch_lines.c.reserved_bytes))
    total, reserved_bytes = connection.execute(sums.filter_by(batch_id=batch.id)).one()
    quota.charge(connection, batch.client, reserved_bytes + 2 * ROW_BYTES, quota_bytes)
    changes = {"total": total, "model": model, "in_progress_at": int(time.time())}
    changes["status"] = "cancelling" if batch.cancelling_at else "in_progress"
    for kind, column in _FILE_COLUMNS.items():
        changes[column] = file_id = new_id("file-")
        files.add(connection, file_id, batch.client, "batch_output", f"{batch.id}_{kind}.jsonl")
    connection.execute(leases.change(lease).values(changes))


def save(
    connection: Connection, lease: Lease, answers: Sequence[Answer], quota_bytes: int | None
) -> None:
    """A line's answer enters a file as its row goes, so no line gets two, and none is lost."""
    batch = leases.hold(connection, lease)
    reserved = lines.remove(connection, batch.id, [answer.number for answer in answers])
    if not (new := [answer for answer in answers if answer.number in reserved]):
        return
    size_bytes = sum(len(answer.text) for answer in new) - sum(reserved.values())
    quota.charge(connection, batch.client, size_bytes, quota_bytes if size_bytes > 0 else None)
    counts: Counter[str] = Counter()
    for answer in new:
        counts.update(answer.tokens)
        counts["completed" if answer.is_success else "failed"] += 1
    for file_id, is_success in ((batch.output_file_id, True), (batch.error_file_id, False)):
        if text := b"".join(answer.text for answer in new if answer.is_success == is_success):
            files.append(connection, file_id, text)
    added = {name: batches.c[name] + count for name, count in counts.items()}
    connection.execute(leases.change(lease).values(added))


def end(
    connection: Connection, lease: Lease, status: str, errors: list[dict[str, Any]] | None = None
) -> None:
    """It has no line left. Its files appear, unless they are empty."""
    batch = leases.hold(connection, lease)
    changes = {"status": "cancelled" if batch.cancelling_at else status, "errors": errors}
    for column, count in zip(_FILE_COLUMNS.values(), (batch.completed, batch.failed), strict=True):
        if count:
            files.publish(connection, batch._mapping[column], batch.keep_output_s)
        elif batch.in_progress_at:
            files.expire(connection, batch._mapping[column])
            changes[column] = None
    connection.execute(leases.change(lease).values(**changes, ended_at=int(time.time())))
    leases.release(connection, lease)


def sweep(connection: Connection) -> int:
    old = select(batches.c.id).where(batches.c.ended_at <= int(time.time()) - KEEP_S).limit(100)
    deleting = delete(batches).where(batches.c.id.in_(old))
    deleted = connection.execute(deleting.returning(batches.c.client, batches.c.size_bytes)).all()
    for client, size_bytes in deleted:
        quota.refund(connection, client, size_bytes)
    return len(deleted)
