"""One fleet of tiny models behind API keys, some of them broken: access, limits and overload."""

import itertools
import json
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import unquote_to_bytes

import httpx
import openai
import psutil
import pytest
import yaml
from pydantic_core import to_json

from serve_app.config import FleetConfig
from serve_app.http import limits
from serve_app.http.messages import ConversationBody
from serve_app.ingress import build_api
from serve_app.local.local_ray import free_port
from tests.support.fleet import running_fleet, wait_for
from tests.support.models import save_tiny_chat_model, save_tiny_reranker

pytestmark = pytest.mark.slow

KEY, FILE_KEY, ANN_KEY = "sk-4f1d9c0b7a", "sk-e82a66d013", "sk-90bb27c5fe"
SEARCH_KEY, SPARE_KEY = "sk-17c3a4d8e0", "sk-5d20f7e91c"
ORIGIN = "https://game.example"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "x", "max_tokens": 30_000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def fleet():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiny = str(save_tiny_chat_model(folder / "tiny", max_position_embeddings=32768))
        holed = save_tiny_chat_model(folder / "holed")
        config = json.loads((holed / "config.json").read_text())
        (holed / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
        lines = ["\ufeff# staff", f"ops: {FILE_KEY}", f"ann: {ANN_KEY}", f"search: {SEARCH_KEY}"]
        (folder / "keys").write_text("\r\n".join(lines))
        narrow = {"max_concurrency": 1, "max_queue": 1, "max_context": 32768}
        unusable = {"backend": "onnx", "providers": ["NoSuchExecutionProvider"]}
        models = {
            "chat": {"kind": "chat", "source": tiny, **unusable, "fallback": ["transformers"]},
            "narrow": {"kind": "action", "source": tiny, **narrow},
            "reranker": {"kind": "reranker", "source": str(save_tiny_reranker(folder / "ranker"))},
            "holed": {"kind": "chat", "source": str(holed)},
            "unfetched": {"kind": "gpt", "source": str(folder / "unfetched")},
        }
        settings = {"api_keys_file": str(folder / "keys"), "cors_origins": [ORIGIN]}
        settings["clients"] = {
            "ann": {"max_concurrency": 8},
            "ops": {"admin": True},
            "search": {"models": ["reranker", "chat"], "tokens_per_minute": 1000},
        }
        variable = {"FLEETSERVE_API_KEYS": f"ops: {KEY}, {SPARE_KEY} # from March"}
        with running_fleet(models, env=variable, **settings) as up:
            up.http.headers["Authorization"] = f"Bearer {KEY}"
            up.models_folder = name
            yield up


def chat(fleet, **body):
    return fleet.http.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 1} | body)


def hold(fleet, stack, model, count=1):
    """Start replies that last until `stack` closes, and never read them."""
    for _ in range(count):
        request = fleet.http.stream("POST", "/v1/completions", json=ENDLESS | {"model": model})
        assert stack.enter_context(request).status_code == 200


def wait_until_idle(fleet, model):
    wait_for(lambda: not any(map(fleet.load(model).get, ("in_flight", "running", "waiting"))))


def test_models_that_cannot_load_are_named_once_and_the_others_serve(fleet):
    assert fleet.output.count("holed cannot load") == fleet.output.count("lacks 9 weights") == 1
    assert fleet.output.count("unfetched cannot load") == fleet.output.count("does not exist") == 1
    assert "Traceback" not in fleet.output
    health = fleet.http.get("/health")
    assert (health.status_code, health.json()["status"]) == (503, "degraded")
    assert "lacks 9 weights" in health.json()["models"]["holed"]["error"]
    assert chat(fleet).status_code == 200
    for model in ("holed", "unfetched"):
        refused = chat(fleet, model=model)
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "5")
        assert model in refused.json()["error"]["message"]


def test_health_shows_a_fallback_and_its_reason(fleet):
    model = fleet.http.get("/health").json()["models"]["chat"]
    assert (model["status"], model["backend"]) == ("healthy", "transformers")
    assert "NoSuchExecutionProvider" in model["fallback_reason"]


def test_no_page_shows_a_server_path_or_a_key(fleet):
    for route in ("/", "/health", "/plan", "/v1/models", "/stats", "/models/reranker/health"):
        text = fleet.http.get(route).text
        assert fleet.models_folder not in text and KEY not in text, route


def test_every_route_but_the_probes_and_the_page_needs_a_key(fleet):
    paths = fleet.http.get("/openapi.json").json()["paths"]
    unlocked = set()
    with httpx.Client(base_url=fleet.url, headers={"Authorization": "Bearer wrong"}) as stranger:
        for path, methods in paths.items():
            url = path.replace("{name}", "chat").replace("{model}", "chat")
            for method in methods:
                if stranger.request(method, url, json={}).status_code != 401:
                    unlocked.add(path)
    assert {"/live", "/health"} <= unlocked
    assert all(
        path.endswith(("/live", "/ready", "/health")) or "/index" in path for path in unlocked
    )


def every_request(models):
    """To each route of the app, hidden ones too, for each model, by path and by body."""
    fields = {"messages": HELLO, "prompt": "x", "input": "x", "state": "x", "max_tokens": 1}
    fields |= {"query": "q", "documents": ["d"], "texts": ["d"], "inputs": "x", "tokens": [1]}
    fields |= {"prompts": ["x"], "pairs": [{"query": "q", "document": "d"}], "stream": False}
    fields |= {"text_1": "q", "text_2": "d", "max_output_tokens": 1}
    for route in build_api(FleetConfig(models={})).routes:
        for method, model in itertools.product(route.methods, models):
            path = re.sub(r"{.*?}", model or "nope", re.sub(r"{\w+_id}", "nope", route.path))
            if method != "GET":
                yield method, path, {"json": fields | ({"model": model} if model else {})}
                continue
            for accept in ("*/*", "text/plain"):
                query = {"model": model} if model else {}
                yield method, path, {"params": query, "headers": {"Accept": accept}}


@pytest.mark.parametrize("key", [SEARCH_KEY, None])
def test_no_route_tells_a_client_of_another_or_of_its_models(fleet, key):
    assert fleet.http.post("/query", json={"state": "x"}).json()["action"]
    others = r"\b(ann|ops|narrow|holed|unfetched)\b" + ("" if key else r"|\b(tiny|ranker)\b")
    assert {"ops", "narrow"} <= set(re.findall(r"\w+", fleet.http.get("/usage").text))
    statuses = set()
    with httpx.Client(base_url=fleet.url, headers={"X-API-Key": key} if key else {}) as http:
        for method, path, parts in every_request([None, "reranker", "narrow", "unfetched", "nope"]):
            response = http.request(method, path, timeout=300, **parts)
            statuses.add(response.status_code)
            assert not re.search(others, response.text + str(response.headers)), (path, parts)
            if not key and path.endswith("/health") and response.status_code != 404:
                assert list(response.json()) == ["status"]
    assert {200, 403 if key else 401, 404} <= statuses and 500 not in statuses


def test_a_client_sees_only_its_own_counts(fleet):
    own = {"Authorization": f"Bearer {ANN_KEY}"}
    before = fleet.http.get("/plan", headers=own).json()["models"]["chat"]["load"]
    assert chat(fleet).status_code == 200
    assert fleet.http.get("/plan", headers=own).json()["models"]["chat"]["load"] == before


def test_a_token_limit_is_held_by_the_models_own_count(fleet):
    def rerank(documents):
        own = {"Authorization": f"Bearer {SEARCH_KEY}"}
        return fleet.http.post("/rerank", json={"query": "q", "documents": documents}, headers=own)

    assert "never fit" in rerank(["a b c"] * 2000).json()["detail"]
    assert rerank(["word " * 100_000]).status_code == 200  # cut to the model's length


def test_a_hang_up_is_charged_for_the_work_that_was_done(fleet):
    def generated():
        return fleet.http.get("/usage").json()["models"]["chat"]["completion_tokens"]

    before = generated()
    with pytest.raises(httpx.ReadTimeout):
        fleet.http.post(TEXT, json=ENDLESS | {"model": "chat", "stream": False}, timeout=3)
    wait_until_idle(fleet, "chat")
    assert generated() > before


def test_probes_answer_while_the_controller_is_frozen(fleet):
    children = psutil.Process(fleet.process.pid).children(recursive=True)
    (controller,) = [p for p in children if "ServeController" in "".join(p.cmdline()[:1])]
    expected = fleet.http.get("/health").json()["models"].keys()
    controller.suspend()
    try:
        for _ in range(3):
            time.sleep(0.3)  # until what the ingress knows is due to be read again
            assert fleet.http.get("/ready").status_code == 200
            assert fleet.http.get("/health").json()["models"].keys() == expected
    finally:
        controller.resume()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "exit_code", "said", "limit"),
    [
        ("api_keys_file:", "# api_keys_file:", 1, "API key", 1000),
        ("search:", "serach:", 1, "is 'search'", 1000),
        ("minute: 1000", "minute: 2000", 0, "Applied", 2000),
    ],
)
def test_apply_changes_a_limit_in_place_and_reports_an_edit_that_would_lift_it(
    fleet, tmp_path, old, new, exit_code, said, limit
):
    (config := tmp_path / "config.yaml").write_text(fleet.config.read_text().replace(old, new))
    document = yaml.safe_load(config.read_text())
    for broken in ("holed", "unfetched"):
        del document["applications"][0]["args"]["models"][broken]
    config.write_text(yaml.safe_dump(document, sort_keys=False))
    command = [sys.executable, "-m", "serve_app", "apply", config, "--port", str(fleet.port)]
    ingress = fleet.pids("ingress")
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == exit_code
    assert said in " ".join((result.stdout + result.stderr).split())
    usage = fleet.http.get("/usage", headers={"Authorization": f"Bearer {SEARCH_KEY}"}).json()
    assert (usage["limits"]["tokens_per_minute"], fleet.pids("ingress")) == (limit, ingress)


@pytest.mark.slow
def test_an_ingress_that_restarts_after_the_last_key_is_revoked_serves(fleet):
    keys = Path(fleet.models_folder) / "keys"
    text, (pid,) = keys.read_bytes(), fleet.pids("ingress")

    def status(key):
        with suppress(httpx.HTTPError):
            return httpx.get(f"{fleet.url}/usage", headers={"X-API-Key": key}).status_code

    keys.write_text("")
    try:
        assert status(ANN_KEY) == 401
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: fleet.pids("ingress") not in ([], [pid]) and status(KEY) == 200, 180)
        assert status(ANN_KEY) == 401
    finally:
        keys.write_bytes(text)
    assert status(ANN_KEY) == 200


def test_keys_come_from_the_variable_and_the_file(fleet):
    for key in (KEY, SPARE_KEY, FILE_KEY):
        assert fleet.openai.with_options(api_key=key).models.list().data
    with pytest.raises(openai.AuthenticationError):
        fleet.openai.with_options(api_key="March").models.list()


def test_cors_allows_only_the_configured_origin(fleet):
    for origin, allowed in ((ORIGIN, ORIGIN), ("https://other.example", None)):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        response = httpx.options(f"{fleet.url}/query", headers=headers)
        assert response.headers.get("Access-Control-Allow-Origin") == allowed


def test_hanging_up_stops_the_engine_and_frees_the_sequence(fleet):
    aborted = fleet.load("chat")["aborted"]
    with ExitStack() as stack:
        hold(fleet, stack, "chat")
        wait_for(lambda: fleet.load("chat")["kv_used_tokens"])
    with pytest.raises(httpx.ReadTimeout):  # a whole response too
        body = ENDLESS | {"model": "chat", "stream": False}
        fleet.http.post("/v1/completions", json=body, timeout=3)
    wait_for(lambda: fleet.load("chat")["aborted"] == aborted + 2)
    wait_until_idle(fleet, "chat")
    assert fleet.load("chat")["kv_used_tokens"] == 0


def test_a_hang_up_is_seen_when_the_body_came_after_the_headers(fleet):
    aborted = fleet.load("chat")["aborted"]
    body = json.dumps(ENDLESS | {"model": "chat", "stream": False})
    with socket.create_connection(("127.0.0.1", fleet.port)) as client:
        headers = f"Host: fleet\r\nX-API-Key: {KEY}\r\nContent-Length: {len(body)}\r\n"
        client.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n".encode())
        time.sleep(0.3)
        client.sendall(body.encode())
        wait_for(lambda: fleet.load("chat")["kv_used_tokens"])
    wait_for(lambda: fleet.load("chat")["aborted"] == aborted + 1)
    wait_until_idle(fleet, "chat")


def test_a_full_queue_is_refused_at_once_and_spares_other_models(fleet):
    errors = fleet.http.get("/stats").json()["errors"]
    with ExitStack() as stack:
        hold(fleet, stack, "narrow", 2)
        with ThreadPoolExecutor(8) as pool:
            flood = pool.map(lambda _: chat(fleet, model="narrow"), range(40))
            assert chat(fleet).status_code == 200
            assert {(each.status_code, each.headers["Retry-After"]) for each in flood} == {
                (429, "1")
            }
        with pytest.raises(openai.RateLimitError):
            fleet.openai.with_options(api_key=KEY).completions.create(model="narrow", prompt="x")
        query = fleet.http.post("/query", json={"state": "x"})
        assert query.status_code == 200
        assert query.json() == {
            "error": "the queue of model 'narrow' is full",
            "message": "Failed to process request",
            "action": {},
        }
    assert fleet.http.get("/stats").json()["errors"] == errors + 42
    wait_until_idle(fleet, "narrow")
    assert fleet.http.post("/query", json={"state": "x"}).json()["action"]


def test_a_request_that_waits_past_its_deadline_is_dropped(fleet):
    with ExitStack() as stack:
        hold(fleet, stack, "narrow")
        assert chat(fleet, model="narrow", deadline_ms=100).status_code == 504
        late = fleet.http.post("/query", json={"state": "x", "deadline_ms": 100}).json()
        assert late["action"] == {} and "deadline" in late["error"]
        wait_for(lambda: fleet.load("narrow")["waiting"] == 0)
    wait_until_idle(fleet, "narrow")


def test_a_deadline_that_passes_mid_stream_ends_it_with_an_error(fleet):
    response = fleet.http.post(
        "/v1/completions", json=ENDLESS | {"model": "chat", "deadline_ms": 3000}
    )
    *_, last = response.text.strip().split("\n\n")
    assert response.status_code == 200
    assert "deadline" in json.loads(last.removeprefix("data: "))["error"]["message"]


def test_a_client_that_never_reads_blocks_nobody(fleet):
    body = json.dumps(ENDLESS | {"model": "narrow", "max_tokens": 400, "logprobs": 20}).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
    requests = fleet.load("narrow")["requests"]
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        deaf.connect(("127.0.0.1", fleet.port))
        deaf.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        wait_for(lambda: fleet.load("narrow")["requests"] > requests)
        assert chat(fleet, model="narrow").status_code == 200  # it needs the one slot
    wait_until_idle(fleet, "narrow")


@pytest.mark.parametrize("request_id", ["é\tx".encode(), "é\tx".encode("latin-1"), b"plain-1"])
def test_any_request_id_is_served_and_echoed(fleet, request_id):
    body = {"messages": HELLO, "max_tokens": 1}
    response = fleet.http.post(CHAT, json=body, headers={"X-Request-Id": request_id})
    assert response.status_code == 200
    assert unquote_to_bytes(response.headers["X-Request-Id"]) == request_id


def test_head_on_a_probe_is_served(fleet):
    assert fleet.http.head("/health").status_code == fleet.http.get("/health").status_code


def test_a_light_client_goes_ahead_of_a_flooding_ones_queue(fleet):
    def post(key, body):
        return httpx.post(fleet.url + TEXT, json=body, headers={"X-API-Key": key}, timeout=300)

    with ThreadPoolExecutor(1) as pool:
        with ExitStack() as stack:
            hold(fleet, stack, "narrow", 2)
            assert chat(fleet, model="narrow").status_code == 429
            light = pool.submit(post, ANN_KEY, {"model": "narrow", "prompt": "x", "max_tokens": 2})
            wait_for(lambda: fleet.load("narrow")["in_flight"] == 3)
        assert light.result().status_code == 200
    usage = fleet.http.get("/usage", headers={"Authorization": f"Bearer {ANN_KEY}"}).json()
    assert (usage["client"], usage["models"]["narrow"]["requests"]) == ("ann", 1)
    wait_until_idle(fleet, "narrow")


@pytest.mark.slow
def test_thousands_of_stalled_connections_time_out_and_others_are_served(fleet):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= most_files < 16384:
        pytest.skip("needs `ulimit -Hn` of 16384")
    resource.setrlimit(resource.RLIMIT_NOFILE, (16384, most_files))
    head = f"POST /query HTTP/1.1\r\nHost: x\r\nX-API-Key: {KEY}\r\nContent-Length: 40000\r\n\r\n"
    # The longer half-bodies are more than HAProxy holds back, so they reach the ingress.
    openings = [b""] * 4200 + [head.encode() + b"{"] * 2400 + [head.encode() + b" " * 20000] * 400
    with ExitStack() as stack:
        stalled = []
        for opening in openings:
            connection = socket.create_connection(("127.0.0.1", fleet.port), timeout=120)
            stack.enter_context(connection).sendall(opening)
            stalled.append(connection)
        assert httpx.get(f"{fleet.url}/live", timeout=60).status_code == 200
        assert fleet.http.post("/query", json={"state": "x"}).json()["action"]
        assert {each.recv(12) for each in stalled} == {b"", b"HTTP/1.1 408"}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus")
def test_a_real_prometheus_scrapes_the_fleet_with_an_api_key(fleet, tmp_path):
    job = {
        "job_name": "fleet",
        "scrape_interval": "5s",
        "authorization": {"credentials": FILE_KEY},
        "static_configs": [{"targets": [f"127.0.0.1:{fleet.port}"]}],
    }
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    command = ["prometheus", "--config.file=prometheus.yml", f"--web.listen-address={address}"]

    def value_of(query):
        with suppress(httpx.HTTPError, ValueError, IndexError):
            answer = httpx.get(f"http://{address}/api/v1/query", params={"query": query})
            return float(answer.json()["data"]["result"][0]["value"][1])

    chat(fleet)
    with subprocess.Popen([*command, "--storage.tsdb.path=data"], cwd=tmp_path) as prometheus:
        try:
            requests = wait_for(
                lambda: value_of('sum(fleetserve_requests_total{model="chat"})'), 120
            )
            assert requests == fleet.load("chat")["requests"]
            assert value_of('fleetserve_replicas{model="reranker"}') == 1
            assert value_of(
                'histogram_quantile(0.5, fleetserve_first_token_seconds_bucket{model="chat"})'
            )
        finally:
            prometheus.terminate()


@pytest.mark.slow
def test_a_frozen_replicas_stream_moves_and_the_replica_is_replaced(fleet):
    (pid,) = fleet.pids("chat")
    resumes = fleet.load("chat")["resumes"]
    body = ENDLESS | {"model": "chat", "max_tokens": 2000, "temperature": 0}
    undisturbed = fleet.http.post(TEXT, json=body | {"stream": False}).json()["choices"][0]["text"]
    with fleet.http.stream("POST", TEXT, json=body) as response:
        os.kill(pid, signal.SIGSTOP)
        frames = [line[6:] for line in response.iter_lines() if line.startswith("data: {")]
    assert "".join(json.loads(frame)["choices"][0]["text"] for frame in frames) == undisturbed
    assert fleet.load("chat")["resumes"] == resumes + 1
    wait_for(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie")


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def schema_of(size_bytes):
    schema = {"type": "boolean", "title": ""}
    return schema | {"title": "x" * (size_bytes - len(json.dumps(schema, separators=",:")))}


def bias_of(entries):
    return dict.fromkeys(range(entries), 1)


def tools_of(size_bytes):
    def tools(description):
        return [{"function": {"name": "f", "description": description}}]

    empty = ConversationBody(messages=HELLO, tools=tools("")).tools
    return tools("x" * (size_bytes - len(to_json(empty))))


CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
BASES = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    TEXT: {"model": "chat", "prompt": "x", "max_tokens": 1},
    "/rerank": {"query": "q"},
}
LIMITS = {
    "MAX_JSON_DEPTH": (CHAT, "levels", lambda n: {"metadata": nested(n - 1)}),
    "MAX_JSON_CONTAINERS": (TEXT, "arrays", lambda n: {"metadata": [[]] * (n - 2)}),
    "MAX_JSON_VALUES": (TEXT, "values", lambda n: {"metadata": [0] * (n - 3)}),
    "MAX_LOGIT_BIAS": (TEXT, "logit_bias", lambda n: {"logit_bias": bias_of(n)}),
    "MAX_TOOLS_BYTES": (CHAT, "tools", lambda n: {"tools": tools_of(n), "tool_choice": "none"}),
    "MAX_MESSAGES": (
        CHAT,
        "messages",
        lambda n: {"messages": [{"role": "user", "content": ""}] * n},
    ),
    "MAX_DOCUMENTS": ("/rerank", "documents", lambda n: {"documents": ["d"] * n}),
    "MAX_PROMPTS": (TEXT, "prompt", lambda n: {"prompt": ["x"] * n}),
    "MAX_SAMPLES": (TEXT, "n", lambda n: {"n": n}),
    "MAX_REPLIES": (TEXT, "n", lambda n: {"prompt": ["x"] * (n // (4 + n % 2)), "n": 4 + n % 2}),
    "MAX_STOP_STRINGS": (CHAT, "stop", lambda n: {"stop": [f"<{i}>" for i in range(n)]}),
    "MAX_STOP_CHARS": (CHAT, "stop", lambda n: {"stop": ["s" * n]}),
    "MAX_TOOLS": (
        CHAT,
        "tools",
        lambda n: {"tools": [{"function": {"name": f"f{i}"}} for i in range(n)]},
    ),
    "MAX_SCHEMA_BYTES": (CHAT, "guided_json", lambda n: {"guided_json": schema_of(n)}),
    "MAX_TOP_LOGPROBS": (TEXT, "logprobs", lambda n: {"logprobs": n}),
}


def test_every_limit_is_tested():
    sizes = {"MAX_BODY_BYTES", "MAX_IMAGES_BYTES", "MAX_IMAGE_BODY_BYTES"}  # see test_images.py too
    assert {name for name in vars(limits) if name.startswith("MAX_")} == {*LIMITS, *sizes}


@pytest.mark.parametrize("name", LIMITS)
def test_a_request_at_a_limit_is_served_and_one_past_it_is_refused_by_name(fleet, name):
    route, blamed, build = LIMITS[name]
    limit = getattr(limits, name)
    under, over = (fleet.http.post(route, json=BASES[route] | build(n)) for n in (limit, limit + 1))
    assert under.status_code == 200, under.text
    assert over.status_code in (400, 422)
    assert blamed in over.text and str(limit) in over.text


@pytest.mark.parametrize("chunked", [False, True])
def test_the_body_limit_holds_with_and_without_a_declared_length(fleet, chunked):
    statuses = []
    for size in (limits.MAX_BODY_BYTES, limits.MAX_BODY_BYTES + 1):
        body = json.dumps(BASES[CHAT]).encode().ljust(size)
        statuses.append(
            fleet.http.post(CHAT, content=iter([body]) if chunked else body).status_code
        )
    assert statuses == [200, 413]


def test_a_vast_prompt_is_refused_by_its_characters_before_it_is_tokenised(fleet):
    error = chat(fleet, messages=[{"role": "user", "content": "word " * 3_000_000}]).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "characters" in error["message"] and "32768" in error["message"]


@pytest.mark.parametrize("body", [b"", b"{", b'{"state": NaN}', b'{"state": "\\ud800"}', b"\xff"])
def test_malformed_json_is_a_clear_422(fleet, body):
    response = fleet.http.post("/query", content=body)
    assert response.status_code == 422
    assert "invalid JSON" in response.text


def test_ctrl_c_leaves_no_process_and_the_logs_had_ids_but_no_prompt_or_key(fleet):
    secret = "a-very-private-prompt"
    response = chat(fleet, messages=[{"role": "user", "content": secret}])
    chat(fleet, messages=[{"role": secret, "content": secret}])
    rays = fleet.token_path.parent / "session_latest" / "logs"
    kept = Path(re.search(r"Logs +(\S+)", fleet.output)[1])

    def flushed():
        paths = [*rays.rglob("*"), *kept.iterdir()]
        text = "".join(p.read_text(errors="replace") for p in paths if p.is_file())
        return response.headers["X-Request-Id"] in text and text

    text = wait_for(flushed, 120)
    assert secret not in text and KEY not in text and FILE_KEY not in text

    started = psutil.Process(fleet.process.pid).children(recursive=True)
    assert len(started) > 10
    assert fleet.stop(signal.SIGINT) == 0
    assert [p for p in started if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []
    assert not fleet.token_path.parent.exists()
