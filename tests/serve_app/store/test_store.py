"""The store on both databases: its quota, its faults and its recovery from each."""

import asyncio
import logging
import os
import shutil
import sqlite3
import stat
from contextlib import closing

import pytest
from sqlalchemy import event

from serve_app.config import ConfigError, parse_args
from serve_app.store import quota
from serve_app.store.errors import OverQuota, StoreUnavailable
from serve_app.store.tables import inputs
from tests.support.stand_in_fleet import until
from tests.support.store import locked, opened

pytestmark = pytest.mark.usefixtures("brisk_store")


def fill(connection):
    connection.execute(inputs.insert(), {"digest": "a", "size_bytes": 0, "lines": bytes(2**20)})


async def test_ingresses_that_charge_at_once_never_pass_the_quota(store_arg):
    async with opened(store_arg) as one, opened(store_arg) as other:
        charges = (each.write(quota.charge, "ann", 3, 50) for each in (one, other) * 15)
        results = await asyncio.gather(*charges, return_exceptions=True)
        assert sum(isinstance(each, OverQuota) for each in results) == 14
        assert await other.read(quota.used_bytes, "ann") == 48
        assert await other.read(quota.used_bytes, "bob") == 0


async def test_a_locked_store_is_read_and_recovers_by_itself(store):
    async with locked(store):
        with pytest.raises(StoreUnavailable, match="it is locked"):
            await store.write(quota.charge, "ann", 1, None)
        assert await store.read(quota.used_bytes, "ann") == 0
        assert store.problem == "it is locked"
    await until(lambda: store.problem is None)
    await store.write(quota.charge, "ann", 1, None)


async def test_a_full_store_says_so_and_loses_nothing(tmp_path):
    async with opened(tmp_path) as store:
        await store.write(quota.charge, "ann", 1, None)
        small = "PRAGMA max_page_count = 100"
        event.listen(store._database.engine, "checkout", lambda opened, *_: opened.execute(small))
        with pytest.raises(StoreUnavailable, match="its disk is full"):
            await store.write(fill)
        assert await store.read(quota.used_bytes, "ann") == 1


async def test_a_server_that_is_away_at_the_start_or_later_is_found_again(postgresql, caplog):
    name = (url := postgresql.new_database()).partition("?")[0].rpartition("/")[2]

    def shut_out(is_shut):
        postgresql.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS {not is_shut}")
        sessions = f"pg_stat_activity WHERE datname = '{name}' AND {is_shut}"
        postgresql.execute(f"SELECT pg_terminate_backend(pid, 60000) FROM {sessions}")

    shut_out(True)
    logging.getLogger("ray.serve").addHandler(caplog.handler)
    async with opened(url) as store:
        for count in (1, 2):
            shut_out(True)
            with pytest.raises(StoreUnavailable, match="server is away") as refusal:
                await store.write(quota.charge, "ann", 1, None)
            assert name not in str(refusal.value) and name in caplog.text
            shut_out(False)
            await until(lambda: store.problem is None)
            await store.write(quota.charge, "ann", 1, None)
            assert await store.read(quota.used_bytes, "ann") == count
    logging.getLogger("ray.serve").removeHandler(caplog.handler)


async def test_a_folder_that_cannot_be_made_or_is_deleted_is_made_when_it_can_be(tmp_path):
    (obstacle := tmp_path / "a file?#%41").touch()
    async with opened(obstacle / "store") as store:
        assert "cannot be opened" in store.problem and str(tmp_path) not in store.problem
        obstacle.unlink()
        await until(lambda: store.problem is None)
        await store.write(quota.charge, "ann", 1, None)
        shutil.rmtree(obstacle)
        await until(lambda: (obstacle / "store/store.sqlite").exists() and not store.problem)
        assert await store.read(quota.used_bytes, "ann") == 0


async def test_a_file_that_is_no_store_is_left_as_it_is(tmp_path):
    (path := tmp_path / "store.sqlite").write_text(text := "Dear diary, " * 500)
    async with opened(tmp_path) as store:
        assert store.problem == "its file is damaged"
    assert path.read_text() == text


async def test_its_files_are_private_and_a_folder_of_other_things_keeps_its_mode(tmp_path):
    def modes(folder):
        return {p.name: stat.S_IMODE(p.stat().st_mode) for p in (folder, *folder.glob("store.*"))}

    files = {f"store.sqlite{end}": 0o600 for end in ("", "-wal", "-shm", "-fleet")}
    tmp_path.chmod(0o755)
    before = os.umask(0)
    try:
        for folder, mode in ((tmp_path / "new", 0o700), (tmp_path, 0o755)):
            async with opened(folder) as store:
                await store.write(fill)
                assert modes(folder) == files | {folder.name: mode}
    finally:
        os.umask(before)


async def test_a_second_fleet_gets_a_folder_only_once_the_first_has_stopped(tmp_path):
    async with opened(tmp_path, "first") as first, opened(tmp_path, "second") as second:
        with pytest.raises(StoreUnavailable, match="another fleet is using its folder"):
            await second.read(quota.used_bytes, "ann")
        await first.write(quota.charge, "ann", 1, None)
        await first.close()
        await until(lambda: second.problem is None)
        assert await second.read(quota.used_bytes, "ann") == 1


async def test_what_was_deleted_beside_a_reader_is_wiped_once_that_has_gone(tmp_path):
    secret = {"digest": "a", "size_bytes": 0, "lines": b"my secret"}
    async with opened(tmp_path) as store:
        await store.write(lambda connection: connection.execute(inputs.insert(), secret).rowcount)
        with closing(sqlite3.connect(tmp_path / "store.sqlite")) as reader:
            reader.executescript("BEGIN; SELECT * FROM inputs")
            await store.write(lambda connection: connection.execute(inputs.delete()).rowcount)
            await store.scrub()
            assert (tmp_path / "store.sqlite-wal").stat().st_size
        await until(lambda: not (tmp_path / "store.sqlite-wal").stat().st_size)
        assert b"my secret" not in (tmp_path / "store.sqlite").read_bytes()


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://ann:hunter2@db/fleet",
        "postgres://ann:hunter2/?#@db/fleet",
        "postgresql://db/fleet?user=ann&password=hunter2",
        "postgresql://db/fleet?sslpassword=hunter2",
        "postgresql+psycopg://ann:hunter2@db/fleet",
        "host=db password=hunter2",
    ],
)
def test_a_password_is_refused_and_not_repeated(url):
    with pytest.raises(ConfigError, match=r"args\.store: must") as refusal:
        parse_args({"models": {}, "store": url})
    assert "hunter2" not in str(refusal.value)
