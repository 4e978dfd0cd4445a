"""The store's tables of files and batches. A change here needs a migration.

Times are seconds since the epoch. What users wrote is JSON or bytes, since PostgreSQL's text cannot
hold every character.
"""

import secrets
import time

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
)

from serve_app.store.tables import metadata

ROW_BYTES = 1024  # what a file or a batch costs of a quota, besides its content
KEEP_S = 30 * 86_400  # of a file by default and at most, and of a batch after its end

files = Table(
    "files",
    metadata,
    Column("id", Text, primary_key=True),
    Column("client", Text, nullable=False),
    Column("purpose", Text, nullable=False),
    Column("filename", JSON, nullable=False),
    Column("size_bytes", BigInteger, nullable=False),
    Column("is_whole", Boolean, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger, index=True),  # null while a batch writes it
    Index(None, "client", "id"),
)

file_chunks = Table(
    "file_chunks",
    metadata,
    Column("file_id", ForeignKey("files.id"), primary_key=True),
    Column("start", BigInteger, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

TIMES = ("in_progress_at", "cancelling_at", "ended_at")
COUNTS = ("total", "completed", "failed")
TOKENS = ("input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens")

batches = Table(
    "batches",
    metadata,
    Column("id", Text, primary_key=True),
    Column("client", Text, nullable=False),
    Column("endpoint", Text, nullable=False),
    Column("completion_window", Text, nullable=False),
    Column("metadata", JSON, nullable=False),
    Column("size_bytes", Integer, nullable=False),  # what this row costs of the quota
    Column("input_file_id", Text, nullable=False),
    Column("output_file_id", Text),
    Column("error_file_id", Text),
    Column("keep_output_s", Integer, nullable=False),
    Column("status", Text, nullable=False),
    Column("model", JSON),
    Column("errors", JSON),
    Column("waiting_for", JSON),
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger, nullable=False),
    *(Column(name, BigInteger) for name in TIMES),
    *(Column(name, BigInteger, nullable=False, default=0) for name in (*COUNTS, *TOKENS)),
    Column("ingress", Text),  # that holds the lease
    Column("lease_token", Text),
    Column("leased_until", Double, nullable=False, default=0),
    Index(None, "client", "id"),
    Index(None, "ended_at"),
)

# A line is here from its validation until its answer is in a file. Its text stays in the input.
batch_lines = Table(
    "batch_lines",
    metadata,
    Column("batch_id", ForeignKey("batches.id"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("start", BigInteger, nullable=False),
    Column("size_bytes", Integer, nullable=False),
    Column("custom_id_digest", LargeBinary, nullable=False),
    Column("queue", Text, nullable=False),
    Column("prefix_key", LargeBinary, nullable=False),
    Column("reserved_bytes", Integer, nullable=False),  # of the quota, for its line of error
)


def new_id(prefix: str) -> str:
    """Ids sort by age, so a page can start after one that has been deleted since."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"
