import asyncio
import json
import random
import tracemalloc

import pytest
from fastapi.exceptions import RequestValidationError
from pydantic_core import ValidationError

from serve_app.dialects import AT_ROOT, PER_MODEL
from serve_app.http import body, front, limits
from tests.support.stand_in_fleet import CountingReplica, model_on, serving

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


@pytest.fixture
async def http():
    async with serving(model_on(CountingReplica("a"))) as client:
        yield client


def array_of(item, size_bytes):
    return b"[" + (item + b",") * (size_bytes // (len(item) + 1)) + item + b"]"


@pytest.mark.parametrize(
    ("route", "start", "item", "size_bytes", "cause"),
    [
        ("/detokenize", b'{"tokens":', b'""', 2**20, "tokens"),
        ("/v1/chat/completions", b'{"metadata":', b"[]", 15 * 2**20, "arrays and objects"),
        ("/v1/chat/completions", b'{"metadata":', b"0", 15 * 2**20, "values"),
        ("/v1/completions", b'{"prompt":', b"null", 2**20, "prompt"),
    ],
)
async def test_a_hostile_body_is_refused_in_memory_like_its_size(
    http, route, start, item, size_bytes, cause
):
    content = start + array_of(item, size_bytes) + b"}"
    tracemalloc.start()
    response = await http.post(route, content=content)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert response.status_code in (400, 422) and cause in response.text
    assert peak_bytes < 12 * size_bytes


def test_every_collection_of_every_route_stops_at_its_first_bad_item():
    routes = [route for routes in (*AT_ROOT, *PER_MODEL) for route in routes.routes]
    body_types = {route.body_field.field_info.annotation for route in routes if route.body_field}
    assert len(body_types) > 10
    for body_type in body_types:
        for name in body_type.model_fields:
            for flood in ([None] * 100, [[None] * 100], [{"content": [None] * 100}]):
                try:
                    body._fail_fast_validator(body_type).validate_python({name: flood})
                except ValidationError as error:
                    assert error.error_count() < 30, (body_type, name)


async def test_a_map_is_counted_before_its_items_are_checked(http):
    bias = dict.fromkeys(map(str, range(limits.MAX_LOGIT_BIAS + 1)), "no number")
    response = await http.post("/v1/chat/completions", json=CHAT | {"logit_bias": bias})
    assert f"at most {limits.MAX_LOGIT_BIAS} items" in response.json()["error"]["message"]


async def test_brackets_are_counted_as_a_parser_would_across_any_slicing(monkeypatch):
    rng = random.Random(0)

    def draw(depth):
        """A value, and the number of arrays and objects in it."""
        if depth == 0 or rng.random() < 0.3:
            return "".join(rng.choices('[]{}",\\é', k=rng.randrange(6))), 0
        items = [draw(depth - 1) for _ in range(rng.randrange(4))]
        values = [value for value, _ in items]
        value = values if rng.random() < 0.5 else {f'\\"[{n}': v for n, v in enumerate(values)}
        return value, 1 + sum(count for _, count in items)

    for _ in range(150):
        value, containers = draw(4)
        monkeypatch.setattr(body, "_SLICE_BYTES", rng.randrange(1, 12))
        monkeypatch.setattr(body, "MAX_JSON_CONTAINERS", containers)
        await body.check_shape(json.dumps(value).encode())
        monkeypatch.setattr(body, "MAX_JSON_CONTAINERS", containers - 1)
        with pytest.raises(RequestValidationError):
            await body.check_shape(json.dumps(value).encode())


async def test_a_large_honest_body_is_served(http):
    text = '[{",\\' * limits.MAX_JSON_CONTAINERS
    messages = [{"role": "user", "content": text}]
    assert (await http.post("/v1/chat/completions", json=CHAT | {"messages": messages})).is_success


async def answer_to(port, sent):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(sent)
    try:
        return await asyncio.wait_for(reader.read(), 60)
    finally:
        writer.close()


async def test_half_a_body_times_out_with_408(http, monkeypatch):
    monkeypatch.setattr(body, "BODY_PAUSE_TIMEOUT_S", 0.05)
    sent = b"POST /query HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"
    assert (await answer_to(http.port, sent)).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("sent", [b"", b"GET /live HTTP/1.1\r\nHo"])
async def test_a_connection_that_never_finishes_its_headers_is_closed(monkeypatch, sent):
    monkeypatch.setattr(front, "HEADERS_TIMEOUT_S", 0.05)
    async with serving(model_on(), http=front.HeadersTimeout) as http:
        assert await answer_to(http.port, sent) == b""
