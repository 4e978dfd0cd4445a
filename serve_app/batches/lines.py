"""The lines of a batch that have no answer yet. Each function works in a transaction."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Integer, LargeBinary, Text, case, cast, delete, func, select

from serve_app.batches import leases
from serve_app.batches.files import CHUNK_BYTES, PIECE_BYTES
from serve_app.batches.leases import Lease
from serve_app.batches.tables import batch_lines, file_chunks
from serve_app.store.tables import upsert

PAGE_LINES = 250  # of one transaction
_LINE = batch_lines.c


def add(connection: Connection, lease: Lease, rows: Sequence[dict[str, Any]]) -> None:
    """A validation that is done again finds its earlier rows."""
    leases.hold(connection, lease)
    adding = upsert(connection, batch_lines).values(batch_id=lease.batch_id)
    connection.execute(adding.on_conflict_do_nothing(), rows)


def find_repeats(connection: Connection, batch_id: str, most: int) -> list[tuple[int, int]]:
    """The number of each line whose custom_id an earlier one has, and that one's."""
    first = func.min(_LINE.number).over(partition_by=_LINE.custom_id_digest).label("first")
    found = select(_LINE.number, first).where(_LINE.batch_id == batch_id).subquery()
    query = select(found).where(found.c.number != found.c.first).order_by(found.c.number)
    return [(number, earlier) for number, earlier in connection.execute(query.limit(most))]


def in_order(connection: Connection, batch_id: str) -> dict[str, Sequence[int]]:
    """Their numbers by queue, in the order to run them: four bytes of memory for a line."""
    own = _LINE.batch_id == batch_id
    orders: dict[str, Sequence[int]] = {}
    for queue in connection.scalars(select(_LINE.queue).where(own).distinct()).all():
        numbers = select(_LINE.number).where(own, _LINE.queue == queue)
        ordered = numbers.order_by(_LINE.prefix_key, _LINE.number).subquery()
        # As one row. Beside a busy event loop, a thread waits for the GIL after each that it reads.
        text = connection.scalar(select(func.aggregate_strings(cast(ordered.c.number, Text), ",")))
        orders[queue] = array("I", map(int, text.split(",") if text else ()))
    return orders


def read(
    connection: Connection, batch_id: str, file_id: str, numbers: Sequence[int]
) -> dict[int, bytes | None]:
    """The text of the first few of these lines. It is None for one that has its answer."""
    own = _LINE.batch_id == batch_id
    query = select(_LINE.number, _LINE.size_bytes).where(own, _LINE.number.in_(numbers))
    sizes = dict(connection.execute(query).all())
    page, page_bytes = [], 0
    for number in numbers:
        page.append(number)
        if (page_bytes := page_bytes + sizes.get(number, 0)) >= PIECE_BYTES:
            break
    chunk, end = file_chunks.c, _LINE.start + _LINE.size_bytes
    first = case((_LINE.start > chunk.start, _LINE.start), else_=chunk.start)
    at, length = cast(first - chunk.start + 1, Integer), cast(end - first, Integer)
    overlaps = chunk.file_id == file_id, chunk.start > _LINE.start - CHUNK_BYTES, chunk.start < end
    slices = select(_LINE.number, func.substr(chunk.data, at, length, type_=LargeBinary))
    slices = slices.where(own, _LINE.number.in_(page), *overlaps)
    parts = defaultdict(list)
    for number, part in connection.execute(slices.order_by(_LINE.number, chunk.start)):
        parts[number].append(part)
    return {number: b"".join(parts[number]) if number in sizes else None for number in page}


def remove(connection: Connection, batch_id: str, numbers: Sequence[int]) -> dict[int, int]:
    """The reserved bytes of each that was still there, by its number."""
    removing = delete(batch_lines).where(_LINE.batch_id == batch_id, _LINE.number.in_(numbers))
    removed = connection.execute(removing.returning(_LINE.number, _LINE.reserved_bytes))
    return dict(removed.all())


def discard_some(connection: Connection, lease: Lease) -> int:
    """For a batch that has failed its validation. Returns how many."""
    leases.hold(connection, lease)
    own = _LINE.batch_id == lease.batch_id
    some = select(_LINE.number).where(own).limit(10 * PAGE_LINES)
    return connection.execute(delete(batch_lines).where(own, _LINE.number.in_(some))).rowcount
