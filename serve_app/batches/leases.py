"""Which ingress runs a batch. One that stops renewing its lease loses the batch to another.

Every write for a batch first locks its row and checks the lease's token, so an ingress that was
only slow can do no harm. Clocks decide when a batch moves, and never what is written.
"""

import secrets
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row, Select, Update, bindparam, func, or_, select, update

from serve_app.batches.tables import batches

LEASE_S = 15.0
RUNNING_PER_CLIENT = 32  # its later batches stay `validating` meanwhile


class LeaseLost(Exception):
    """Another ingress has the batch, or it has ended."""


@dataclass(frozen=True)
class Lease:
    batch_id: str
    token: str


def find_free(connection: Connection, ingress: str, own: Collection[str]) -> list[str]:
    """The batches that this ingress should take, besides its `own`."""
    found = connection.scalars(_FREE, {"now": time.time(), "ingress": ingress})
    return [batch_id for batch_id in found if batch_id not in own]


def take(connection: Connection, ingress: str, batch_id: str) -> Row[Any] | None:
    now = time.time()
    is_free = batches.c.ended_at.is_(None), batches.c.leased_until < now
    lease = {"ingress": ingress, "lease_token": secrets.token_hex(8), "leased_until": now + LEASE_S}
    taking = update(batches).where(batches.c.id == batch_id, *is_free).values(lease)
    return connection.execute(taking.returning(batches)).first()


def renew(connection: Connection, waits: Mapping[Lease, str | None]) -> dict[Lease, str | None]:
    """Notes what each batch waits for. Gives its status, or None if the lease is lost."""
    until = time.time() + LEASE_S
    return {
        lease: connection.scalar(
            change(lease).values(leased_until=until, waiting_for=wait).returning(batches.c.status)
        )
        for lease, wait in waits.items()
    }


def release(connection: Connection, lease: Lease) -> None:
    connection.execute(change(lease).values(lease_token=None, leased_until=0, waiting_for=None))


def hold(connection: Connection, lease: Lease) -> Row[Any]:
    """The batch, which nobody else can change until the transaction ends. Raises LeaseLost."""
    query = select(batches).filter_by(id=lease.batch_id, lease_token=lease.token)
    if not (batch := connection.execute(query.with_for_update()).first()):
        raise LeaseLost
    return batch


def change(lease: Lease) -> Update:
    return update(batches).filter_by(id=lease.batch_id, lease_token=lease.token)


def _free() -> Select[Any]:
    """One ingress runs all of a client's batches, so it can share the client's limits out."""
    now, is_open = bindparam("now", type_=batches.c.leased_until.type), batches.c.ended_at.is_(None)
    is_ending = or_(batches.c.status == "cancelling", batches.c.expires_at <= now)
    order = is_ending.desc(), batches.c.id
    turn = func.row_number().over(partition_by=batches.c.client, order_by=order)
    ranked = select(batches.c.id, batches.c.client, batches.c.leased_until, turn.label("turn"))
    waiting = ranked.where(is_open).subquery()
    elsewhere = select(batches.c.client).where(
        is_open, batches.c.leased_until >= now, batches.c.ingress != bindparam("ingress")
    )
    return select(waiting.c.id).where(
        waiting.c.turn <= RUNNING_PER_CLIENT,
        waiting.c.leased_until < now,
        waiting.c.client.not_in(elsewhere),
    )


_FREE = _free()
