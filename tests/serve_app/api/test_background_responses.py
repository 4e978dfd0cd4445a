"""`background: true` through the `openai` SDK, on the real ingress and both databases."""

import asyncio

import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from deployments.errors import Overloaded
from serve_app.api.responses import background
from serve_app.api.responses.background import BackgroundResponses, end_early
from serve_app.store import quota
from serve_app.store.responses import RUNNING, Owner
from tests.support.scripted_replica import ScriptedReplica
from tests.support.stand_in_fleet import CountingReplica, model_on, until
from tests.support.store import ANN, count_rows, locked, opened, sdk_on, serving_with

ASKED = {"input": "Count", "background": True, "max_output_tokens": 6}
COUNTED = "0 1 2 3 4 5"

pytestmark = pytest.mark.usefixtures("brisk_store", "named_keys")


async def ended(sdk, response_id):
    async with asyncio.timeout(60):
        while (response := await sdk.retrieve(response_id)).status in RUNNING:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return response


async def events_of(sdk, response_id, **options):
    return [event async for event in await sdk.retrieve(response_id, stream=True, **options)]


async def test_a_stream_that_was_dropped_resumes_after_any_event(store):
    async with sdk_on(store, replica := CountingReplica("a", hold_at=3)) as server:
        sdk, seen = server.sdk.responses, []
        async with await sdk.create(**ASKED, stream=True) as stream:
            async for event in stream:
                seen.append(event)
                if event.type == "response.output_text.delta":
                    break
        name = seen[0].response.id
        assert (await sdk.retrieve(name)).status == "in_progress"
        with pytest.raises(openai.BadRequestError, match="has not ended"):
            await sdk.create(input="Go on", previous_response_id=name)
        rest = await sdk.retrieve(name, stream=True, starting_after=seen[-1].sequence_number)
        replica.hold_at = None
        seen += [event async for event in rest]

        TypeAdapter(list[ResponseStreamEvent]).validate_python([each.to_dict() for each in seen])
        assert [event.sequence_number for event in seen] == list(range(len(seen)))
        text = "".join(event.delta for event in seen if event.type.endswith(".delta"))
        assert text.strip() == COUNTED and text == seen[-1].response.output_text
        assert await sdk.retrieve(name) == await sdk.cancel(name) == seen[-1].response
        assert await events_of(sdk, name) == seen
        for after in (0, 4, len(seen) - 1):
            assert await events_of(sdk, name, starting_after=after) == seen[after + 1 :]
        await sdk.delete(name)
    assert await store.read(quota.used_bytes, "ann") == await count_rows(store) == 0


async def test_cancelling_on_any_ingress_or_deleting_stops_the_model(store):
    def cancel_elsewhere(name):
        return store.write(end_early, Owner("ann", 60), name, {"status": "cancelled"})

    async with sdk_on(store, replica := CountingReplica("a", hold_at=3)) as server:
        sdk = server.sdk.responses
        for stop in (sdk.delete, cancel_elsewhere, sdk.cancel):
            queued = await sdk.create(**ASKED, service_tier="flex")
            assert (queued.status, queued.background, queued.store) == ("queued", True, True)
            await until(lambda: replica.tasks)
            await stop(queued.id)
            await until(lambda: not replica.tasks)
            if stop != sdk.delete:
                assert (await sdk.retrieve(queued.id)).status == "cancelled"
                assert await events_of(sdk, queued.id)
        assert all(request.background for request in replica.requests)


async def test_a_refusal_keeps_its_status_and_a_later_failure_is_stored(tmp_path):
    replica = ScriptedReplica("Hello.", "failure")
    replica.pause_s = 0.05
    async with opened(tmp_path) as store:
        async with sdk_on(store, replica) as server:
            sdk = server.sdk.responses
            failed = await ended(sdk, (await sdk.create(**ASKED)).id)
            assert (failed.status, failed.error.message) == ("failed", "the model broke")
            with pytest.raises(openai.BadRequestError, match="`store` is false"):
                await sdk.create(**ASKED, store=False)
        limits = {"ann": {"max_concurrency": 1}}
        async with sdk_on(store, CountingReplica("a", hold_at=3), clients=limits) as server:
            running = await server.sdk.responses.create(**ASKED)
            with pytest.raises(openai.RateLimitError):
                await server.sdk.responses.create(**ASKED)
            await server.sdk.responses.cancel(running.id)


async def test_a_route_falls_back_after_the_request_has_ended_and_counts_the_tokens(tmp_path):
    class Failing(CountingReplica):
        async def deliver(self, request, address):
            await until(lambda: not self.hold_at)
            raise Overloaded("it is full")

    first = Failing("a", hold_at=1)
    models = model_on(first), model_on(CountingReplica("b"), name="spare")
    routes = {"either": {"models": {"chat": 1}, "fallback": ["spare"]}}
    async with opened(tmp_path) as store, serving_with(store, *models, routes=routes) as http:
        body = ASKED | {"model": "either"}
        name = (await http.post("/v1/responses", json=body, headers=ANN)).json()["id"]
        first.hold_at = None
        await http.api.state.background.drain(60)
        response = (await http.get(f"/v1/responses/{name}", headers=ANN)).json()
        assert (response["model"], response["usage"]["output_tokens"]) == ("spare", 6)
        counts = (await http.get("/usage", headers=ANN)).json()["routes"]["either"]
        assert [counts[each] for each in ("requests", "fallbacks", "completion_tokens")] == [
            1,
            1,
            6,
        ]


async def test_a_response_that_ends_while_the_store_is_locked_is_not_lost(store):
    async with sdk_on(store, replica := CountingReplica("a", hold_at=3)) as server:
        queued = await server.sdk.responses.create(**ASKED)
        async with locked(store):
            replica.hold_at = None
            await until(lambda: store.problem and not replica.tasks)
        assert (await ended(server.sdk.responses, queued.id)).output_text.strip() == COUNTED


async def test_another_ingress_fails_a_response_whose_own_has_died(store, store_arg, monkeypatch):
    async with sdk_on(store, CountingReplica("a", hold_at=3)) as server, opened(store_arg) as other:
        sdk = server.sdk.responses
        BackgroundResponses(other)
        name = (await sdk.create(**ASKED)).id
        await other.sweep()
        assert (await sdk.retrieve(name)).status in RUNNING
        server.api.state.background.stop(name)  # it writes nothing more, as if it were killed
        monkeypatch.setattr(background, "SILENCE_S", 0)
        events = await events_of(sdk, name)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert events[-1].type == "response.failed"
        assert "the server stopped" in (await sdk.retrieve(name)).error.message
