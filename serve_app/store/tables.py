"""The store's tables, but for those of files and batches. A change here needs a migration.

Times are seconds since the epoch. `client` is the name of a key, or "" for keys without one.
"""

from sqlalchemy import BigInteger, Column, Connection, MetaData, Table, Text
from sqlalchemy.dialects import postgresql, sqlite

metadata = MetaData(naming_convention={"ix": "ix_%(table_name)s_%(column_0_N_name)s"})

kept_bytes = Table(
    "kept_bytes",
    metadata,
    Column("client", Text, primary_key=True),
    Column("size_bytes", BigInteger, nullable=False),
)


def upsert(connection: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
    is_sqlite = connection.dialect.name == "sqlite"
    return sqlite.insert(table) if is_sqlite else postgresql.insert(table)
