"""The store's tables, but for those of files and batches. A change here needs a migration.

Times are seconds since the epoch. `client` is the name of a key, or "" for keys without one.
"""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)
from sqlalchemy.dialects import postgresql, sqlite

metadata = MetaData(naming_convention={"ix": "ix_%(table_name)s_%(column_0_N_name)s"})

kept_bytes = Table(
    "kept_bytes",
    metadata,
    Column("client", Text, primary_key=True),
    Column("size_bytes", BigInteger, nullable=False),
)

# What each turn added to a conversation's input. `digest` is of all its items up to here.
inputs = Table(
    "inputs",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("parent", Text, index=True),
    Column("size_bytes", BigInteger, nullable=False),  # with its images
    Column("lines", LargeBinary, nullable=False),  # an item's JSON on each
)

input_images = Table(
    "input_images",
    metadata,
    Column("input", Text, ForeignKey("inputs.digest", ondelete="CASCADE"), primary_key=True),
    Column("digest", Text, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

responses = Table(
    "responses",
    metadata,
    Column("id", Text, primary_key=True),
    Column("client", Text, nullable=False),
    Column("is_running", Boolean, nullable=False),
    Column("written_at", Double, nullable=False),  # while it runs, its ingress keeps moving this
    Column("input", Text, index=True),
    Column("event_count", Integer, nullable=False),
    Column("size_bytes", BigInteger, nullable=False),  # with its events, without its input
    Column("output", LargeBinary, nullable=False),  # JSON
    Column("head", LargeBinary, nullable=False),  # JSON of all its other fields
    Index(None, "is_running", "written_at"),
)

response_events = Table(
    "response_events",
    metadata,
    Column("response", Text, ForeignKey("responses.id", ondelete="CASCADE"), primary_key=True),
    Column("last_number", Integer, primary_key=True),
    Column("lines", LargeBinary, nullable=False),  # an event's JSON on each
)

usage = Table(
    "usage",
    metadata,
    Column("client", Text, primary_key=True),
    Column("day", Text, primary_key=True),  # in UTC, as 2030-01-31
    Column("route", Text, primary_key=True),  # "" in a model's own row, which includes its routes'
    Column("model", Text, primary_key=True),
    Column("requests", BigInteger, nullable=False),
    Column("errors", BigInteger, nullable=False),
    Column("fallbacks", BigInteger, nullable=False),
    Column("prompt_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False),
    Column("completion_tokens", BigInteger, nullable=False),
    Column("audio_seconds", BigInteger, nullable=False),
)

# The number of each ingress's latest addition to `usage`.
usage_writers = Table(
    "usage_writers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("number", BigInteger, nullable=False),
    Column("written_at", Double, nullable=False),
)


def upsert(connection: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
    is_sqlite = connection.dialect.name == "sqlite"
    return sqlite.insert(table) if is_sqlite else postgresql.insert(table)
