"""A store in a folder: one SQLite file, which the ingresses of one running fleet share."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from sqlalchemy import Connection, QueuePool, create_engine

from deployments.files.folders import check_owner, private_folder, write_private
from serve_app.store.database import LOCK_WAIT_S, Database
from serve_app.store.errors import StoreUnavailable

FILE_NAME = "store.sqlite"
_PRAGMAS = (
    "synchronous = NORMAL",  # a commit outlives any process, and waits for no disk
    "secure_delete = ON",
    "foreign_keys = ON",
    "temp_store = MEMORY",  # or users' text would spill into the machine's temporary folder
)
_SCRUB_WAIT_S = 0.1  # for readers. Writers wait meanwhile
_CAUSES = {
    sqlite3.SQLITE_BUSY: "it is locked",
    sqlite3.SQLITE_FULL: "its disk is full",
    sqlite3.SQLITE_IOERR: "its disk is full, or fails",
    sqlite3.SQLITE_READONLY: "it is read-only",
    sqlite3.SQLITE_CORRUPT: "its file is damaged",
    sqlite3.SQLITE_NOTADB: "its file is damaged",
}


class Sqlite(Database):
    """`fleet_id` is the same for all ingresses of a running fleet, and differs for any other."""

    writers = 1

    def __init__(self, folder: Path, fleet_id: str) -> None:
        self._path = folder / FILE_NAME
        self._fleet_id = fleet_id.encode()
        self._claim: int | None = None
        self._inode = 0
        self.engine = create_engine(
            "sqlite://", creator=self._connect, poolclass=QueuePool, hide_parameters=True
        )

    @contextmanager
    def transaction(self, writes: bool) -> Iterator[Connection]:
        with self.engine.begin() as connection:
            # A transaction that takes the lock only at its first write cannot wait for it.
            connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield connection

    def prepare(self) -> None:
        if self._is_in_place():
            return
        self.close()
        self._make_folder()
        self._claim_folder()
        # Closing any descriptor of a database drops the process's locks on it, so a file that
        # exists is not opened here. SQLite gives its other files the mode of this one.
        with suppress(FileExistsError):
            write_private(self._path, "")
        for path in self._path.parent.glob(f"{FILE_NAME}*"):
            with suppress(FileNotFoundError):
                check_owner(path)
                path.chmod(0o600)
        with closing(self._connect()) as connection:
            if connection.execute("PRAGMA journal_mode").fetchone() != ("wal",):
                connection.execute("PRAGMA auto_vacuum = FULL")  # deleting gives the disk back
                connection.execute("PRAGMA journal_mode = WAL")
        self._inode = self._path.stat().st_ino

    def lock_for_migration(self, connection: Connection) -> None:
        """A transaction that writes is alone already."""

    def check(self) -> None:
        if not self._is_in_place():  # SQLite would go on writing to it
            raise StoreUnavailable("its file was deleted or replaced")

    def scrub(self) -> bool:
        """`secure_delete` zeroes a page, but the write-ahead log has its earlier versions."""
        with closing(self._connect(_SCRUB_WAIT_S)) as connection:
            is_busy, _, _ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        return not is_busy

    def cause_of(self, error: BaseException) -> str:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        return _CAUSES.get(code, "its file cannot be opened or written. The log has the cause")

    def close(self) -> None:
        super().close()
        if self._claim is not None:
            os.close(self._claim)
        self._claim, self._inode = None, 0

    def _is_in_place(self) -> bool:
        return self._path.exists() and self._path.stat().st_ino == self._inode

    def _make_folder(self) -> None:
        folder = self._path.parent
        if not folder.parent.exists():
            private_folder(folder.parent)
        # A folder that also holds other things, such as a home, keeps its mode.
        if all(path.name.startswith(FILE_NAME) for path in folder.glob("*")):
            private_folder(folder)

    def _claim_folder(self) -> None:
        """Each user holds a shared lock. One that finds itself alone writes its fleet's id."""
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        self._claim = claim = os.open(f"{self._path}-fleet", flags, 0o600)
        with suppress(BlockingIOError):
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.pwrite(claim, self._fleet_id, 0)
            os.ftruncate(claim, len(self._fleet_id))
        fcntl.flock(claim, fcntl.LOCK_SH)
        if os.pread(claim, len(self._fleet_id) + 1, 0) != self._fleet_id:
            self.close()
            raise StoreUnavailable("another fleet is using its folder. Set args.store to another")

    def _connect(self, lock_wait_s: float | None = None) -> sqlite3.Connection:
        uri = f"{self._path.absolute().as_uri()}?mode=rw"  # only `prepare` makes the file
        connection = sqlite3.connect(
            uri, lock_wait_s or LOCK_WAIT_S, isolation_level=None, check_same_thread=False, uri=True
        )
        for pragma in _PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")
        return connection
