"""The migrations, and stores that other releases wrote."""

import asyncio
import json
import sqlite3
from contextlib import AsyncExitStack, closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from deployments.protocol.messages import Image
from serve_app.store import quota, schema
from serve_app.store.tables import metadata
from tests.support.pictures import plain
from tests.support.scripted_replica import ScriptedReplica
from tests.support.store import ANN, opened, sdk_on

# Written through the API by the first release that had a store. It must never be made again.
FIRST_FORMAT = Path(__file__).with_name("first_format.sql")

pytestmark = pytest.mark.usefixtures("brisk_store")


def differences(connection):
    return compare_metadata(MigrationContext.configure(connection), metadata)


async def test_ingresses_that_start_at_once_migrate_to_the_declared_tables(store_arg):
    async with AsyncExitStack() as held:
        stores = await asyncio.gather(*(held.enter_async_context(opened(store_arg)) for _ in "abc"))
        assert [store.problem for store in stores] == [None] * 3
        assert await stores[0].read(schema.revision_of) == schema.REVISION
        assert await stores[0].read(differences) == []


async def test_a_store_of_a_newer_release_is_neither_used_nor_changed(store, store_arg):
    newer = text("UPDATE alembic_version SET version_num = 'newer'")
    await store.write(lambda connection: connection.execute(newer).rowcount)
    async with opened(store_arg) as older:
        assert "a newer release" in older.problem
    assert await store.read(schema.revision_of) == "newer"


async def test_a_store_of_the_first_format_opens(tmp_path, named_keys):
    with closing(sqlite3.connect(tmp_path / "store.sqlite")) as connection:
        connection.executescript(FIRST_FORMAT.read_text())
        # As if it had been written a moment ago, so that nothing in it has expired.
        then, now = connection.execute(
            "SELECT max(created_at), strftime('%s') FROM files"
        ).fetchone()
        for table, column in (
            ("responses", "written_at"),
            ("files", "expires_at"),
            ("batches", "ended_at"),
        ):
            connection.execute(f"UPDATE {table} SET {column} = {column} + {now} - {then}")
        query = "SELECT id FROM responses ORDER BY written_at"
        first, second = (name for (name,) in connection.execute(query))
        connection.commit()
    async with opened(tmp_path) as store, sdk_on(store, ScriptedReplica("Yes.", "stop")) as server:
        sdk = server.sdk
        events = [event async for event in await sdk.responses.retrieve(second, stream=True)]
        assert events[-1].response.previous_response_id == first
        third = await sdk.responses.create(input="Sure?", previous_response_id=second)
        opening, *turns = (each["content"] for each in server.requests[0].prompt.messages)
        assert opening[1]["image"] == Image(plain("red"))
        assert turns == ["Red.", "And now?", "Red.", "Sure?"]

        (batch,) = (await sdk.batches.list()).data
        assert (batch.status, batch.request_counts.completed) == ("completed", 2)
        lines = (await sdk.files.content(batch.output_file_id)).text.splitlines()
        assert sorted(json.loads(line)["custom_id"] for line in lines) == ["a", "b"]

        usage = (await server.http.get("/usage?since=2020-01-01", headers=ANN)).json()
        assert usage["models"]["chat"]["requests"] == 4 + 1 and usage["days"]

        before = await store.read(quota.used_bytes, "ann")
        for name in (first, second, third.id):
            await sdk.responses.delete(name)
        assert 0 < await store.read(quota.used_bytes, "ann") < before
