"""A store on a PostgreSQL server, which all nodes share. libpq finds the password."""

import psycopg
from sqlalchemy import Connection, create_engine, func, select

from serve_app.store.database import LOCK_WAIT_S, Database

_MIGRATION_LOCK = int.from_bytes(b"fleetsrv")
_CONNECT_TIMEOUT_S = 3
_CAUSES = {
    psycopg.errors.DiskFull: "its disk is full",
    psycopg.errors.LockNotAvailable: "it is locked",
    psycopg.errors.ReadOnlySqlTransaction: "it is read-only",
}


class Postgresql(Database):
    writers = 4

    def __init__(self, url: str) -> None:
        self._url = url
        self.engine = create_engine(
            "postgresql+psycopg://",
            creator=self._connect,
            pool_size=2 * self.writers,
            pool_pre_ping=True,  # so that a restart of the server fails no request afterwards
            hide_parameters=True,
        )

    def prepare(self) -> None:
        """The database is the operator's to make."""

    def lock_for_migration(self, connection: Connection) -> None:
        connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))

    def check(self) -> None:
        """Every fault fails a statement."""

    def scrub(self) -> bool:
        """That is the work of the server's autovacuum."""
        return True

    def cause_of(self, error: BaseException) -> str:
        causes = (cause for kind, cause in _CAUSES.items() if isinstance(error, kind))
        return next(causes, "its server is away, or refuses. The log has the cause")

    def _connect(self) -> psycopg.Connection:
        connection = psycopg.connect(
            self._url,
            connect_timeout=_CONNECT_TIMEOUT_S,
            tcp_user_timeout=10_000,
            keepalives_idle=10,
            client_encoding="utf8",
            fallback_application_name="fleetserve",
        )
        connection.execute(f"SET lock_timeout = '{LOCK_WAIT_S}s'")
        # So that a node that vanishes frees its locks.
        connection.execute("SET idle_in_transaction_session_timeout = '60s'")
        connection.commit()
        return connection
