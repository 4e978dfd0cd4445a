"""Stores for tests: a folder, and a database on a real PostgreSQL server that is started here."""

import itertools
import os
import pwd
import shutil
import signal
import sqlite3
import subprocess
import tempfile
import time
from contextlib import asynccontextmanager, closing
from pathlib import Path
from types import SimpleNamespace

import pytest

KEYS = {"ann": "sk-4f1d9c0b7a0", "bob": "sk-4f1d9c0b7a1", "root": "sk-4f1d9c0b7a2"}
ANN, BOB, ROOT = ({"X-API-Key": key} for key in KEYS.values())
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


@pytest.fixture
def named_keys(monkeypatch):
    monkeypatch.setenv("FLEETSERVE_API_KEYS", "\n".join(f"{n}: {key}" for n, key in KEYS.items()))


@pytest.fixture
def brisk_store(monkeypatch):
    """It retries and sweeps often, and a slow machine fails none of its writes."""
    for name, value in {
        "store.store._RETRY_PERIOD_S": 0.02,
        "store.store._TIMEOUT_S": 60,
        "store.sqlite.LOCK_WAIT_S": 60,
        "store.postgresql.LOCK_WAIT_S": 60,
        "api.responses.saving.WAIT_S": 60,
        "api.responses.background._WRITE_PERIOD_S": 0.01,
        "api.responses.background._QUIET_PERIOD_S": 0.05,
    }.items():
        monkeypatch.setattr(f"serve_app.{name}", value)


@asynccontextmanager
async def locked(store, wait_ms=20):
    """Another program keeps every writer out. Meanwhile, the store waits this long for a lock."""
    import psycopg
    from sqlalchemy import event

    engine, folder = store._database.engine, store.location.folder
    setting = "PRAGMA busy_timeout" if folder else "SET lock_timeout"

    def set_wait(connection, *_):
        connection.execute(f"{setting} = {wait_ms}")

    event.listen(engine, "checkout", set_wait)
    if folder:
        other, locking = sqlite3.connect(folder / "store.sqlite", 60), "BEGIN EXCLUSIVE"
    else:
        other = psycopg.connect(store.location.url)
        locking = "LOCK kept_bytes, usage_writers IN EXCLUSIVE MODE"
    with closing(other):
        other.execute(locking)
        yield
    wait_ms = 60_000


async def count_rows(store):
    """Of all that responses are made of."""
    from sqlalchemy import text

    tables = ("responses", "response_events", "inputs", "input_images")
    query = text("SELECT " + " + ".join(f"(SELECT count(*) FROM {table})" for table in tables))
    return await store.read(lambda connection: connection.scalar(query))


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
    from serve_app.ingress import use_store
    from tests.support.stand_in_fleet import serving

    store.config = parse_args({"models": {}, **{k: v for k, v in args.items() if k != "routes"}})
    async with serving(*models, **args) as client:
        state, before = client.api.state, client.api.state.store
        use_store(client.api, store)
        state.fleet.on_counts = state.usage.add
        try:
            yield client
        finally:
            use_store(client.api, before)


@asynccontextmanager
async def sdk_on(store, replica, **args):
    """An ingress in front of one chat replica, and the `openai` SDK with Ann's key."""
    import openai

    from tests.support.stand_in_fleet import model_on

    async with serving_with(store, model_on(replica), **args) as http:
        url = str(http.base_url.join("/v1"))
        async with openai.AsyncOpenAI(base_url=url, api_key=KEYS["ann"], max_retries=0) as sdk:
            yield SimpleNamespace(sdk=sdk, http=http, api=http.api, requests=replica.requests)
