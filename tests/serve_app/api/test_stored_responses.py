"""Stored responses through the `openai` SDK, on the real ingress and both databases."""

import asyncio
from pathlib import Path

import openai
import pytest
from openai.types.responses import Response, ResponseItem
from pydantic import TypeAdapter

from deployments.protocol.messages import Image
from serve_app.api.responses import recall, saving
from serve_app.store import quota
from tests.support.pictures import data_url, plain
from tests.support.scripted_replica import FUNCTION, REPLY, ScriptedReplica, scripted
from tests.support.stand_in_fleet import until
from tests.support.store import ROOT, count_rows, locked, opened, sdk_on

pytestmark = pytest.mark.usefixtures("brisk_store", "named_keys")


def on(store, text="Hello.", **args):
    replica = ScriptedReplica(text, "stop")
    replica.pause_s = 0
    return sdk_on(store, replica, **args)


def said(text):
    return {"role": "user", "content": text}


async def test_a_response_is_read_back_as_it_was_sent_by_its_client_alone(store):
    async with on(store, REPLY, clients={"root": {"admin": True}}) as server:
        sdk = server.sdk.responses
        whole = await sdk.create(input="Hi \0 é", tools=[FUNCTION], metadata={"a": "\0"})
        *_, last = [event async for event in await sdk.create(input="Hi", stream=True)]
        for sent in (whole, last.response):
            Response.model_validate(sent.to_dict())
            assert sent.store is True and await sdk.retrieve(sent.id) == sent

        admin = server.sdk.with_options(api_key=ROOT["X-API-Key"]).responses
        for other, name in ((admin, whole.id), (sdk, "resp_\0"), (sdk, "resp_" + "0" * 24)):
            for call in (other.retrieve, other.delete, other.cancel, other.input_items.list):
                with pytest.raises(openai.NotFoundError, match="there is no response"):
                    await call(name)
            with pytest.raises(openai.BadRequestError, match="there is no response"):
                await other.create(input="Hi", previous_response_id=name)
        with pytest.raises(openai.NotFoundError, match=r"input\.0: there is no item"):
            await admin.create(input=[{"type": "item_reference", "id": whole.output[0].id}])
        with pytest.raises(openai.BadRequestError, match="`background` can be cancelled"):
            await sdk.cancel(whole.id)
        with pytest.raises(openai.BadRequestError, match="`background` can be streamed again"):
            await sdk.retrieve(whole.id, stream=True)

        await sdk.delete(whole.id)
        with pytest.raises(openai.NotFoundError):
            await sdk.retrieve(whole.id)


async def test_references_give_the_model_what_the_whole_history_would(store):
    picture = {"type": "input_image", "image_url": data_url(red := plain("red"))}
    opening = [said([{"type": "input_text", "text": "Look"}, picture])]
    async with on(store, REPLY) as server:
        sdk = server.sdk.responses
        first = await sdk.create(input=opening, instructions="Only now.", tools=[FUNCTION])
        results = [
            {"type": "function_call_output", "call_id": item.call_id, "output": [picture]}
            for item in first.output[2:]
        ]
        output = [item.to_dict() for item in first.output]
        (listed,) = (await sdk.input_items.list(first.id)).data
        references = [{"id": item.id} for item in (listed, *first.output)]
        await sdk.create(input=opening + output + results, tools=[FUNCTION])
        await sdk.create(input=references + results, tools=[FUNCTION])
        second = await sdk.create(input=results, previous_response_id=first.id, tools=[FUNCTION])
        _, whole, *others = (request.prompt for request in server.requests)
        assert others == [whole, whole] and second.previous_response_id == first.id
        assert whole.messages[0]["content"][1]["image"] == Image(red)

        pages = sdk.input_items.list(second.id, limit=2, include=["message.input_image.image_url"])
        items = [item.to_dict() async for item in pages][::-1]
        TypeAdapter(list[ResponseItem]).validate_python(items)
        assert items[0]["content"][1]["image_url"] == picture["image_url"]
        assert items[1:5] == output and len(items) == 7
        ascending = await sdk.input_items.list(second.id, order="asc")
        assert [item.id for item in ascending.data] == [item["id"] for item in items]
        assert ascending.data[0].content[1].image_url is None


@pytest.mark.parametrize("resends", [False, True])
async def test_a_conversation_takes_linear_space_and_gives_it_all_back(store, resends):
    async with on(store) as server:
        sdk, history, ids, used = server.sdk.responses, [], [], []
        for turn in range(6):
            history.append(said(f"{turn}" * 5000))
            given = {"input": history[-1:], "previous_response_id": ids[-1] if ids else None}
            reply = await sdk.create(**{"input": history} if resends else given)
            history += [item.to_dict() for item in reply.output]
            ids.append(reply.id)
            used.append(await store.read(quota.used_bytes, "ann"))
        assert 5000 < used[-1] - used[-2] < used[1] - used[0] + 50 < 7000
        for each in ids[:-1]:
            await sdk.delete(each)
        assert len((await sdk.input_items.list(ids[-1])).data) == 11
        await sdk.delete(ids[-1])
    assert await store.read(quota.used_bytes, "ann") == await count_rows(store) == 0


async def test_nothing_is_left_of_what_expired_was_deleted_or_was_not_to_be_stored(store):
    def is_on_disk(data):
        return any(data in path.read_bytes() for path in Path(store.location.folder).iterdir())

    picture = {"type": "input_image", "image_url": data_url(red := plain("red"))}
    async with on(store) as server:
        sdk = server.sdk.responses
        assert (await sdk.create(input="unkept", store=False)).store is False
        assert await count_rows(store) == 0
        old = await sdk.create(input=[said("expiring " * 9000), said([picture])])
        await sdk.delete((await sdk.create(input="deleted")).id)
        if store.location.folder:
            assert is_on_disk(b"expiring") and is_on_disk(red) and not is_on_disk(b"deleted")
        store.config = store.config.model_copy(update={"keep_responses_s": 0})
        with pytest.raises(openai.NotFoundError):
            await sdk.retrieve(old.id)
        assert (await sdk.create(input="unkept", store=True)).store is False
        with pytest.raises(openai.BadRequestError, match="stores no responses"):
            await sdk.create(input="unkept", background=True)
        await store.sweep()
    assert await store.read(quota.used_bytes, "ann") == await count_rows(store) == 0
    if store.location.folder:
        assert not any(map(is_on_disk, (b"expiring", red, b"unkept", b"Hello.")))


async def test_over_its_quota_a_client_is_served_and_told(store):
    async with on(store, clients={"ann": {"store_quota": "1MiB"}}) as server:
        sdk = server.sdk.responses
        first = await sdk.create(input="a" * 600_000)
        assert (first.store, (await sdk.create(input="b" * 600_000)).store) == (True, False)
        for asking in ({"store": True}, {"background": True}):
            with pytest.raises(openai.APIStatusError, match="over your store_quota") as refusal:
                await sdk.create(input="b" * 600_000, **asking)
            assert refusal.value.status_code == 413
        await sdk.delete(first.id)
        assert (await sdk.create(input="b" * 600_000)).store is True


async def test_a_locked_store_fails_only_the_requests_that_ask_for_it(store):
    async with on(store) as server:
        sdk = server.sdk.responses
        async with locked(store):
            *_, last = [event async for event in await sdk.create(input="Hi", stream=True)]
            assert (last.response.output_text, last.response.store) == ("Hello.", False)
            assert (await sdk.create(input="Hi")).store is False
            with pytest.raises(openai.InternalServerError, match=r"503.*it is locked"):
                await sdk.create(input="Hi", store=True)
        await until(lambda: store.problem is None)
        assert (await sdk.create(input="Hi")).store is True


async def test_a_write_that_ends_after_the_reply_is_taken_back(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "WAIT_S", 0)
    async with opened(tmp_path) as store, on(store) as server:
        async with locked(store, wait_ms=60_000):
            assert (await server.sdk.responses.create(input="Hi")).store is False
        await asyncio.wait(saving._taking_back)
        assert await count_rows(store) == 0


async def test_without_a_store_only_requests_that_need_one_get_503(monkeypatch):
    monkeypatch.delenv("FLEETSERVE_API_KEYS")
    async with scripted("Hello.") as server:
        sdk = server.openai.responses
        reply = await sdk.create(input="Hi")
        assert reply.store is False
        for call in (
            sdk.retrieve(reply.id),
            sdk.create(input="Hi", store=True),
            sdk.create(input="Hi", background=True),
            sdk.create(input="Hi", previous_response_id=reply.id),
            sdk.create(input=[{"type": "item_reference", "id": reply.output[0].id}]),
        ):
            with pytest.raises(openai.InternalServerError, match=r"503.*store cannot be used"):
                await call
    assert len(server.requests) == 1


async def test_references_cannot_stand_for_more_than_a_body_may_hold(tmp_path, monkeypatch):
    monkeypatch.setattr(recall, "MAX_BODY_BYTES", 1000)
    async with opened(tmp_path) as store, on(store) as server:
        reply = await server.sdk.responses.create(input="Hi")
        with pytest.raises(openai.APIStatusError, match=r"413.*limit of 1000 bytes of text"):
            await server.sdk.responses.create(input=[{"id": reply.output[0].id}] * 100)
