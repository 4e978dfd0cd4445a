import pytest

from serve_app.http import missing_routes
from tests.support.stand_in_fleet import CountingReplica, model_on, serving, until


@pytest.fixture
async def http():
    replica = CountingReplica("a")
    async with serving(model_on(replica), model_on(name="other")) as client:
        client.replica = replica
        yield client


async def test_head_is_answered_like_get_with_no_body(http):
    head, get = await http.head("/live"), await http.get("/live")
    assert (head.status_code, head.content) == (200, b"")
    assert head.headers["Content-Length"] == get.headers["Content-Length"]
    assert (await http.head("/query")).status_code == 405


@pytest.mark.parametrize(
    ("route", "keys", "remedy"),
    [
        ("/api/chat", ["detail"], "/v1/chat/completions"),
        ("/models/chat/embed", ["detail"], "/tei/embed"),
        ("/v1/conversations/conv_1/items", ["error"], "the whole history"),
        ("/v1/v1/messages", ["type", "error"], "no /v1 at its end"),
        ("/embedded", ["detail"], "/docs"),
    ],
)
async def test_a_missing_route_says_what_to_use_in_its_clients_envelope(http, route, keys, remedy):
    response = await http.post(route, json={})
    assert (response.status_code, list(response.json())) == (404, keys)
    assert remedy in response.text


async def test_every_route_that_a_remedy_names_exists(http):
    named = {
        word.rstrip(":,")
        for remedy in missing_routes._REMEDIES
        for word in remedy.split()
        if word.startswith("/") and word not in ("/v1", "/tei")
    }
    assert named <= {route.path for route in http.api.routes}


async def test_a_body_that_names_another_model_than_the_path_is_refused(http):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "stream": False}
    assert (await http.post("/models/chat/chat", json=body | {"model": "org/model"})).is_success
    assert (await http.post("/models/chat/chat", json=body | {"model": "other"})).status_code == 400


async def test_an_aborted_stream_gets_a_last_frame(http):
    http.replica.hold_at = 2
    body = {"prompt": "x", "max_tokens": 9, "stream": True}
    async with http.stream("POST", "/v1/completions", json=body) as response:
        http.api.state.fleet.models["chat"].link.abort("the server is stopping")
        *_, last = (await response.aread()).decode().strip().split("\n\n")
    assert last.startswith('data: {"error"') and "the server is stopping" in last
    await until(lambda: not http.replica.tasks)


async def test_a_model_that_is_slow_to_start_gives_503_with_retry_after(http):
    http.api.state.fleet.models["other"].link._timeouts.start_wait_s = 0.01
    body = {"model": "other", "prompt": "x", "stream": True}
    response = await http.post("/v1/completions", json=body)
    assert (response.status_code, response.headers["Retry-After"]) == (503, "5")
