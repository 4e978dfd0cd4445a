"""Stores for tests: a folder, and a database on a real PostgreSQL server that is started here."""

import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

_DATABASES = itertools.count()


class PostgresqlServer:
    """It listens on a socket in its private folder, and on no port."""

    def __init__(self, folder):
        programs = [shutil.which("initdb"), *Path("/usr/lib/postgresql").glob("*/bin/initdb")]
        if not any(programs):
            pytest.skip("PostgreSQL is not installed")
        self.folder, self._as_user = folder, {"cwd": folder}
        initdb = Path(next(filter(None, programs))).resolve()
        self._postgres = initdb.with_name("postgres")
        if os.geteuid() == 0:  # it refuses to run as root
            user = pwd.getpwnam("nobody")
            os.chown(folder, user.pw_uid, user.pw_gid)
            self._as_user |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        command = [initdb, "data", "-U", "fleet", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"]
        subprocess.run(command, check=True, capture_output=True, **self._as_user)

    def url(self, database):
        return f"postgresql://fleet@/{database}?host={self.folder}"

    def start(self):
        import psycopg

        command = [self._postgres, "-D", "data", "-k", self.folder, "-h", "", "-F"]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, stderr=log, **self._as_user)
        while self.process.poll() is None:
            try:
                return psycopg.connect(self.url("postgres")).close()
            except psycopg.OperationalError:
                time.sleep(0.05)
        pytest.fail((self.folder / "log").read_text())

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait(60)

    def execute(self, statement):
        import psycopg

        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(statement)

    def new_database(self):
        name = f"store{next(_DATABASES)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)


@pytest.fixture(scope="session")
def postgresql():
    # Not under pytest's folder, which `nobody` cannot enter, and whose name is long for a socket.
    with tempfile.TemporaryDirectory(prefix="fleetserve-pg-", dir="/tmp") as folder:
        server = PostgresqlServer(Path(folder))
        server.start()
        yield server
        server.stop()


@pytest.fixture(params=["sqlite", "postgresql"])
def store_arg(request, tmp_path):
    """An `args.store` that nothing has used, of each kind."""
    if request.param == "sqlite":
        return str(tmp_path / "store")
    return request.getfixturevalue("postgresql").new_database()


@pytest.fixture
async def store(store_arg):
    async with opened(store_arg) as store:
        assert store.problem is None
        yield store


@asynccontextmanager
async def opened(store_arg, fleet_id="fleet", **args):
    """As one ingress has it. Open the same `store_arg` again for another ingress, or a restart."""
    from serve_app.config import parse_args
    from serve_app.store.location import locate
    from serve_app.store.store import Store

    config = parse_args({"models": {}, **args})
    store = Store(locate(str(store_arg), True, "fleet", 0), config, fleet_id)
    await store.open()
    try:
        yield store
    finally:
        await store.close()


@asynccontextmanager
async def serving_with(store, *models, **args):
    """As `stand_in_fleet.serving`, for an ingress that has this store."""
    from serve_app.config import parse_args
    from tests.support.stand_in_fleet import serving

    store.config = parse_args({"models": {}, **{k: v for k, v in args.items() if k != "routes"}})
    async with serving(*models, **args) as client:
        before, client.api.state.store = client.api.state.store, store
        try:
            yield client
        finally:
            client.api.state.store = before
