"""Background calls in the ingress: their queue, their places, and their way back."""

import asyncio

import pytest

from deployments.errors import DeadlineExceeded, Overloaded, Yielded
from deployments.protocol.messages import GenerateRequest
from serve_app.routing import background
from serve_app.routing.clients import CALLER, Caller, Client
from tests.serve_app.routing.test_router import TEN, offer, start
from tests.support.scripted_replica import HI, scripted
from tests.support.stand_in_fleet import CountingReplica, model_on, until


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(background, "_HEARD_AFTER_S", 0)
    monkeypatch.setattr(background, "_PAUSE_AFTER_YIELD_S", 0)


def start_flex(model, client="", deadline_ms=None, stream=False):
    async def read():
        CALLER.set(Caller(Client(client), is_flex=True))
        request = GenerateRequest("x", max_tokens=10, stream=stream)
        return "".join([delta.text async for _, delta in model.generate([request], deadline_ms)])

    return asyncio.create_task(read())


def model_of_five_places(*names, **settings):
    replicas = [CountingReplica(name, slots=4, hold_at=3) for name in names]
    model = model_on(*replicas, **settings)
    for replica in replicas:
        replica.max_ongoing_requests = 10  # as the graph has it
    return model, *replicas


def kinds(replica):
    return [request.background for request in replica.requests]


async def test_neither_kind_fills_the_places_or_the_queue_of_the_other():
    model, replica = model_of_five_places("a", max_queue=6)
    lines = [start_flex(model) for _ in range(10)]
    with pytest.raises(Overloaded, match="background queue"):
        await start_flex(model)
    live = [start(model) for _ in range(10)]
    await until(lambda: len(replica.requests) == 10)
    assert sum(kinds(replica)) == 5 and model.link.reported_load() == (10, 10)
    for line in lines:
        line.cancel()
    await until(lambda: len(replica.tasks) == 5)
    await asyncio.sleep(0.1)
    assert kinds(replica).count(False) == 5
    replica.hold_at = None
    assert await asyncio.gather(*live) == [TEN] * 10


async def test_background_calls_fill_every_replica_and_clients_take_turns():
    model, *replicas = model_of_five_places("a", "b", max_queue=30)
    flood = [start_flex(model, "flood") for _ in range(30)]
    await until(lambda: [len(each.requests) for each in replicas] == [5, 5])
    light = start_flex(model, "light")
    await until(lambda: model.in_flight == 31)
    await asyncio.sleep(0.01)
    flood.pop(0).cancel()
    await until(lambda: sum(len(each.requests) for each in replicas) == 11)
    assert "light" in [each.requests[-1].client for each in replicas]
    for each in replicas:
        each.hold_at = None
    assert set(await asyncio.gather(*flood, light)) == {TEN}


async def test_a_stream_that_is_handed_back_again_and_again_goes_on_and_counts_no_loss():
    class Yielding(CountingReplica):
        async def _generate(self, request):
            async for delta in super()._generate(request):
                yield delta
                if delta.token_ids and not delta.finish_reason:
                    await asyncio.sleep(0.002)
                    raise Yielded("no room")

    model = model_on(replica := Yielding("a"))
    assert await start_flex(model, stream=True) == TEN
    counts = model.meter.take(0)
    assert len(replica.requests) >= 10 and not counts.totals["resumes"]
    assert (counts.totals["generated_tokens"], counts.observations_s) == (10, {})


async def test_a_stopping_replica_is_not_kept_by_background_work():
    model, old = model_of_five_places("a")
    line, live = start_flex(model), start(model)
    await until(lambda: len(old.requests) == 2)
    offer(model, CountingReplica("b"))
    assert await line == TEN
    await until(lambda: len(old.tasks) == 1)
    old.hold_at = None
    assert await live == TEN


async def test_it_has_no_deadline_but_its_own_and_waits_out_any_start():
    model = model_on(deadline_ms=5)
    model.link.update(model.spec, model.plan, start_wait_s=0.01)
    line = start_flex(model)
    with pytest.raises(DeadlineExceeded):
        await start_flex(model, deadline_ms=1200)
    offer(model, CountingReplica("a"))
    assert await line == TEN


@pytest.mark.parametrize(("tier", "served"), [("flex", "flex"), ("auto", "default"), (None, None)])
async def test_the_flex_tier_makes_a_request_background_and_replies_name_their_tier(tier, served):
    async with scripted("Hello") as server:
        client, asked = server.openai, {"model": "chat", "extra_body": {"service_tier": tier}}
        replies = [
            await client.chat.completions.create(messages=HI, **asked),
            await client.completions.create(prompt="Hi", **asked),
        ]
        stream = await client.chat.completions.create(messages=HI, stream=True, **asked)
        replies += [chunk async for chunk in stream]
        assert {getattr(each, "service_tier", None) for each in replies} == {served}
        assert kinds(server.replica) == [tier == "flex"] * 3
