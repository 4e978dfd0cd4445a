"""Batches on the real ingress and store, around replicas that only count."""

import asyncio
import itertools
import random
from unittest.mock import AsyncMock

import openai
import pytest
from sqlalchemy import update

from serve_app.batches import leases, records, tables
from serve_app.store import quota
from serve_app.store.errors import StoreUnavailable
from tests.support.batches import CHAT, User, batching, chat, jsonl, working
from tests.support.stand_in_fleet import PROMPT_TOKENS, CountingReplica, model_on, until

ANN, BOB = "sk-4f1d9c0b7a", "sk-83e5a27c6d"
SHORT, LONG = chat(max_tokens=1), chat(max_tokens=3)  # `hold_at=2` stops only the long one


def counts(batch):
    return batch.request_counts.total, batch.request_counts.completed, batch.request_counts.failed


def has_answers(count):
    return lambda batch: batch.request_counts.completed >= count


async def is_quota_exact(user):
    """Whether it counts what the client can see, and nothing else."""
    await user.api.state.store.sweep()
    sizes = [file.bytes async for file in user.sdk.files.list()]
    sizes += [len("null") async for _ in user.sdk.batches.list()]
    expected_bytes = sum(sizes) + tables.ROW_BYTES * len(sizes)
    return await user.api.state.store.read(quota.used_bytes, "") == expected_bytes


async def test_a_line_gets_what_a_live_request_gets(store):
    bodies = [chat(model="chat"), chat(model="nobody"), chat(temperature="hot"), chat(n=2)]
    replica = CountingReplica("a")
    async with batching(store, model_on(replica)) as user:
        batch = await user.run(jsonl(bodies), metadata={"nul": "\0"})
        assert all(request.background for request in replica.requests)
        assert (batch.status, counts(batch), batch.metadata) == (
            "completed",
            (4, 2, 2),
            {"nul": "\0"},
        )
        assert (batch.usage.input_tokens, batch.usage.output_tokens) == (2 * PROMPT_TOKENS, 6)
        assert batch.created_at <= batch.in_progress_at <= batch.completed_at < batch.expires_at
        assert (await user.read(batch.error_file_id)).keys() == {"1", "2"}
        for at, result in (await user.results(batch)).items():
            live, response = await user.http.post(CHAT, json=bodies[int(at)]), result["response"]
            varying = {"id": None, "created": None, "service_tier": None}
            assert response["status_code"] == live.status_code
            assert response["body"] | varying == live.json() | varying
        with pytest.raises(openai.ConflictError, match="as completed"):
            await user.sdk.batches.cancel(batch.id)


async def test_lines_that_share_a_prefix_run_together(store):
    draw = random.Random(0)
    topics = [draw.randbytes(100).hex() for _ in range(4)]
    pairs = [(a, b) for a in topics[:2] for b in topics] * 3
    draw.shuffle(pairs)
    replica = CountingReplica("a", slots=1)
    async with batching(store, model_on(replica, max_queue=0)) as user:
        await user.run(jsonl(chat(f"{'rule ' * 999}{a}{b}{draw.random()}") for a, b in pairs))
    prompts = [request.prompt.messages[0]["content"] for request in replica.requests]
    for length, groups in {5195: 2, 5395: 8}.items():
        assert len(list(itertools.groupby(prompt[:length] for prompt in prompts))) == groups


@pytest.mark.parametrize("end", ["cancelled", "expired"])
async def test_an_early_end_keeps_what_was_done_and_names_the_rest(store, end):
    replica = CountingReplica("a", hold_at=2)
    async with batching(store, model_on(replica)) as user:
        batch = await user.start(jsonl([SHORT] * 3 + [LONG] * 300))
        await user.wait(batch, has_answers(3))
        await user.sdk.files.delete(batch.input_file_id)
        if end == "cancelled":
            assert (await user.sdk.batches.cancel(batch.id)).status == "cancelling"
        else:  # as when the fleet was down past the window
            await user.api.state.batch_worker.close()
            await store.write(lambda c: c.execute(update(tables.batches).values(expires_at=1)))
        async with working(user.api):
            batch = await user.wait(batch)
        assert (batch.status, counts(batch)) == (end, (303, 3, 300))
        assert getattr(batch, f"{end}_at")
        assert (await user.read(batch.output_file_id)).keys() == {"0", "1", "2"}
        errors = (await user.read(batch.error_file_id)).values()
        assert [each["error"]["code"] for each in errors] == [f"batch_{end}"] * 300
        await until(lambda: not replica.tasks)
        assert await is_quota_exact(user)


async def test_a_window_that_ends_stops_the_lines_that_run(sqlite):
    async with batching(sqlite, model_on(CountingReplica("a", hold_at=0))) as user:
        batch = await user.run(jsonl([LONG]), completion_window="1s")
    assert (batch.status, counts(batch)) == ("expired", (1, 0, 1))


async def test_an_ingress_that_lost_its_lease_can_write_nothing(store, monkeypatch):
    replica = CountingReplica("a", slots=20, hold_at=2)
    async with batching(store, model_on(replica)) as user:
        batch = await user.wait(await user.start(jsonl([SHORT, LONG] * 5)), has_answers(5))
        for step in ("_renew", "_take_more"):  # as if its ingress were frozen
            monkeypatch.setattr(user.api.state.batch_worker, step, AsyncMock())
        await asyncio.sleep(0.1)
        async with working(user.api):
            await asyncio.sleep(0.1)
            assert len(replica.requests) == 10  # it waits for the lease to end
            while len(replica.requests) < 15:
                await store.write(
                    lambda c: c.execute(update(tables.batches).values(leased_until=0))
                )
                await asyncio.sleep(0.1)
            replica.hold_at = None  # both ingresses get their answers
            batch = await user.wait(batch)
        assert counts(batch) == (10, 10, 0) and len(await user.results(batch)) == 10
        assert await is_quota_exact(user)


async def test_a_store_that_fails_before_or_after_a_commit_loses_and_doubles_nothing(
    store, monkeypatch
):
    write, turns = store.write, {}

    async def failing(work, *args):
        turn = turns[work] = turns.get(work, 0) + 1
        if (
            work in (records.create, leases.take)
            or work.__module__.endswith("files")
            or not turn % 3
        ):
            return await write(work, *args)
        if turn % 3 == 2:
            await write(work, *args)
        raise StoreUnavailable("it does not answer")

    async with batching(store, model_on(CountingReplica("a"))) as user:
        monkeypatch.setattr(store, "write", failing)
        batch = await user.run(jsonl([SHORT] * 60))
        monkeypatch.setattr(store, "write", write)
        assert counts(batch) == (60, 60, 0) and len(await user.results(batch)) == 60
        assert await is_quota_exact(user)


async def test_a_batch_waits_at_its_quota_until_there_is_room(sqlite):
    replica = CountingReplica("a")
    async with batching(sqlite, model_on(replica), store_quota=2**20) as user:
        ballast = await user.upload(bytes(2**20 - 40_000))
        batch = await user.start(jsonl([SHORT] * 80))
        batch = await user.wait(batch, lambda batch: batch.waiting_for)
        assert batch.status == "in_progress" and "store_quota" in batch.waiting_for
        assert await sqlite.read(quota.used_bytes, "") <= 2**20
        await user.sdk.files.delete(ballast.id)
        batch = await user.wait(batch)
        assert (counts(batch), len(replica.requests), batch.waiting_for) == ((80, 80, 0), 80, None)


async def test_a_drain_gives_the_batch_up_at_once(sqlite):
    replica = CountingReplica("a", hold_at=2)
    async with batching(sqlite, model := model_on(replica)) as user:
        batch = await user.wait(await user.start(jsonl([SHORT, LONG])), has_answers(1))
        user.api.state.fleet.stop_admitting()
        await until(lambda: not model.in_flight)
        await user.api.state.batch_worker.close()
    assert await sqlite.read(leases.find_free, "next", ()) == [batch.id]
    async with batching(sqlite, model_on(after := CountingReplica("b"))) as user:
        assert counts(await user.wait(batch)) == (2, 2, 0) and len(after.requests) == 1


async def test_lines_wait_for_one_model_while_another_answers(sqlite):
    late, other = model_on(CountingReplica("a")), model_on(CountingReplica("b"), name="other")
    late.link.admission.refusal = "it is starting"
    async with batching(sqlite, late, other) as user:
        batch = await user.start(jsonl([chat(model="chat")] * 20 + [chat(model="other")]))
        batch = await user.wait(batch, lambda b: b.request_counts.completed and b.waiting_for)
        assert (batch.waiting_for, batch.model) == ("it is starting", None)
        late.link.admission.refusal = None
        assert counts(await user.wait(batch)) == (21, 21, 0)


async def test_a_line_that_kills_replicas_does_not_kill_them_all(sqlite):
    replicas = [CountingReplica(str(name), dies_at=1) for name in range(10)]
    async with batching(sqlite, model_on(*replicas)) as user:
        bodies = [{"prompt": "poison", "max_tokens": 3}]
        batch = await user.run(jsonl(bodies, "/v1/completions"), "/v1/completions")
    assert counts(batch) == (1, 0, 1) and sum(replica.dead for replica in replicas) <= 6


async def test_lines_keep_to_their_client_s_limits_and_let_its_live_requests_in(sqlite, keys):
    limits = {"ann": {"max_concurrency": 1, "models": ["chat"]}, "bob": {"tokens_per_minute": 600}}
    replica, other = CountingReplica("a", hold_at=2), CountingReplica("b")
    models = model_on(replica), model_on(other, name="other")
    async with batching(sqlite, *models, api_keys_file=str(keys), clients=limits) as user:
        ann, bob = User(user.http, ANN), User(user.http, BOB)
        batch = await ann.start(jsonl([LONG] * 3 + [chat(model="other")]))
        await until(lambda: replica.tasks)
        await ann.sdk.chat.completions.create(model="chat", **SHORT)
        assert [request.client for request in replica.requests if request.background] == ["ann"]
        replica.hold_at = None
        results = await ann.results(await ann.wait(batch))
        assert [results[at]["response"]["status_code"] for at in "0123"] == [200, 200, 200, 403]

        batch = await bob.wait(await bob.start(jsonl([chat(model="other")] * 200)), has_answers(15))
        await asyncio.sleep(0.2)
        await bob.sdk.chat.completions.create(model="other", **chat(max_tokens=200))
        assert len(other.requests) < 100


async def test_a_batch_rests_while_its_client_has_no_key(sqlite, keys):
    replica = CountingReplica("a", hold_at=2)
    async with batching(sqlite, model_on(replica), api_keys_file=str(keys)) as user:
        batch = await User(user.http, ANN).start(jsonl([LONG] * 2))
        await until(lambda: len(replica.tasks) == 2)
        keys.write_text(f"bob: {BOB}\n")
        await until(lambda: not replica.tasks)
        replica.hold_at = None
        await asyncio.sleep(0.1)
        assert len(replica.requests) == 2
        keys.write_text("ann: sk-0c7e91b52f\n")
        assert counts(await User(user.http, "sk-0c7e91b52f").wait(batch)) == (2, 2, 0)
