"""`/v1/files` through the `openai` SDK, on both databases."""

import asyncio
import io
import random
import time

import openai
import pytest
from sqlalchemy import func, select, update

from serve_app.batches import files, tables
from serve_app.http.flow_control import Download, Receipts
from serve_app.store import quota
from tests.support.batches import User, batching, chat, jsonl
from tests.support.stand_in_fleet import CountingReplica, model_on, until

ANN, BOB = "sk-4f1d9c0b7a", "sk-83e5a27c6d"


async def is_empty(store, client=""):
    def counts(connection):
        kept = (tables.files, tables.file_chunks, tables.batches, tables.batch_lines)
        rows = [connection.scalar(select(func.count()).select_from(table)) for table in kept]
        return [*rows, quota.used_bytes(connection, client)]

    return not any(await store.read(counts))


async def test_a_file_comes_back_as_it_went_and_leaves_nothing_once_deleted(store):
    content = random.Random(0).randbytes(2 * files.PIECE_BYTES + 7)
    async with batching(store) as user:
        file = await user.upload(content, "Zoë's 50%.jsonl")
        assert (file.bytes, file.filename) == (len(content), "Zoë's 50%.jsonl")
        assert file.expires_at - file.created_at == 30 * 86_400
        assert await user.sdk.files.retrieve(file.id) == file
        assert (await user.sdk.files.content(file.id)).content == content
        assert (await user.sdk.files.delete(file.id)).deleted
        with pytest.raises(openai.NotFoundError):
            await user.sdk.files.content(file.id)
    assert await is_empty(store)


async def test_odd_names_and_ids_stay_text(store):
    part = 'Content-Disposition: form-data; name="{}"{}\r\n\r\n{}\r\n--b'
    name = '<b>\\"x\0; filename=y.exe'
    form = "\r\n".join(
        [
            "--b",
            part.format("purpose", "", "batch"),
            part.format("file", f'; filename="{name}"', "1"),
        ]
    )
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    async with batching(store) as user:
        cut = await user.http.post("/v1/files", content=form[:-8], headers=headers)
        assert cut.status_code == 400 and "cut short" in cut.text and await is_empty(store)
        file = (await user.http.post("/v1/files", content=f"{form}--", headers=headers)).json()
        assert file["filename"] == name.replace("\\", "")
        sent = (await user.http.get(f"/v1/files/{file['id']}/content")).headers
        assert sent["content-disposition"].startswith(
            'attachment; filename="_b__x___filename_y.exe";'
        )
        for path, status in {"files/%00": 404, "batches/%00": 404, "files?after=%00": 400}.items():
            assert (await user.http.get(f"/v1/{path}")).status_code == status
        assert (await user.http.get("/v1/files?purpose=%00")).json()["data"] == []


async def test_pages_go_on_after_a_file_that_was_deleted(store):
    async with batching(store) as user:
        ids = [(await user.upload(b"x")).id for _ in range(5)]
        assert [file.id async for file in user.sdk.files.list(limit=2, order="asc")] == ids
        assert not (await user.sdk.files.list(purpose="batch_output")).data
        deleted = [
            (await user.sdk.files.delete(f.id)).id async for f in user.sdk.files.list(limit=2)
        ]
        assert deleted == ids[::-1]


async def test_what_has_expired_is_really_deleted(store):
    lasting = {"anchor": "created_at", "seconds": 3600}
    async with batching(store, model_on(CountingReplica("a"))) as user:
        file = await user.upload(b"x", expires_after=lasting)
        batch = await user.run(jsonl([chat(), {}]), output_expires_after=lasting)
        for each in (file, await user.sdk.files.retrieve(batch.error_file_id)):
            assert each.expires_at - each.created_at == 3600
        await store.write(
            lambda c: c.execute(update(tables.files).values(expires_at=int(time.time())))
        )
        assert not (await user.sdk.files.list()).data
        await store.write(lambda c: c.execute(update(tables.batches).values(ended_at=1)))
        await store.sweep()
    assert await is_empty(store)


async def test_limits_are_named_and_a_refused_file_costs_nothing(sqlite, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 2**20)
    async with batching(sqlite, store_quota=2**20) as user:
        for size_bytes, cause in {
            2**20 + 1: "limit of 1048576 bytes",
            2**20: "store_quota",
        }.items():
            with pytest.raises(openai.APIStatusError, match=cause) as refusal:
                await user.upload(bytes(size_bytes))
            assert refusal.value.status_code == 413
        with pytest.raises(openai.BadRequestError, match="purpose"):
            await user.sdk.files.create(file=b"x", purpose="fine-tune")
    assert await is_empty(sqlite)


async def test_an_upload_that_is_cancelled_half_way_leaves_nothing(store):
    class Content(io.BytesIO):
        def read(self, size):
            if self.tell():
                loop.call_soon_threadsafe(uploading.cancel)
            return super().read(size)

    loop, content = asyncio.get_running_loop(), Content(bytes(4 * files.PIECE_BYTES))
    uploading = asyncio.create_task(files.upload(store, "", "name", content, 60))
    with pytest.raises(asyncio.CancelledError):
        await uploading
    await until(lambda: not files._tidying)
    assert await is_empty(store)


async def test_another_client_s_files_and_batches_do_not_exist_even_for_an_admin(store, keys):
    args = {"api_keys_file": str(keys), "clients": {"bob": {"admin": True}}}
    async with batching(store, model_on(CountingReplica("a")), **args) as user:
        ann, bob = User(user.http, ANN), User(user.http, BOB)
        batch = await ann.run(jsonl([chat()]))
        of_files, of_batches = bob.sdk.files, bob.sdk.batches
        for call in (
            *(each(batch.output_file_id) for each in (of_files.retrieve, of_files.content)),
            of_files.delete(batch.input_file_id),
            of_batches.retrieve(batch.id),
            of_batches.cancel(batch.id),
            of_batches.create(
                input_file_id=batch.input_file_id, endpoint=batch.endpoint, completion_window="24h"
            ),
        ):
            with pytest.raises(openai.NotFoundError):
                await call
        assert not (await of_files.list()).data and not (await of_batches.list()).data
        assert len((await ann.sdk.files.list()).data) == 2


async def test_a_download_waits_for_its_client_behind_a_proxy_that_does_not():
    made, taken, between = [], [], asyncio.Queue()

    async def pieces():
        for number in range(50):
            made.append(number)
            yield b"x"

    async def proxy(scope, receive, send):
        sending = asyncio.create_task(Download(pieces(), {})(scope, receive, between.put))
        while len(taken) < 52:
            await send(await between.get())
        await sending

    async def slow_client(message):
        await asyncio.sleep(0.001)
        taken.append(message)
        assert len(made) - len(taken) <= 4

    scope = {"method": "GET", "path": "/v1/files/x/content"}
    await Receipts(proxy)(scope, asyncio.Event().wait, slow_client)
    assert b"".join(message.get("body", b"") for message in taken) == b"x" * 50
