"""What the store needs of a database. Every method blocks, so it runs in a thread."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection, Engine

LOCK_WAIT_S = 3


class Database(ABC):
    engine: Engine
    writers: int  # transactions of one process that may write at once

    @contextmanager
    def transaction(self, writes: bool) -> Iterator[Connection]:
        with self.engine.begin() as connection:
            yield connection

    @abstractmethod
    def prepare(self) -> None:
        """Before the first connection, and again after a failure."""

    @abstractmethod
    def lock_for_migration(self, connection: Connection) -> None:
        """Wait for any other process that migrates."""

    @abstractmethod
    def check(self) -> None:
        """Raises StoreUnavailable for a fault that no statement would show."""

    @abstractmethod
    def scrub(self) -> bool:
        """Wipe the remains of deleted rows. False if that must be tried again."""

    @abstractmethod
    def cause_of(self, error: BaseException) -> str:
        """For a client, from the driver's error."""

    def close(self) -> None:
        self.engine.dispose()
