"""From a request in each dialect to the conversation that a replica gets."""

import asyncio
import base64
import json
import random
from dataclasses import replace

import pytest

from deployments.errors import InvalidRequest, Unavailable
from deployments.protocol.messages import Conversation, GenerateRequest, Image
from deployments.protocol.specs import GptSpec
from serve_app.config import DEFAULT_KEYS_ENV
from serve_app.http import body, image_loading, image_memory, image_parts, limits
from serve_app.http.image_parts import SentImage
from serve_app.http.lifted_strings import LiftedStrings
from serve_app.routing.content_keys import content_key
from serve_app.routing.losses import Losses
from tests.support.pictures import data_url, encoded, plain, raw_png
from tests.support.scripted_replica import scripted
from tests.support.stand_in_fleet import CountingReplica, model_on, serving, until

RED = plain("red")
LARGE = plain("blue", kind="JPEG") + random.Random(0).randbytes(50_002)
CHAT = "/v1/chat/completions"


def text(words):
    return {"type": "text", "text": words}


def image(data):
    return {"type": "image", "image": Image(data)}


def chat_part(data):
    url = data if isinstance(data, str) else data_url(data)
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def responses_part(data):
    return {"type": "input_image", "image_url": data_url(data), "detail": "auto"}


def messages_part(data):
    source = {"type": "base64", "media_type": "image/png", "data": encoded(data)}
    return {"type": "image", "source": source}


def user(*content, role="user"):
    return {"role": role, "content": list(content)}


def asking(*content, **fields):
    return {"messages": [user(*content)], "max_tokens": 1, **fields}


def request_to(route, data):
    """A user's turn and a tool's result, each with `data` among texts."""
    part = {"/v1/responses": responses_part}.get(route, chat_part)
    part = messages_part if "messages" in route else part
    asked, result = user(text("a"), text("b"), part(RED), part(data), text("c")), [part(data)]
    if route == "/v1/responses":
        call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
        output = {"type": "function_call_output", "call_id": "1", "output": [*result, text("d")]}
        return {"input": [asked, call, output]}
    if "messages" in route:
        call = user({"type": "tool_use", "id": "1", "name": "look", "input": {}}, role="assistant")
        output = user({"type": "tool_result", "tool_use_id": "1", "content": [*result, text("d")]})
    else:
        call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look"}}]}
        output = user(*result, text("d"), role="tool") | {"tool_call_id": "1"}
    return {"messages": [asked, call, output], "max_tokens": 9}


ROUTES = [CHAT, "/chat", "/tokenize", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"]


@pytest.fixture
async def http():
    replica = CountingReplica("a")
    models = model_on(replica), model_on(name="blind", vision=False)
    async with serving(*models, model_on(name="gpt", spec_type=GptSpec)) as client:
        client.replica, client.model = replica, models[0]
        yield client


@pytest.mark.parametrize("route", ROUTES)
async def test_text_and_images_reach_the_replica_in_order_and_a_bad_one_is_named(route):
    async with scripted("Hi") as server:
        prompts = []

        async def tokenize(prompt, add_bos):
            prompts.append(prompt)
            return [0]

        server.replica.tokenize = tokenize
        (await server.http.post(route, json=request_to(route, LARGE))).raise_for_status()
        refusal = await server.http.post(route, json=request_to(route, b"private " * 999))
    (conversation,) = prompts + [request.prompt for request in server.requests]
    asked, _, result = conversation.messages
    assert asked["content"] == [text("a\nb"), image(RED), image(LARGE), text("c")]
    assert (result["role"], result["content"]) == ("tool", [image(LARGE), text("d")])
    first = "input" if "responses" in route else "messages"
    last = {"/v1/responses": "output.0"}.get(route, "content.0")
    last += ".content.0" * ("messages" in route)
    assert conversation.images[-1].where == f"{first}.2.{last}"
    assert refusal.status_code == 400 and len(refusal.text) < 300
    assert f"{first}.0.content.3: the image is damaged" in refusal.text


URL = data_url(LARGE)
SPELLINGS = {
    "PHP": lambda sent: sent.replace("/", "\\/"),
    ".NET and Gson": lambda sent: sent.replace("+", "\\u002B").replace("=", "\\u003d"),
    "line breaks": lambda sent: sent.replace(
        encoded(LARGE), base64.encodebytes(LARGE).decode().replace("\n", "\\r\\n")
    ),
    "URL-safe, unpadded": lambda sent: sent.replace(
        encoded(LARGE), base64.urlsafe_b64encode(LARGE).decode().rstrip("=")
    ),
    "indented": lambda sent: json.dumps(json.loads(sent), indent=2),
    "an escaped key": lambda sent: sent.replace('"url"', '"\\u0075rl"'),
    "capitals": lambda sent: sent.replace("data:image/png;base64", "DATA:;charset=utf-8;BASE64"),
    "a plain string": lambda _: json.dumps(asking({"type": "image_url", "image_url": URL})),
}


async def test_base64_is_read_however_a_client_writes_it(http, monkeypatch):
    monkeypatch.setattr(image_parts, "_SLICE_BYTES", 301)
    for name, respell in SPELLINGS.items():
        response = await http.post(CHAT, content=respell(json.dumps(asking(chat_part(LARGE)))))
        assert response.is_success, (name, response.text)
        assert http.replica.requests.pop().prompt.images == [Image(LARGE)], name


def test_lifting_strings_loses_nothing_however_the_body_is_cut():
    rng = random.Random(0)
    for _ in range(200):
        ends = ["", '"', "\\", '","url":"' + "b" * 5000, "é"]
        values = ["a" * rng.choice([9, 4090, 4096, 9000]) + rng.choice(ends) for _ in range(4)]
        keys = rng.choices(["url", "data", "text", 'my"url'], k=4)
        sent = json.dumps([{key: value} for key, value in zip(keys, values, strict=True)]).encode()
        strings, size = LiftedStrings(), rng.choice([50, 1000, 4100, 2**20])
        for start in range(0, len(sent), size):
            strings.feed(sent[start : start + size])
        assert strings.put_back(bytes(strings.text), strings.others_than([])) == sent
        images = [SentImage(*each.values()) for each in json.loads(strings.text)]
        strings.hand_over(images)
        assert [b"".join(each.slices()).decode() for each in images] == values
        for key, value, each in zip(keys, values, images, strict=True):
            assert isinstance(each.source, bytearray) or key == "text" or value != "a" * 9000


async def test_base64_that_is_no_image_stays_text_and_counts_as_text(http, monkeypatch):
    def sent(data):
        call = {"type": "tool_use", "id": "1", "name": "save", "input": {"data": data, "url": URL}}
        turns = [user(messages_part(LARGE), text(URL)), user(call, role="assistant")]
        return {"messages": turns, "max_tokens": 1}

    (await http.post("/v1/messages", json=sent(encoded(LARGE)))).raise_for_status()
    asked, answer = http.replica.requests[0].prompt.messages
    assert asked["content"] == [image(LARGE), text(URL)]
    assert answer["tool_calls"][0]["function"]["arguments"] == {"data": encoded(LARGE), "url": URL}
    monkeypatch.setattr(body, "MAX_BODY_BYTES", 4 * len(URL))
    assert (await http.post("/v1/messages", json=sent(URL * 3))).status_code == 413


async def test_photos_may_be_larger_than_text_and_only_where_images_are_taken(http):
    photo = raw_png(8064, 6048).ljust(limits.MAX_BODY_BYTES, b"\0")
    (await http.post(CHAT, json=asking(chat_part(photo)))).raise_for_status()
    assert http.replica.requests[0].prompt.images == [Image(photo)]
    declared = {CHAT: limits.MAX_IMAGE_BODY_BYTES + 1, "/v1/completions": limits.MAX_BODY_BYTES + 1}
    endless_text = (CHAT, 2**27, b'{"a":"' + b"a" * limits.MAX_BODY_BYTES)
    for route, size, start in [*((*each, b"") for each in declared.items()), endless_text]:
        reader, writer = await asyncio.open_connection("127.0.0.1", http.port)
        head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n\r\n"
        writer.write(head.encode() + start)
        assert (await reader.readline()).startswith(b"HTTP/1.1 413")
        writer.close()


FILE_ID = {"type": "input_image", "file_id": "file-1"}
UNSCALED = messages_part(RED) | {"transformations": {"oversized_image": "error"}}
THOUGHT = {"type": "reasoning", "summary": [responses_part(RED)]}
REFUSED = [
    (CHAT, asking(chat_part(raw_png(20_000, 20_000))), "too many pixels"),
    (CHAT, asking(chat_part("data:image/png;base64,b'iVBO'")), "not valid base64"),
    (CHAT, asking(chat_part("data:image/png;base64,iVBOR")), "not valid base64"),
    (CHAT, asking(chat_part("data:image/png,iVBO")), "starts like `data:image/png;base64,`"),
    (CHAT, asking(chat_part(encoded(LARGE))), "Send it as a data URL"),
    (CHAT, asking(chat_part("cat.png")), "Send it as a data URL"),
    (CHAT, asking(*[chat_part(RED)] * 33), "content.32: the request has 33 images"),
    (CHAT, asking(*[chat_part(LARGE)] * 21), "content.20: the image takes the request's images"),
    (CHAT, asking(chat_part(LARGE), n=21), "once for each of `n`, over the limit of 1 MiB"),
    (
        CHAT,
        asking(chat_part(RED), model="blind"),
        "'blind' cannot read the image, because it has no",
    ),
    (CHAT, asking(chat_part(RED), model="gpt"), "only the kind `chat` reads images"),
    (CHAT, {"messages": [user(chat_part(RED), role="system")]}, "in a turn of the system"),
    (CHAT, {"messages": [user(text("a")) | {"images": [encoded(RED)]}]}, "'image_url' parts"),
    (CHAT, asking(chat_part(RED) | text("a")), "a part of its own"),
    (CHAT, asking({"type": "image_url"}), "needs 'image_url'"),
    (CHAT, asking({"type": "file", "file": {"file_data": URL}}), "'file' content"),
    (CHAT, asking(messages_part(LARGE)), "'image' content is not supported: send 'text' or"),
    ("/v1/completions", {"prompt": "a", "image_data": [{"data": "a"}]}, "image_data: is not"),
    ("/generate", {"prompt": "a", "images": [encoded(RED)]}, "images: are not supported"),
    ("/v1/responses", {"input": [user(FILE_ID)]}, "no files for a 'file_id'"),
    ("/v1/responses", {"input": [user(responses_part(RED), role="assistant")]}, "the assistant"),
    ("/v1/responses", {"input": [THOUGHT]}, "input.0.summary.0: the image is in reasoning"),
    ("/v1/messages", asking({"type": "image", "source": {"type": "file"}}), "stores no files"),
    ("/v1/messages", asking(messages_part(LARGE) | {"type": "document"}), "'document' content"),
    ("/v1/messages", asking(text("a"), system=[messages_part(RED)]), "only text as the system"),
    ("/v1/messages", asking(UNSCALED), "oversized_image"),
]


async def test_what_no_model_would_see_is_refused_with_its_cause(http, monkeypatch):
    monkeypatch.setattr(image_loading, "MAX_IMAGES_BYTES", 2**20)
    for route, sent, words in REFUSED:
        response = await http.post(route, json=sent)
        assert (response.status_code, words in response.text) == (400, True), response.text
        assert len(response.text) < 400 and "iVBO" not in response.text
    assert not http.replica.requests


async def test_an_ingress_holds_only_so_many_images_and_lets_them_go(http, monkeypatch):
    monkeypatch.setattr(image_memory, "HELD_IMAGES_BYTES", 2 * len(LARGE))
    sent, http.replica.hold_at = asking(chat_part(LARGE)), 0
    async with http.stream("POST", CHAT, json=sent | {"stream": True}):
        assert (await http.post(CHAT, json=sent)).status_code == 429
    http.replica.hold_at = None
    await until(lambda: not http.model.in_flight)
    for _ in range(3):
        (await http.post(CHAT, json=sent)).raise_for_status()


@pytest.mark.parametrize(("limit", "reserved"), [(10**6, range(4096, 4200)), (100, [6])])
async def test_a_limit_counts_an_image_by_tokens_and_not_by_bytes(monkeypatch, limit, reserved):
    """Near the limit the replica counts."""
    monkeypatch.setenv(DEFAULT_KEYS_ENV, "ann: sk-4f1d9c0b7a")
    model = model_on(CountingReplica("a", hold_at=0))
    model.plan.share = replace(model.plan.share, max_context=2**17)
    async with serving(model, clients={"ann": {"tokens_per_minute": limit}}) as http:
        http.headers["Authorization"] = "Bearer sk-4f1d9c0b7a"
        async with http.stream("POST", CHAT, json=asking(chat_part(LARGE), stream=True)):
            tokens = http.api.state.clients["ann"].tokens
            assert limit - round(tokens.room) in reserved


def test_requests_that_differ_only_in_their_image_are_told_apart():
    red, blue = ([text("What is it?"), image(data)] for data in (RED, LARGE))
    assert content_key(red) == content_key([image(RED), text("And?")]) != content_key(blue)
    red, blue = (GenerateRequest(Conversation([user(*parts)])) for parts in (red, blue))
    losses = Losses("chat")
    with pytest.raises(Unavailable):
        losses.count(red, 2, was_isolated=True)
    losses.check(blue)
    with pytest.raises(InvalidRequest, match="crashed"):
        losses.check(red)
