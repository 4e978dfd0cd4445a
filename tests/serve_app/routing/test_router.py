"""Admission, fairness, affinity and lost replicas, on Serve's real request-router base class."""

import asyncio
import random
from collections import Counter

import pytest

from deployments.errors import DeadlineExceeded, InvalidRequest, Overloaded, Unavailable
from deployments.protocol.messages import AdapterRef, Conversation, GenerateRequest, ScoreRequest
from serve_app.routing import replica_router
from serve_app.routing.call import Call
from serve_app.routing.clients import CALLER, Caller, Client
from serve_app.routing.router import Model
from tests.support.stand_in_fleet import CountingReplica, model_on, until

TEN = "".join(f"{n} " for n in range(10))


def start(model, prompt="x", client="", stream=True, deadline_ms=None, max_tokens=10):
    """A task that gives the reply's text. Its `parts` grow as the reply does."""
    parts = []

    async def read():
        CALLER.set(Caller(Client(client)))
        request = GenerateRequest(prompt, max_tokens=max_tokens, stream=stream)
        async for _, delta in model.generate([request], deadline_ms):
            parts.extend(delta.text.split())
        return "".join(f"{part} " for part in parts)

    task = asyncio.create_task(read())
    task.parts = parts
    return task


def offer(model, *replicas):
    model.link._handle.router.update_replicas(list(replicas))


def opening_with(text):
    return Conversation([{"role": "user", "content": text}])


async def test_several_replies_of_one_request_all_come_back_in_order():
    model = model_on(CountingReplica("a", slots=2))
    replies = await model.complete([GenerateRequest("x", max_tokens=n) for n in range(1, 8)])
    assert [len(reply.token_ids) for reply in replies] == list(range(1, 8))
    assert model.in_flight == 0


async def test_the_client_is_set_on_every_kind_of_request():
    model = model_on(replica := CountingReplica("a"))
    await start(model, client="ann")
    CALLER.set(Caller(Client("bob")))
    await model.score(ScoreRequest([("q", "d")]))
    assert [request.client for request in replica.requests] == ["ann", "bob"]


async def test_hanging_up_stops_the_replica_and_leaves_nothing_behind():
    model = model_on(replica := CountingReplica("a", slots=1, hold_at=3))
    running, queued = start(model), start(model)
    await until(lambda: len(running.parts) == 3)
    ids = [call.id for call in model.link._timeouts.calls]
    running.cancel(), queued.cancel()
    await until(lambda: not replica.tasks)
    assert (model.in_flight, len(replica.requests), len(ids)) == (0, 1, 2)
    assert not any(map(Call.find, ids))


async def test_a_reader_that_pauses_frees_the_slot_and_gets_the_rest_as_one_delta():
    model = model_on(replica := CountingReplica("a", slots=1, hold_at=0))
    paused = model.generate([GenerateRequest("x", max_tokens=10)])
    await anext(paused)
    replica.hold_at = None
    assert await start(model) == TEN
    assert [delta.text async for _, delta in paused] == [TEN]


async def test_24_conversations_that_open_with_hi_keep_both_replicas_working():
    replicas = [CountingReplica(name, slots=40, hold_at=1) for name in "ab"]
    model = model_on(*replicas)
    tasks = [start(model, opening_with("Hi")) for _ in range(24)]
    await until(lambda: all(task.parts for task in tasks))
    assert min(len(replica.requests) for replica in replicas) >= 10


async def test_on_idle_replicas_a_conversation_returns_to_its_own():
    replicas = [CountingReplica(name) for name in "abc"]
    model = model_on(*replicas)
    for text in [f"topic {n}" for n in range(12)] * 3:
        await start(model, opening_with(text), max_tokens=1)
    seen = [Counter(r.prompt.messages[0]["content"] for r in each.requests) for each in replicas]
    assert all(set(counts.values()) == {3} for counts in seen)


def test_a_clearly_busier_or_sleeping_replica_is_never_first():
    rng = random.Random(0)
    for _ in range(500):
        loads = {name: rng.randrange(12) for name in "abcd"}
        asleep = set(rng.sample("abcd", rng.randrange(4)))
        order = replica_router.rank_replicas(loads, asleep, rng.randbytes(rng.randrange(2)))
        assert sorted(order) == list("abcd") and order[0] not in asleep
        assert loads[order[0]] <= 1.25 * min(loads[n] for n in loads.keys() - asleep) + 1


async def test_a_model_that_sleeps_fills_its_awake_replicas_before_it_wakes_another():
    replicas = [CountingReplica(name, slots=2, hold_at=1) for name in "abcd"]
    for replica in replicas[:2]:
        replica.routing_stats = {"asleep": True}
    model, counts = model_on(*replicas, sleep_after_s=5), []
    for n in range(5):
        await until(start(model, opening_with(str(n))).parts.__len__)
        counts.append("".join(str(len(replica.requests)) for replica in replicas))
    assert counts == ["0010", "0020", "0021", "0022", "1022"]


async def test_a_flood_neither_fails_nor_starves_another_client():
    model = model_on(replica := CountingReplica("a", slots=2, hold_at=1), max_queue=20)
    flood = [start(model, client="flood") for _ in range(22)]
    await until(lambda: len(replica.requests) == 2)
    with pytest.raises(Overloaded):
        await start(model, client="flood")
    light = start(model, client="light")
    await until(lambda: len(model.link._handle.router._waiting()) == 21)
    next(task for task in flood if task.parts).cancel()
    await until(lambda: light.parts)
    assert [request.client for request in replica.requests] == ["flood", "flood", "light"]
    replica.hold_at = None
    assert (await asyncio.gather(*flood, light, return_exceptions=True)).count(TEN) == 22


@pytest.mark.parametrize("stream", [True, False])
async def test_a_reply_survives_two_lost_replicas_if_it_makes_progress(stream):
    first, second = CountingReplica("a", hold_at=3), CountingReplica("b", hold_at=6)
    model = model_on(first)
    reply = start(model, stream=stream)
    await until(lambda: len(reply.parts) == 3 if stream else first.requests)
    first.die(), offer(model, second)
    await until(lambda: second.requests and not model.link._losses.isolation.locked())
    second.die(), offer(model, CountingReplica("c"))
    assert await reply == TEN


@pytest.mark.parametrize("dies_at", [0, 4])
@pytest.mark.parametrize("poison_is_first", [True, False])
async def test_a_request_that_kills_replicas_gets_two_and_its_neighbours_survive(
    dies_at, poison_is_first
):
    replicas = [CountingReplica(str(n), slots=8, hold_at=n, dies_at=dies_at) for n in (7, 8, 9)]
    model = model_on(replicas[0])
    prompts = ["poison", "x", "y", "z"][:: 1 if poison_is_first else -1]
    tasks = {prompt: start(model, prompt, stream=prompt != "y") for prompt in prompts}
    for index in (1, 2):
        await until(lambda index=index: replicas[index - 1].dead)
        offer(model, replicas[index])
    replicas[2].hold_at = None
    with pytest.raises(Unavailable, match="2 replicas"):
        await tasks.pop("poison")
    assert await asyncio.gather(*tasks.values()) == [TEN] * 3
    with pytest.raises(InvalidRequest, match="crashed"):
        await start(model, "poison", deadline_ms=60_000)
    assert not replicas[2].dead


async def test_a_stream_never_resumes_on_other_weights_but_a_whole_reply_starts_again():
    model = model_on(old := CountingReplica("a", hold_at=3))
    stream, whole = start(model), start(model, stream=False)
    await until(lambda: len(stream.parts) == 3 and len(old.requests) == 2)
    old.die(), offer(model, CountingReplica("b", version="2"))
    with pytest.raises(Unavailable, match="replaced"):
        await stream
    assert (stream.parts, await whole) == (["0", "1", "2"], TEN)


async def test_a_stream_moves_to_its_own_version_while_there_is_one():
    model = model_on(old := CountingReplica("a", hold_at=3))
    stream = start(model)
    await until(lambda: stream.parts)
    newer = [CountingReplica(name, version="2") for name in "cdefgh"]
    old.die(), offer(model, *newer, CountingReplica("b"))
    assert await stream == TEN


async def test_a_frozen_replica_is_killed_and_one_in_a_long_step_is_not(monkeypatch):
    killed = []
    monkeypatch.setattr(replica_router, "PING_PERIOD_S", 0.005)
    monkeypatch.setattr(replica_router, "_kill", killed.append)
    model = model_on(first := CountingReplica("a", hold_at=3))
    reply = start(model)
    await asyncio.sleep(0.3)
    assert not killed and not reply.done()
    first.frozen = True
    offer(model, first, CountingReplica("b"))
    assert await reply == TEN
    assert await until(lambda: killed) == [first]


async def test_a_cold_start_after_a_loss_is_not_taken_for_a_second_loss(monkeypatch):
    monkeypatch.setattr(replica_router, "PING_PERIOD_S", 0.005)
    model = model_on(first := CountingReplica("a", hold_at=3))
    reply = start(model)
    await until(lambda: len(reply.parts) == 3)
    first.die()
    await asyncio.sleep(0.3)
    offer(model, CountingReplica("b"))
    assert await reply == TEN


async def test_the_wait_for_a_starting_model_is_bounded_but_a_long_reply_is_not(monkeypatch):
    starting, running = model_on(), model_on(replica := CountingReplica("a", slots=1, hold_at=3))
    for model in (starting, running):
        model.link.update(model.spec, model.plan, start_wait_s=0.01)
    replies = [start(running, stream=False), start(running)]
    with pytest.raises(Unavailable, match="still starting"):
        await start(starting)
    with pytest.raises(DeadlineExceeded):
        await start(running, deadline_ms=10)
    replica.hold_at = None
    assert await asyncio.gather(*replies) == [TEN, TEN]


async def test_a_stopping_model_finishes_its_requests_until_it_is_aborted():
    model = model_on(CountingReplica("a", hold_at=3))
    reply = start(model)
    await until(lambda: reply.parts)
    model.link.stop_admitting()
    with pytest.raises(Unavailable, match="stopping"):
        await start(model)
    assert not reply.done()
    model.link.abort("stopped at once")
    with pytest.raises(Unavailable, match="stopped at once"):
        await reply
    assert model.in_flight == 0


def with_adapter(model, name):
    return Model(model.link, AdapterRef(name, f"/loras/{name}"))


async def test_an_adapter_goes_to_the_replica_that_holds_it():
    model = model_on(*(replicas := [CountingReplica(name) for name in "abcd"]))
    for index in range(6):
        await start(with_adapter(model, "new"), opening_with(str(index)))
    assert sorted(len(each.requests) for each in replicas) == [0, 0, 0, 6]
    for holder in replicas:
        holder.routing_stats, holder.requests = {"adapters": [holder.replica_id.unique_id]}, []
    for holder in replicas:
        await start(with_adapter(model, holder.replica_id.unique_id))
        assert [each.adapter.name for each in holder.requests] == [holder.replica_id.unique_id]


async def test_a_warm_adapter_does_not_wait_behind_a_flood_of_cold_ones():
    model = model_on(replica := CountingReplica("a", slots=2))
    await start(warm := with_adapter(model, "warm"))
    replica.hold_at, replica.requests = 3, []
    tasks = [start(with_adapter(model, f"cold-{index}")) for index in range(30)]
    await until(lambda: model.in_flight == 30 and len(replica.requests) == 2)
    tasks.append(start(warm))
    await until(lambda: len(model.link._handle.router._waiting()) == 29)
    replica.hold_at = None
    await asyncio.gather(*tasks)
    assert [each.adapter.name for each in replica.requests].index("warm") < 15
