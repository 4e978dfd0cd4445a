"""Named keys, their limits and their counts, over real HTTP."""

import asyncio
import logging
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from deployments.protocol.specs import RerankerSpec
from serve_app.config import ClientLimits, parse_args
from serve_app.http.app import apply_config
from serve_app.routing.clients import Client, RateLimited
from serve_app.telemetry.stats_actor import StatsActor
from tests.support.stand_in_fleet import PROMPT_TOKENS, CountingReplica, model_on, serving, until

ANN, BOB, CAT, ROOT, PLAIN = (f"sk-4f1d9c0b7a{n}" for n in range(5))
LIMITS = {
    "ann": {"max_concurrency": 1},
    "bob": {"models": ["small"], "tokens_per_minute": 10},
    "cat": {"tokens_per_minute": 1000},
    "root": {"admin": True},
}


@pytest.fixture
async def http(tmp_path):
    keys = tmp_path / "keys"
    keys.write_text(f"ann: {ANN}\nbob: {BOB}\ncat: {CAT}\nroot: {ROOT}\n{PLAIN}\n")
    replica, ranker = CountingReplica("a"), CountingReplica("c")
    models = (
        model_on(replica),
        model_on(CountingReplica("b"), name="small"),
        model_on(ranker, name="ranker", spec_type=RerankerSpec),
    )
    async with serving(*models, api_keys_file=str(keys), clients=LIMITS) as client:
        client.keys, client.replica, client.ranker = keys, replica, ranker
        yield client


@pytest.fixture
def log(caplog):
    logger = logging.getLogger("ray.serve")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, "ray.serve"):
        yield caplog
    logger.removeHandler(caplog.handler)


def ask(http, key, **fields):
    body = {"prompt": "a-private-prompt", "max_tokens": 3} | fields
    return http.post("/v1/completions", json=body, headers={"X-API-Key": key})


def get(http, route, key, **headers):
    return http.get(route, headers={"X-API-Key": key, **headers})


async def test_a_revoked_key_is_refused_at_once_and_the_others_work(http):
    http.keys.write_text(f"# ann: {ANN}\nbob: {BOB}\n=======\n")
    statuses = [(await ask(http, key, model="small")).status_code for key in (ANN, BOB, "=======")]
    assert statuses == [401, 200, 401]


async def test_a_client_may_use_only_its_models(http):
    refused = await ask(http, BOB, model="chat")
    assert refused.status_code == 403 and "small" in refused.json()["error"]["message"]
    assert list((await get(http, "/usage", BOB)).json()["models"]) == ["small"]


async def test_concurrency_is_limited_over_all_models_and_for_that_client_alone(http):
    http.replica.hold_at = 1
    held = asyncio.create_task(ask(http, ANN, stream=True))
    await until(lambda: http.replica.requests)
    refused = await ask(http, ANN, model="small")
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    assert (await ask(http, PLAIN, model="small")).status_code == 200
    http.replica.hold_at = None
    assert (await held).text.endswith("[DONE]\n\n")
    assert (await ask(http, ANN)).status_code == 200


async def test_tokens_are_limited_and_a_new_config_keeps_what_was_spent(http):
    assert (await ask(http, BOB, model="small", max_tokens=95)).status_code == 200
    args = {"models": {}, "api_keys_file": str(http.keys)}
    apply_config(http.api, parse_args(args | {"clients": LIMITS}))
    refused = await ask(http, BOB, model="small")
    assert refused.status_code == 429 and "tokens_per_minute" in refused.text
    assert 480 < int(refused.headers["Retry-After"]) <= 546  # 90 tokens over, at 10 a minute
    apply_config(http.api, parse_args(args))
    assert (await ask(http, BOB)).status_code == 200


async def spent(http, model="chat"):
    counts = (await get(http, "/usage", CAT)).json()["models"][model]
    bucket = http.api.state.clients["cat"].tokens
    assert bucket.reserved == 0
    assert bucket.take_unshared() == counts["prompt_tokens"] + counts["completion_tokens"]
    return counts["prompt_tokens"], counts["completion_tokens"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_that_misses_its_deadline_is_charged_for_what_was_made(http, stream):
    http.replica.hold_at = 7
    response = await ask(http, CAT, max_tokens=99, deadline_ms=1000, stream=stream)
    assert "deadline" in response.text
    assert await spent(http) == (PROMPT_TOKENS, 7)


async def test_texts_that_miss_their_deadline_are_charged(http):
    http.ranker.hold_at = 0
    body = {"query": "q", "documents": ["d"] * 100, "deadline_ms": 1000}
    assert (await http.post("/rerank", json=body, headers={"X-API-Key": CAT})).status_code == 504
    assert await spent(http, "ranker") == (100 * PROMPT_TOKENS, 0)


async def test_a_request_that_could_never_fit_is_told_so_and_costs_nothing(http):
    body = {"query": "q", "documents": ["d"] * 201}
    for refused in (
        await ask(http, CAT, prompt=["x"] * 8, n=32, max_tokens=200),
        await http.post("/rerank", json=body, headers={"X-API-Key": CAT}),
    ):
        assert refused.status_code == 400 and "never fit" in refused.text
        assert "Retry-After" not in refused.headers
    assert not (http.replica.requests or http.ranker.requests)
    assert await spent(http) == (0, 0)


async def test_the_count_decides_and_not_the_length_of_the_text(http):
    assert (await ask(http, CAT, prompt=" " * 100_000)).status_code == 200


async def test_open_replies_hold_a_bounded_part_of_the_limit_and_are_never_cut(http):
    http.replica.hold_at = 1
    replies = []
    for count in range(1, 5):
        replies.append(asyncio.create_task(ask(http, CAT, max_tokens=400)))
        await until(lambda count=count: len(http.replica.requests) == count)
    assert (await ask(http, CAT)).status_code == 429
    http.replica.hold_at = None
    for reply in await asyncio.gather(*replies):
        assert reply.json()["usage"]["completion_tokens"] == 400
    assert await spent(http) == (4 * PROMPT_TOKENS, 1600)


async def test_a_client_under_its_limit_is_admitted_whatever_its_max_tokens(http):
    assert (await ask(http, CAT, max_tokens=980)).status_code == 200
    assert (await ask(http, CAT, max_tokens=1001)).status_code == 200


@pytest.mark.parametrize("spends", [False, True])
@pytest.mark.parametrize("limit", ["max_concurrency", "tokens_per_minute"])
async def test_a_limit_holds_across_ingress_replicas_once_they_have_posted(limit, spends):
    stats, here, there = StatsActor(), Client("ann"), Client("ann")
    for client in (here, there):
        client.set_limits(ClientLimits(**{limit: 1}))

    async def exchange():
        for ingress, client in (("here", here), ("there", there)):
            others = await stats.exchange_client_loads(ingress, {"ann": client.take_load()})
            client.hear_of(others["ann"])

    await exchange()
    with here.admitted():
        here.tokens.reserved = 0 if spends else 100
        here.tokens.charge(100 if spends else 0)
        await exchange()
        with pytest.raises(RateLimited, match=limit), there.admitted():
            pass


async def test_usage_metrics_and_the_log_count_by_client_and_hold_no_key_or_prompt(http, log):
    for key, stream in ((ANN, True), (ANN, False), (PLAIN, False)):
        await ask(http, key, stream=stream)
    usage = await get(http, "/usage", ANN)
    assert usage.json()["models"]["chat"] == {
        "requests": 2,
        "errors": 0,
        "prompt_tokens": 2 * PROMPT_TOKENS,
        "cached_tokens": 0,
        "completion_tokens": 6,
        "audio_seconds": 0,
    }
    metrics = await get(http, "/metrics", ROOT, accept="text/plain;version=0.0.4")
    samples = {
        (each.name, each.labels.get("client")): each.value
        for family in text_string_to_metric_families(metrics.text)
        for each in family.samples
        if each.labels["model"] == "chat"
    }
    assert samples["fleetserve_generated_tokens_total", "ann"] == 6
    assert samples["fleetserve_generated_tokens_total", ""] == 3
    assert samples["fleetserve_first_token_seconds_count", None] == 3
    line = f"client=ann model=chat prompt_tokens={PROMPT_TOKENS} completion_tokens=3"
    assert len({id(record) for record in log.records if line in record.message}) == 2
    for text in (usage.text, metrics.text, log.text):
        assert "sk-" not in text and "private" not in text


async def test_a_log_line_carries_the_requests_id_and_no_line_break(http, log):
    await http.get("/a%0Ab?key=sk-a", headers={"X-Request-Id": "mine"})
    (record,) = {record for record in log.records if record.message.startswith("GET")}
    assert record.request_id == "mine" and record.message.startswith("GET /a%0Ab 404 ")


async def test_a_long_request_id_is_cut_in_the_log(http, log):
    await http.get("/live", headers={"X-Request-Id": "x" * 12_000})
    assert {record.request_id for record in log.records if "/live" in record.message} == {"x" * 128}


async def test_metrics_need_a_key_and_stay_json_for_any_other_accept(http):
    assert (await get(http, "/metrics", "wrong", accept="text/plain")).status_code == 401
    routes = [route for route in http.api.routes if route.path == "/metrics"]
    for accept, name in (("*/*", "metrics"), ("application/json, text/plain, */*", "metrics")):
        scope = {"type": "http", "method": "GET", "path": "/metrics"}
        scope["headers"] = [(b"accept", accept.encode())]
        assert [route.name for route in routes if route.matches(scope)[0].value] == [name]


async def test_a_client_is_told_only_of_its_own_models_and_counts(http):
    await ask(http, ANN, model="small")
    assert (await ask(http, BOB)).json()["model"] == "small"  # its default is its own
    unknown, other = await ask(http, BOB, model="nope"), await ask(http, BOB, model="ranker")
    assert (unknown.status_code, other.status_code) == (404, 403)
    assert "small" in unknown.text and "ranker" not in unknown.text + other.text
    metrics = (await get(http, "/metrics", BOB, accept="text/plain")).text
    assert 'fleetserve_requests_total{client="bob",model="small"} 1.0' in metrics
    assert not re.search("ann|chat|ranker|(?<!audio_)seconds", metrics)
    assert "clients" not in (await get(http, "/usage", PLAIN)).json()
    everyone = (await get(http, "/usage", ROOT)).json()["clients"]
    assert everyone["ann"]["small"]["requests"] == everyone["bob"]["small"]["requests"] == 1


async def test_the_openapi_document_says_how_to_send_a_key(http):
    document = (await get(http, "/openapi.json", PLAIN)).json()
    assert document["components"]["securitySchemes"]["bearer"]["scheme"] == "bearer"
    assert {"bearer": []} in document["security"]
    assert document["paths"]["/live"]["get"]["security"] == []
    assert {"bearer": []} in document["paths"]["/"]["get"]["security"]
    assert "security" not in document["paths"]["/usage"]["get"]
