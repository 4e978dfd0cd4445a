"""Routes through the real ingress, around replicas that only count."""

import asyncio
import json
from collections import Counter
from dataclasses import replace

import pytest

from deployments.errors import InvalidRequest, PromptTooLong
from deployments.protocol.messages import AdapterRef, LabelScores, TextVector
from deployments.protocol.specs import (
    ActionSpec,
    ChatSpec,
    ClassifierSpec,
    EmbeddingSpec,
    GptSpec,
    RerankerSpec,
    TranscriptionSpec,
)
from deployments.protocol.speech import Transcript
from serve_app.http import sse
from serve_app.http.conversation_key import conversation_key
from serve_app.http.image_parts import SentImage
from serve_app.planning.routes import RouteSpec
from serve_app.routing import recordings
from serve_app.routing.router import Model
from serve_app.routing.routes import Routes
from tests.support.pictures import data_url, encoded, plain
from tests.support.speech import clip, saved
from tests.support.stand_in_fleet import CountingReplica, model_on, serving, until

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
A_THEN_B = {"prod": {"models": ["a"], "fallback": ["b"]}}
TOO_LONG = PromptTooLong("prompt is too long", "messages")


class Replica(CountingReplica):
    """Of any kind. It raises `refusal`, once `is_held` is cleared."""

    def __init__(self, name, refusal=None, **settings):
        super().__init__(name, **settings)
        self.refusal, self.is_held = refusal, False

    async def accept(self):
        await until(lambda: not self.is_held)
        if self.refusal:
            raise self.refusal

    async def deliver(self, request, address):
        await self.accept()
        return await super().deliver(request, address)

    async def score(self, request):
        await self.accept()
        return await super().score(request)

    async def embed(self, request):
        await self.accept()
        return [TextVector(bytes(8), 1)]

    async def classify(self, request):
        await self.accept()
        return [LabelScores(["yes"], [1.0], 1)]

    async def transcribe(self, request):
        await self.accept()
        return Transcript([], "german")

    async def describe(self):
        self.requests.append("describe")


def pair(first, second=None, **settings):
    return model_on(first, name="a", **settings), model_on(
        second or Replica("b"), name="b", **settings
    )


def ask(http, text="Hi", key="", **fields):
    body = {"model": "prod", "messages": [{"role": "user", "content": text}], "max_tokens": 2}
    return asyncio.ensure_future(http.post(CHAT, json=body | fields, headers={"X-API-Key": key}))


def sides(weights, count=4000):
    routes = Routes(lambda name: name)
    routes.specs = {"prod": RouteSpec(models=weights)}
    return [routes.models("prod", n.to_bytes(4))[0] for n in range(count)]


def test_the_split_follows_the_weights_and_a_change_moves_only_what_it_must():
    before, after = sides({"a": 6, "b": 3, "c": 1, "d": 0}), sides({"a": 6, "b": 3, "c": 3})
    shares = {name: count / len(before) for name, count in Counter(before).items()}
    assert shares == pytest.approx({"a": 0.6, "b": 0.3, "c": 0.1}, abs=0.025)
    moved_to = Counter(new for old, new in zip(before, after, strict=True) if old != new)
    assert list(moved_to) == ["c"] and moved_to["c"] / len(before) == pytest.approx(0.15, abs=0.02)


def test_a_conversation_is_known_by_its_whole_first_turn_and_its_pictures():
    def key(*turns):
        return conversation_key("ann", [{"role": role, "content": text} for role, text in turns])

    def picture(colour, written=data_url):
        return "user", [{"type": "image", "image": SentImage(written(plain(colour)))}]

    shared = ("system", "Be brief."), ("assistant", "Hello!"), ("user", "The workspace is /src.")
    later = ("assistant", "Done."), ("user", "More")
    assert key(*shared, ("user", "1")) == key(*shared, ("user", "1"), *later)
    assert key(*shared, ("user", "1")) != key(*shared, ("user", "2"))
    assert key(picture("red")) == key(picture("red", encoded), *later) != key(picture("blue"))


async def test_conversations_with_one_system_prompt_split_and_each_keeps_its_side():
    async with serving(*pair(Replica("a")), routes={"prod": {"models": ["a", "b"]}}) as http:
        answered = []
        for n in range(12):
            turns = [{"role": "user", "content": f"Question {n}"}]
            system = [{"role": "system", "content": "Be brief."}]
            first = (await ask(http, messages=system + turns)).json()["model"]
            turns += [{"role": "assistant", "content": "0 1"}, *HI]
            body = {"model": "prod", "system": "Be brief.", "messages": turns, "max_tokens": 1}
            assert (await http.post("/v1/messages", json=body)).json()["model"] == first
            answered.append(first)
        assert set(answered) == {"a", "b"}


RERANK = {"query": "q", "documents": ["d"]}
GENERATE = {"prompt": "p", "max_tokens": 2}
CONVERSE = {"messages": HI, "max_tokens": 2}
PICTURE = [
    {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": data_url(plain("red"))}}],
    }
]
# A path, a body, and whether the reply has a `model`.
DIALECTS = {
    ChatSpec: [
        (CHAT, CONVERSE, True),
        (CHAT, CONVERSE | {"stream": True, "n": 2}, True),
        (CHAT, CONVERSE | {"messages": PICTURE}, True),
        ("/v1/completions", GENERATE | {"stream": True}, True),
        ("/v1/messages", CONVERSE | {"stream": True}, True),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 16, "stream": True}, True),
        ("/models/prod/chat", CONVERSE, False),
    ],
    GptSpec: [("/generate", GENERATE, False), ("/models/prod/generate/stream", GENERATE, False)],
    RerankerSpec: [("/v2/rerank", RERANK, True), ("/models/prod/rerank", RERANK, False)],
    EmbeddingSpec: [
        ("/v1/embeddings", {"input": "x"}, True),
        ("/tei/embed", {"inputs": "x"}, False),
    ],
    ClassifierSpec: [("/classify", {"input": "x"}, True), ("/predict", {"inputs": "x"}, False)],
}


@pytest.mark.parametrize("spec_type", DIALECTS)
async def test_every_dialect_falls_back_and_says_which_model_answered(spec_type):
    async with serving(*pair(Replica("a", TOO_LONG), spec_type=spec_type), routes=A_THEN_B) as http:
        for path, body, has_model in DIALECTS[spec_type]:
            response = (await http.post(path, json=body | {"model": "prod"})).raise_for_status()
            assert response.headers["X-Fleetserve-Model"] == "b", path
            text = response.text.replace(" ", "")
            assert ('"model":"b"' in text) == has_model and '"model":"a"' not in text, path


async def test_a_fallback_gets_its_own_defaults_and_the_first_deadline():
    class Bot(Replica):
        async def deliver(self, request, address):
            self.asked = request
            await super().deliver(replace(request, max_tokens=1), address)

    first, second = Bot("a", TOO_LONG), Bot("b")
    a = model_on(first, name="a", spec_type=ActionSpec, deadline_ms=60_000)
    b = model_on(second, name="b", spec_type=ActionSpec, sampling={"temperature": 0.9})
    async with serving(a, b, routes=A_THEN_B) as http:
        assert (await http.post("/models/prod/query", json={"state": "x"})).json()["worker"] == "b"
    assert second.asked.sampling["temperature"] == 0.9
    assert second.asked.deadline == first.asked.deadline


async def test_a_recording_is_read_again_for_the_fallback():
    async with serving(
        *pair(Replica("a", TOO_LONG), spec_type=TranscriptionSpec), routes=A_THEN_B
    ) as http:
        files = {"file": saved(clip(1))}
        response = await http.post("/v1/audio/transcriptions", files=files, data={"model": "prod"})
    recordings._DECODER.close()
    assert response.raise_for_status().headers["X-Fleetserve-Model"] == "b"


async def test_a_stream_falls_back_even_after_its_headers_have_gone(monkeypatch):
    monkeypatch.setattr(sse, "KEEP_ALIVE_S", 0.01)
    (slow := Replica("a", TOO_LONG)).is_held = True
    async with serving(*pair(slow), routes=A_THEN_B) as http:
        body = CONVERSE | {"model": "prod", "stream": True}
        async with http.stream("POST", CHAT, json=body) as response:
            slow.is_held = False
            lines = [line async for line in response.aiter_lines() if line.startswith("data: {")]
    assert {json.loads(line.removeprefix("data: "))["model"] for line in lines} == {"b"}


async def test_a_full_model_falls_back_and_a_full_route_says_429():
    replicas = [Replica(name, slots=1, hold_at=1) for name in "ab"]
    async with serving(*pair(*replicas, max_queue=0), routes=A_THEN_B) as http:
        held = []
        for replica in replicas:
            held.append(ask(http))
            await until(replica.requests.__len__)
        refused = await ask(http)
        assert refused.status_code == 429 and "no model of route 'prod'" in refused.text
        for replica in replicas:
            replica.hold_at = None
        assert [(await each).json()["model"] for each in held] == ["a", "b"]


async def test_a_model_without_replicas_is_passed_over_and_started_and_a_failed_one_is_not():
    a, b = pair(first := Replica("a"))
    async with serving(a, b, routes=A_THEN_B) as http:
        a.link.replicas, a.link.has_failed = 0, True
        assert (await ask(http)).json()["model"] == "b" and not first.requests
        a.link.has_failed = False
        assert (await ask(http)).json()["model"] == "b"
        assert await until(lambda: first.requests) == ["describe"]
        b.link.replicas = 0  # so there is nothing better than to wait for the first
        assert (await ask(http)).json()["model"] == "a"
        a.link.has_failed = b.link.has_failed = True
        assert (await ask(http)).status_code == 503


async def test_a_request_that_waits_for_a_start_leaves_once_another_model_can_answer():
    a, b = model_on(name="a"), model_on(Replica("b"), name="b")
    b.link.replicas = 0
    async with serving(a, b, routes=A_THEN_B) as http:
        answer = ask(http)
        await until(lambda: a.link._timeouts.calls)
        assert not a.link.has_calls_that_can_leave
        b.link.replicas = 1
        a.link.release_waiting()
        assert (await answer).json()["model"] == "b"


async def test_nothing_falls_back_for_a_bad_request_or_after_output_or_to_a_weight_of_0():
    first, second = Replica("a", InvalidRequest("bad schema")), Replica("b")
    a, b = pair(first, second)
    routes = A_THEN_B | {"drained": {"models": {"a": 1, "b": 0}}}
    async with serving(a, b, routes=routes) as http:
        assert "bad schema" in (await ask(http)).text
        first.refusal = TOO_LONG
        assert (await ask(http, model="drained")).json()["error"]["code"] == TOO_LONG.code
        first.refusal, first.hold_at = None, 1
        body = CONVERSE | {"model": "prod", "stream": True}
        async with http.stream("POST", CHAT, json=body) as response:
            a.link.abort("it is gone")
            assert "it is gone" in (await response.aread()).decode()
    assert not second.requests


async def test_a_member_may_be_an_alias_an_adapter_or_a_route():
    a = model_on(Replica("a", TOO_LONG), name="a", aliases=["old"])
    b = model_on(second := Replica("b"), name="b", adapters={"shop": "org/shop"})
    routes = {"prod": {"models": ["old"], "fallback": ["inner"]}, "inner": {"models": ["shop"]}}
    async with serving(a, b, routes=routes) as http:
        fleet = http.api.state.fleet
        assert (await ask(http, model="inner")).status_code == 503  # its files have not come
        fleet.adapters.served["shop"] = Model(b.link, AdapterRef("shop", "org/shop"))
        assert (await ask(http)).json()["model"] == "shop"
        assert second.requests[0].adapter.name == "shop"
        assert fleet.deployments_of("inner", ["chat"]) == ["b"]


async def test_access_listings_and_counts_follow_the_route(tmp_path):
    keys = {name: f"sk-4f1d9c0b7a{n}" for n, name in enumerate(("app", "lab", "root"))}
    (tmp_path / "keys").write_text("".join(f"{name}: {key}\n" for name, key in keys.items()))
    clients = {
        "app": {"models": ["prod"], "max_concurrency": 1},
        "lab": {"models": ["a", "b"]},
        "root": {"admin": True},
    }
    a, b = pair(Replica("a", TOO_LONG), second := Replica("b", hold_at=1))
    args = {"routes": A_THEN_B, "clients": clients, "api_keys_file": str(tmp_path / "keys")}
    async with serving(a, b, **args) as http:

        def get(path, client):
            return http.get(path, headers={"X-API-Key": keys[client], "Accept": "text/plain"})

        answer = ask(http, key=keys["app"], model=None)  # its only name is its default
        await until(second.requests.__len__)
        assert "its max_concurrency" in (await ask(http, key=keys["app"])).text
        second.hold_at = None
        assert (await answer).json()["model"] == "b"
        assert (await ask(http, key=keys["app"], model="b")).status_code == 403
        assert (await ask(http, key=keys["lab"])).status_code == 403
        assert "prod" not in (await ask(http, key=keys["lab"], model="typo")).text
        b.link.stop_admitting()
        assert "stopping" not in (await ask(http, key=keys["app"])).text
        assert "stopping" in (await ask(http, key=keys["root"])).text

        (card,) = (await get("/v1/models", "app")).json()["data"]
        assert (card["id"], card["route"]) == ("prod", {"models": {}, "fallback": []})
        card = (await get("/v1/models/prod", "root")).json()
        assert card["route"] == {"models": {"a": 1}, "fallback": ["b"]}
        assert "prod" not in (await get("/v1/models", "lab")).text
        assert "prod" not in (await get("/metrics", "lab")).text
        own, everyones = [(await get("/metrics", client)).text for client in ("app", "root")]
    for sample in (
        'route_requests_total{client="app",model="b",route="prod"} 1.0',
        'route_fallbacks_total{client="app",model="b",route="prod"} 1.0',
        'route_generated_tokens_total{client="app",model="b",route="prod"} 2.0',
        'route_errors_total{client="app",model="",route="prod"} 2.0',
    ):
        assert sample in own and sample in everyones
    assert 'client="root"' not in own and 'model="a"' not in own
    assert 'fleetserve_generated_tokens_total{client="app",model="b"} 2.0' in everyones
