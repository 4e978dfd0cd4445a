"""Named keys, their limits and their counts, over real HTTP."""

import asyncio
import logging

import pytest
from prometheus_client.parser import text_string_to_metric_families

from serve_app.config import ClientLimits, ConfigError, parse_args
from serve_app.http import auth
from serve_app.http.app import apply_config
from serve_app.http.keys_file import Keys
from serve_app.routing.clients import Client, RateLimited
from serve_app.telemetry.stats_actor import StatsActor
from tests.support.stand_in_fleet import PROMPT_TOKENS, CountingReplica, model_on, serving, until

LIMITS = {
    "ann": {"max_concurrency": 1},
    "bob": {"models": ["small"], "tokens_per_minute": 10},
}


@pytest.fixture
async def http(tmp_path, monkeypatch):
    monkeypatch.setattr(auth, "RELOAD_PERIOD_S", 0)
    (keys := tmp_path / "keys").write_text("ann: sk-ann\nbob: sk-bob\nsk-plain\n")
    replica = CountingReplica("a")
    models = model_on(replica), model_on(CountingReplica("b"), name="small")
    async with serving(*models, api_keys_file=str(keys), clients=LIMITS) as client:
        client.keys, client.replica = keys, replica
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


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("sk-a  # team", {"sk-a": ""}),
        ('"sk-a"', {"sk-a": ""}),
        ("sk-a,sk-b", {"sk-a": "", "sk-b": ""}),
        ("'sk-a', \"sk,b\",", {"sk-a": "", "sk,b": ""}),
        ("ann: sk-a", {"sk-a": "ann"}),
        ('"ann" :\t"sk-a", sk-b # old', {"sk-a": "ann", "sk-b": "ann"}),
        ("bob:sk-a", {"sk-a": "bob"}),
        ("id:secret", {}),
        ("sk#a'b'c==", {}),
        ("two words", {}),
    ],
)
def test_a_line_gives_the_intended_keys_and_is_itself_a_key_as_before(line, names):
    keys = Keys()
    keys.read_file(f"# staff\r\n\r\n  {line} \r\n", clients=["bob"])
    assert keys.names == names | {line: next(iter(names.values()), "")}


@pytest.mark.parametrize("line", ["id:secret", "sk-a sk-b", "sk-a,sk-b"])
def test_a_doubtful_line_is_named_and_not_quoted(line):
    keys = Keys()
    keys.read_file(f"sk-first\n{line}", clients=[])
    assert [doubt[:7] for doubt in keys.doubts] == ["line 2 "] and line not in keys.doubts[0]


def test_the_variable_takes_names_too():
    keys = Keys()
    keys.read_variable("a,b c:d, ann: e\nf", "KEYS")
    assert keys.names == {"a": "", "b": "", "c:d": "", "e": "ann", "f": ""}


async def test_an_edit_of_the_file_takes_effect_with_no_restart(http):
    http.keys.write_text("\ufeffann: clé\r\n", "utf-8")
    assert (await ask(http, "sk-ann")).status_code == 401
    assert (await get(http, "/usage", "clé".encode())).json()["client"] == "ann"


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (b"# nobody\n", "no key"),
        (b"sk-new\nann:\n", "line 2"),
        (b"ann: sk-new\nbob: sk-new\n", "line 2"),
        ("sk-new".encode("utf-16"), "UTF-8"),
        (None, "No such file"),
    ],
)
async def test_a_bad_edit_keeps_the_old_keys_and_says_so(http, log, edit, cause):
    good = http.keys.read_bytes()
    http.keys.unlink() if edit is None else http.keys.write_bytes(edit)
    assert [(await ask(http, key)).status_code for key in ("sk-ann", "sk-new", "")] == [
        200,
        401,
        401,
    ]
    problem = http.api.state.keys.problem
    assert cause in problem and problem in log.text
    assert "sk-new" not in log.text and str(http.keys) not in problem
    args = {"models": {}, "api_keys_file": str(http.keys), "clients": LIMITS}
    with pytest.raises(ConfigError, match=cause):
        apply_config(http.api, parse_args(args))
    http.keys.write_bytes(good)
    assert http.api.state.keys.problem is None


async def test_a_client_may_use_only_its_models(http):
    refused = await ask(http, "sk-bob", model="chat")
    assert refused.status_code == 403 and "small" in refused.json()["error"]["message"]
    assert list((await get(http, "/usage", "sk-bob")).json()["models"]) == ["small"]


async def test_concurrency_is_limited_over_all_models_and_for_that_client_alone(http):
    http.replica.hold_at = 1
    held = asyncio.create_task(ask(http, "sk-ann", stream=True))
    await until(lambda: http.replica.requests)
    refused = await ask(http, "sk-ann", model="small")
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    assert (await ask(http, "sk-plain", model="small")).status_code == 200
    http.replica.hold_at = None
    assert (await held).text.endswith("[DONE]\n\n")
    assert (await ask(http, "sk-ann")).status_code == 200


async def test_tokens_are_limited_and_a_new_config_keeps_what_was_spent(http):
    assert (await ask(http, "sk-bob", model="small", max_tokens=95)).status_code == 200
    args = {"models": {}, "api_keys_file": str(http.keys)}
    apply_config(http.api, parse_args(args | {"clients": LIMITS}))
    refused = await ask(http, "sk-bob", model="small")
    assert refused.status_code == 429 and "tokens_per_minute" in refused.text
    assert 480 < int(refused.headers["Retry-After"]) <= 540  # 90 tokens over, at 10 a minute
    apply_config(http.api, parse_args(args))
    assert (await ask(http, "sk-bob")).status_code == 200


@pytest.mark.parametrize("limit", ["max_concurrency", "tokens_per_minute"])
async def test_a_limit_holds_across_ingress_replicas_once_they_have_posted(limit):
    stats, here, there = StatsActor(), Client("ann"), Client("ann")
    here.limits = there.limits = ClientLimits(**{limit: 1})

    async def exchange():
        for ingress, client in (("here", here), ("there", there)):
            others = await stats.share_client_loads(ingress, {"ann": client.take_load()})
            client.hear_of(others["ann"])

    await exchange()
    with here.admitted():
        here.charge(100)
        await exchange()
        with pytest.raises(RateLimited, match=limit), there.admitted():
            pass


async def test_usage_metrics_and_the_log_count_by_client_and_hold_no_key_or_prompt(http, log):
    for key, stream in (("sk-ann", True), ("sk-ann", False), ("sk-plain", False)):
        await ask(http, key, stream=stream)
    usage = await get(http, "/usage", "sk-ann")
    assert usage.json()["models"]["chat"] == {
        "requests": 2,
        "errors": 0,
        "prompt_tokens": 2 * PROMPT_TOKENS,
        "cached_tokens": 0,
        "completion_tokens": 6,
    }
    metrics = await get(http, "/metrics", "sk-plain", accept="text/plain;version=0.0.4")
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


async def test_metrics_need_a_key_and_stay_json_for_any_other_accept(http):
    assert (await get(http, "/metrics", "wrong", accept="text/plain")).status_code == 401
    routes = [route for route in http.api.routes if route.path == "/metrics"]
    for accept, name in (("*/*", "metrics"), ("application/json, text/plain, */*", "metrics")):
        scope = {"type": "http", "method": "GET", "path": "/metrics"}
        scope["headers"] = [(b"accept", accept.encode())]
        assert [route.name for route in routes if route.matches(scope)[0].value] == [name]


async def test_no_model_is_named_to_a_caller_without_a_key(http):
    for route in ("/models/nope/index", "/models/nope/health"):
        assert "small" in (await get(http, route, "sk-plain")).text
        response = await http.get(route)
        assert response.status_code == 404 and "small" not in response.text


async def test_the_openapi_document_says_how_to_send_a_key(http):
    document = (await get(http, "/openapi.json", "sk-plain")).json()
    assert document["components"]["securitySchemes"]["bearer"]["scheme"] == "bearer"
    assert {"bearer": []} in document["security"]
    assert document["paths"]["/live"]["get"]["security"] == []
    assert "security" not in document["paths"]["/usage"]["get"]
