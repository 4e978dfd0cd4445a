"""Counts the bytes that each client keeps, in the transaction that adds or deletes them."""

from sqlalchemy import Connection, select, text

from serve_app.store.errors import OverQuota
from serve_app.store.tables import kept_bytes

# As text, because SQLAlchemy would compile an upsert anew for each response.
_ADD = text(
    "INSERT INTO kept_bytes (client, size_bytes) VALUES (:client, :size_bytes) ON CONFLICT (client)"
    " DO UPDATE SET size_bytes = kept_bytes.size_bytes + excluded.size_bytes RETURNING size_bytes"
)


def charge(connection: Connection, client: str, size_bytes: int, quota_bytes: int | None) -> None:
    """Raises OverQuota, which undoes the transaction. With no quota, it only counts."""
    total = connection.execute(_ADD, {"client": client, "size_bytes": size_bytes}).scalar_one()
    if quota_bytes is not None and total > quota_bytes:
        raise OverQuota(quota_bytes)


def refund(connection: Connection, client: str, size_bytes: int) -> None:
    charge(connection, client, -size_bytes, None)


def lock(connection: Connection, client: str) -> None:
    """Until the transaction ends, any other that charges, refunds or locks this client waits."""
    charge(connection, client, 0, None)


def used_bytes(connection: Connection, client: str) -> int:
    query = select(kept_bytes.c.size_bytes).where(kept_bytes.c.client == client)
    return connection.scalar(query) or 0
