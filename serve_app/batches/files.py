"""Files in the store, as chunks, so that every node has them and none holds one in memory.

A file is seen only while it is whole and has not expired. Deleting one makes it expire. Its bytes
go at once, or when the last batch that reads it has ended.
"""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import IO, Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    Update,
    and_,
    delete,
    exists,
    func,
    insert,
    select,
    update,
)

from deployments.errors import FleetError
from serve_app.batches.patient_store import PatientStore
from serve_app.batches.tables import ROW_BYTES, batches, file_chunks, files, new_id
from serve_app.store import quota
from serve_app.store.errors import StoreUnavailable
from serve_app.store.store import Store

MAX_FILE_BYTES = 200 * 2**20
CHUNK_BYTES = 64 * 2**10  # small, since a line is read by reading its chunks
PIECE_BYTES = 2**20  # of one transaction
_ABANDONED_AFTER_S = 60  # an upload whose ingress has written nothing for so long
_tidying: set[asyncio.Task[None]] = set()


def visible_to(client: str) -> ColumnElement[bool]:
    return and_(files.c.client == client, files.c.is_whole, files.c.expires_at > int(time.time()))


def find(connection: Connection, client: str, file_id: str) -> Row[Any] | None:
    query = select(files).where(files.c.id == file_id, visible_to(client))
    return connection.execute(query).first()


async def upload(
    store: Store, client: str, filename: str, content: IO[bytes], keep_s: int
) -> Row[Any]:
    """If this fails or is cancelled, nothing stays."""
    file_id, size_bytes = new_id("file-"), content.seek(0, 2)

    def begin(connection: Connection) -> None:
        quota.charge(connection, client, ROW_BYTES + size_bytes, store.quota_bytes(client))
        add(connection, file_id, client, "batch", filename, size_bytes, _soon())

    def copy(connection: Connection, start: int) -> None:
        _keep_uploading(connection, file_id)
        content.seek(start)
        _write(connection, file_id, start, content.read(PIECE_BYTES))

    def end(connection: Connection) -> Row[Any]:
        _keep_uploading(connection, file_id)
        return publish(connection, file_id, keep_s)

    try:
        await store.write(begin)
        for start in range(0, size_bytes, PIECE_BYTES):
            await store.write(copy, start)
        return await store.write(end)
    except BaseException:
        _tidying.add(task := asyncio.create_task(_discard(store, file_id)))
        task.add_done_callback(_tidying.discard)
        raise


async def read(store: Store | PatientStore, file_id: str) -> AsyncGenerator[bytes, None]:
    start, size_bytes = 0, await store.read(_size_of, file_id)
    while start != size_bytes:
        yield (piece := await store.read(_read_piece, file_id, start))
        start += len(piece)


def _size_of(connection: Connection, file_id: str) -> int | None:
    return connection.scalar(select(files.c.size_bytes).where(files.c.id == file_id))


def _read_piece(connection: Connection, file_id: str, start: int) -> bytes:
    """About PIECE_BYTES, from the start of a chunk."""
    within = file_chunks.c.start.between(start, start + PIECE_BYTES - 1)
    query = select(file_chunks.c.data).where(file_chunks.c.file_id == file_id, within)
    if not (piece := b"".join(connection.scalars(query.order_by(file_chunks.c.start)))):
        raise FleetError(f"{file_id} was deleted while it was being read")
    return piece


async def remove(store: Store, file_id: str) -> None:
    await store.write(expire, file_id)
    with suppress(StoreUnavailable):  # the sweep does the rest
        while await store.write(sweep, file_id):
            pass
        await store.scrub()


def add(
    connection: Connection,
    file_id: str,
    client: str,
    purpose: str,
    filename: str,
    size_bytes: int = 0,
    expires_at: int | None = None,
) -> None:
    """One that is not whole yet. The caller charges its size, and ROW_BYTES."""
    names = {"id": file_id, "client": client, "purpose": purpose, "filename": filename}
    times = {"created_at": int(time.time()), "expires_at": expires_at}
    connection.execute(
        insert(files), {**names, **times, "size_bytes": size_bytes, "is_whole": False}
    )


def append(connection: Connection, file_id: str, data: bytes) -> None:
    """The caller charges for it."""
    grown = _update(file_id).values(size_bytes=files.c.size_bytes + len(data))
    size_bytes = connection.execute(grown.returning(files.c.size_bytes)).scalar_one()
    _write(connection, file_id, size_bytes - len(data), data)


def publish(connection: Connection, file_id: str, keep_s: int) -> Row[Any]:
    now = int(time.time())
    whole = _update(file_id).values(is_whole=True, created_at=now, expires_at=now + keep_s)
    return connection.execute(whole.returning(files)).one()


def expire(connection: Connection, file_id: str) -> None:
    connection.execute(_update(file_id).values(expires_at=0))


def sweep(connection: Connection, file_id: str | None = None) -> int:
    """Delete a piece of an expired file, or its row once it is empty. 0 if there is none."""
    is_read = exists().where(batches.c.input_file_id == files.c.id, batches.c.ended_at.is_(None))
    query = select(files).where(files.c.expires_at <= int(time.time()), ~is_read).limit(1)
    query = query.where(files.c.id == file_id) if file_id else query
    if not (file := connection.execute(query.with_for_update(of=files)).first()):
        return 0
    own = file_chunks.c.file_id == file.id
    last = connection.scalar(select(func.max(file_chunks.c.start)).where(own)) or 0
    # From the end, where SQLite can shrink its file without moving pages.
    connection.execute(delete(file_chunks).where(own, file_chunks.c.start > last - PIECE_BYTES))
    if last < PIECE_BYTES:
        connection.execute(delete(files).where(files.c.id == file.id))
        quota.refund(connection, file.client, ROW_BYTES + file.size_bytes)
    return 1


async def _discard(store: Store, file_id: str) -> None:
    with suppress(StoreUnavailable):  # it expires soon in any case
        await remove(store, file_id)


def _keep_uploading(connection: Connection, file_id: str) -> None:
    is_open = files.c.expires_at > int(time.time())
    if not connection.execute(_update(file_id).where(is_open).values(expires_at=_soon())).rowcount:
        raise StoreUnavailable("it was too slow to take the file")


def _write(connection: Connection, file_id: str, start: int, data: bytes) -> None:
    chunks = [
        {"file_id": file_id, "start": start + at, "data": data[at : at + CHUNK_BYTES]}
        for at in range(0, len(data), CHUNK_BYTES)
    ]
    connection.execute(insert(file_chunks), chunks)


def _update(file_id: str) -> Update:
    return update(files).where(files.c.id == file_id)


def _soon() -> int:
    return int(time.time()) + _ABANDONED_AFTER_S
