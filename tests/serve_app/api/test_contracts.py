"""The routes of the standalone servers that Fleetserve replaces, over HTTP."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fleet import wait_for
from tests.support.models import GPT2, MINILM, SMOL, hub_tokenizer, plain_greedy, plain_model

HI = [{"role": "user", "content": "Hi"}]
QUERY = "How many people live in Berlin?"
POPULATION = (
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
    "kilometers."
)
MUSEUMS = "Berlin is well known for its museums."
STATE = (
    "AngleToEnemy=8.11, AngleToEnemyScore=0.99, DistanceToEnemyScore=0.81, "
    "NearBorderArenaScore=0.19, FacingToArena=-0.98."
)
ACTIONS = {"SK": "Skill", "DS": "Dash", "FWD": "Accelerate", "TL": "TurnLeft", "TR": "TurnRight"}
GREEDY = {"prompt": "Once upon a time", "max_length": 5, "temperature": 0}


def at_both_prefixes(name):
    return pytest.mark.parametrize("prefix", ["", f"/models/{name}"])


@pytest.fixture
def post(fleet):
    def post(path, **body):
        response = fleet.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    return post


def chat_events(response):
    frames = response.text.removesuffix("\n\n").split("\n\n")
    matches = [re.fullmatch(r"event: (\w+)\ndata: (.*)", f) for f in frames if f != ": keep-alive"]
    events = [json.loads(match[2]) for match in matches]
    assert [event["type"] for event in events] == [match[1] for match in matches]
    return events


@at_both_prefixes("chat")
def test_chat_streams_by_default(fleet, post, prefix):
    body = {"messages": HI, "max_tokens": 5, "temperature": 0, "unknown": 1}
    response = fleet.http.post(f"{prefix}/chat", json=body)
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.headers["cache-control"] == "no-cache, no-store, must-revalidate"
    assert response.headers["x-accel-buffering"] == "no"
    *tokens, done = chat_events(response)
    assert {event["type"] for event in tokens} == {"token"}
    assert (done["type"], done["content"], "tool_calls" in done) == ("done", "", False)

    whole = post(f"{prefix}/chat", **body, stream=False)
    assert whole["content"] == "".join(event["content"] for event in tokens).strip()
    prompt = hub_tokenizer(SMOL).apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    assert whole["usage"] == {"prompt_tokens": len(prompt), "completion_tokens": 5}


def test_chat_escapes_what_is_not_ascii(fleet):
    messages = [*HI, {"role": "assistant", "content": "é é é é é é é é"}]
    body = {"messages": messages, "continue_final_message": True, "max_tokens": 3, "temperature": 0}
    response = fleet.http.post("/chat", json=body)
    assert response.content.isascii()
    assert "é" in "".join(event["content"] for event in chat_events(response))


def test_chat_takes_an_output_limit_beyond_the_context(fleet):
    body = {"messages": HI, "max_completion_tokens": 131072, "tool_choice": "auto"}
    response = fleet.http.post("/chat", json=body | {"temperature": 0})
    assert chat_events(response)[-1]["finish_reason"] == "stop"


def test_chat_reports_tool_calls_when_done(fleet):
    tools = [{"type": "function", "function": {"name": "now"}}]
    choice = {"type": "function", "function": {"name": "now"}}
    body = {"messages": HI, "tools": tools, "tool_choice": choice, "temperature": 0}
    (done,) = chat_events(fleet.http.post("/chat", json=body))
    assert [call["function"] for call in done["tool_calls"]] == [{"name": "now", "arguments": "{}"}]


def test_the_fleet_describes_itself(fleet):
    assert fleet.http.get("/").json()["status"] == "running"
    health = fleet.http.get("/health").json()
    assert (health["status"], health["model_loaded"]) == ("healthy", True)
    backends = {name: entry["backend"] for name, entry in health["models"].items()}
    assert backends.items() >= {"chat": "transformers", "action": "llama_cpp"}.items()
    assert backends.keys() >= {"reranker", "sumobot", "gpt", "embedder", "classifier", "whisper"}
    keys = {"kind", "backend", "num_gpus", "num_cpus", "memory_bytes"}
    for entry in fleet.http.get("/plan").json()["models"].values():
        assert entry.keys() >= keys | {"min_replicas", "max_replicas"}
    assert fleet.http.get("/live").status_code == 200


def test_each_kind_describes_itself_in_its_own_shape(fleet):
    about = fleet.http.get("/models/chat/").json()
    assert about.keys() >= {"name", "version", "device", "max_workers"}
    assert (about["model"], about["status"]) == (SMOL, "running")
    chat, gpt, reranker = (
        fleet.http.get(f"/models/{name}/health").json() for name in ("chat", "gpt", "reranker")
    )
    assert chat.keys() >= {"device", "active_workers", "queue_size", "max_workers"}
    assert chat["status"] == gpt["status"] == "healthy"
    assert chat["model_loaded"] is gpt["model_loaded"] is True and gpt["test_generation"]
    assert (reranker["status"], reranker["model"], reranker["max_model_len"]) == ("ok", MINILM, 512)
    assert reranker.keys() >= {
        *("uptime_seconds", "query_max_length", "document_max_length", "encoder_chunk_size"),
        *("batch_size", "dtype", "gpu_memory_utilization", "tensor_parallel_size"),
        "supported_encoder_chunk_sizes",
    }


@pytest.fixture(scope="module")
def plain_text():
    tokenizer = hub_tokenizer(GPT2)
    return tokenizer.decode(plain_greedy(plain_model(GPT2), tokenizer.encode(GREEDY["prompt"]), 5))


@at_both_prefixes("gpt")
def test_generate_in_its_three_forms(fleet, post, prefix, plain_text):
    parameters = {"max_length": 5, "temperature": 0, "top_k": 40, "top_p": 0.9}
    whole = post(f"{prefix}/generate", **GREEDY)
    assert (whole["generated_text"], whole["prompt"]) == ([plain_text], GREEDY["prompt"])
    assert whole["parameters"] == parameters | {"num_return_sequences": 1}
    assert whole["generation_time"] > 0

    response = fleet.http.post(f"{prefix}/generate/stream", json=GREEDY)
    assert response.headers["content-type"].startswith("text/plain")
    *tokens, done = re.findall(r"data: (.*)\n\n", response.text)
    assert "".join(json.loads(token)["token"] for token in tokens) == plain_text
    assert done == '{"done": true}'

    prompts = ["Two plus two", GREEDY["prompt"]]
    batch = post(f"{prefix}/generate/batch", **GREEDY, prompts=prompts)
    assert batch["generated_texts"][0] != batch["generated_texts"][1] == [plain_text]
    assert (batch["prompts"], batch["parameters"]) == (prompts, parameters | {"num_prompts": 2})


def test_generate_samples_as_asked(post, plain_text):
    hot = GREEDY | {"temperature": 2, "top_k": None, "top_p": None, "seed": 1}
    assert len(set(post("/generate", **hot, num_return_sequences=3)["generated_text"])) == 3
    assert post("/generate", **hot | {"top_k": 1})["generated_text"] == [plain_text]
    free, narrow = (post("/generate", **hot | {"top_p": p})["generated_text"] for p in (None, 0.1))
    assert free != narrow


def test_generate_never_sends_the_stop_text(fleet, post, plain_text):
    body = GREEDY | {"stop_sequences": [plain_text[3:9]]}
    response = fleet.http.post("/generate/stream", json=body)
    tokens = [json.loads(frame) for frame in re.findall(r"data: (.*)", response.text)]
    assert "".join(frame.get("token", "") for frame in tokens) == plain_text[:3]
    assert post("/generate", **body)["generated_text"] == [plain_text[:3]]


def test_only_repeatable_replies_are_cached(fleet, post):
    def hits_of(**body):
        before = fleet.http.get("/metrics").json()
        post("/generate", **{"prompt": "The cache", "max_length": 2} | body)
        after = fleet.http.get("/metrics").json()
        assert after["total_requests"] == before["total_requests"] + 1
        assert after["total_generation_time"] > before["total_generation_time"]
        hits, misses = (after[key] - before[key] for key in ("cache_hits", "cache_misses"))
        assert hits + misses == 1
        return hits

    assert [hits_of(temperature=0), hits_of(temperature=0)] == [0, 1]
    assert [hits_of(seed=7), hits_of(seed=7), hits_of(), hits_of()] == [0, 1, 0, 0]
    for change in ({"seed": 8}, {"top_p": 0.5}, {"max_length": 1}, {"stop_sequences": ["x"]}):
        assert hits_of(**{"seed": 7} | change) == 0
    wait_for(lambda: fleet.http.get("/metrics").json()["cache_size"] >= 6)


@at_both_prefixes("gpt")
def test_gpt_metrics_and_info(fleet, prefix):
    settings = {"device": "cpu", "quantization_enabled": False}
    metrics, info = (fleet.http.get(f"{prefix}/{route}").json() for route in ("metrics", "info"))
    assert metrics.keys() >= {
        *("total_requests", "cache_hits", "cache_misses", "avg_generation_time", "cache_size"),
        *("total_generation_time", "requests_per_second", "memory_usage_percent"),
        *("max_cache_size", "cache_hit_rate", *settings),
    }
    shape = {"vocab_size": 50257, "n_layer": 12, "n_head": 12, "n_embd": 768, "block_size": 1024}
    assert info.items() >= (shape | {"model_name": GPT2, "parameters": 124_439_808}).items()
    assert info.keys() >= {"cache_size", "max_cache_size", *settings}


@at_both_prefixes("reranker")
def test_rerank_and_score(post, prefix):
    body = {"query": QUERY, "documents": [MUSEUMS, POPULATION]}
    reply = post(f"{prefix}/rerank", **body, return_margin=True)
    assert reply["object"] == "rerank"
    assert [result["index"] for result in reply["results"]] == [1, 0]
    for result, margin in zip(reply["results"], (8.6071, -4.3201), strict=True):
        assert result["margin"] == pytest.approx(margin, abs=1e-3)
        assert result["score"] == pytest.approx(1 / (1 + math.exp(-result["margin"])))
    (best,) = post(f"{prefix}/rerank", **body, top_k=1)["results"]
    assert (best["index"], best.keys()) == (1, {"index", "score", "relevance_score"})
    assert post(f"{prefix}/rerank", **body, top_k=0)["results"] == []

    pairs = [{"query": QUERY, "document": MUSEUMS, "id": {"any": [0]}}]
    reply = post(f"{prefix}/score", pairs=[*pairs, {"query": QUERY, "document": POPULATION}])
    low, high = reply["results"]
    assert (reply["object"], low["index"], low["id"]) == ("score", 0, {"any": [0]})
    assert high == {"index": 1, "score": pytest.approx(best["score"], abs=1e-4)}


def test_rerank_says_when_a_document_was_cut(post):
    results = post("/rerank", query=QUERY, documents=["word " * 600, MUSEUMS])["results"]
    assert {r["index"]: r.get("document_truncated") for r in results} == {0: True, 1: None}


@at_both_prefixes("action")
def test_queries_at_once_each_get_valid_actions(fleet, post, prefix):
    states = [STATE, "BotPos=[0,0], BotRot=0, EnemyPos=[1,1], EnemyRot=0", "8,11<|im_end|>"]
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda s: post(f"{prefix}/query", state=s, top_k="1"), states))
    code = r"(SK|DS|(FWD|TL|TR)\d\.\d\d)"
    for reply in replies:
        assert reply.keys() == {"raw_output", "action", "inference_time_ms", "worker"}
        assert re.fullmatch(rf" {code}(, {code}){{0,2}}", reply["raw_output"])
        written = re.findall(r"([A-Z]+)([\d.]*)", reply["raw_output"])
        expected = {ACTIONS[name]: float(seconds) if seconds else None for name, seconds in written}
        assert list(reply["action"].items()) == list(expected.items())
    stats = fleet.http.get(f"{prefix}/stats").json()
    assert stats["num_workers"] > 0 and stats["model_path"] == SMOL


def test_a_failed_query_is_200_and_is_counted(fleet, post):
    errors = fleet.http.get("/stats").json()["errors"]
    reply = post("/query", state=STATE, deadline_ms=0.01)
    assert "deadline" in reply.pop("error")
    assert reply == {"message": "Failed to process request", "action": {}}
    assert fleet.http.get("/stats").json()["errors"] == errors + 1


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/chat", {"messages": []}, "messages"),
        ("/chat", {"messages": [{"role": "wizard", "content": ""}]}, "role"),
        ("/chat", {"messages": HI, "temperature": -1}, "temperature"),
        ("/generate", {}, "prompt"),
        ("/generate", GREEDY | {"max_length": 2049}, "max_length"),
        ("/generate", GREEDY | {"num_return_sequences": 6}, "num_return_sequences"),
        ("/generate/stream", GREEDY | {"top_p": 0.05}, "top_p"),
        ("/generate/batch", {"prompts": []}, "prompts"),
        ("/rerank", {"query": "", "documents": []}, "documents"),
        ("/score", {"pairs": [{"query": ""}]}, "document"),
        ("/query", {"state": 1}, "state"),
    ],
)
def test_a_schema_error_is_422_and_names_the_field(fleet, path, body, field):
    response = fleet.http.post(path, json=body)
    assert response.status_code == 422
    assert response.json()["detail"][0]["loc"][-1] == field


@pytest.mark.parametrize(
    ("path", "body", "status", "detail"),
    [
        ("/rerank", {"query": "", "documents": [""], "top_k": -1}, 400, "top_k"),
        ("/models/nobody/chat", {"messages": HI}, 404, "chat, reranker, action, sumobot, gpt"),
        ("/models/gpt/chat", {"messages": HI}, 400, "/generate"),
        ("/chat", {"messages": [{"role": "user", "content": " a" * 3000}]}, 400, r"30\d\d.*2048"),
        ("/generate/stream", {"prompt": " a" * 3000}, 400, "3000.*1024"),
        ("/generate/batch", {"prompts": ["a", " a" * 3000]}, 400, "3000.*1024"),
        ("/query", {"state": " a" * 3000}, 400, r"30\d\d.*512"),
    ],
)
def test_other_errors_have_a_detail_before_any_stream(fleet, path, body, status, detail):
    response = fleet.http.post(path, json=body)
    assert response.status_code == status
    assert re.search(detail, response.json()["detail"])


def test_no_route_ignores_the_model_in_its_body(fleet):
    bodies = {
        "/chat": {"messages": HI},
        "/generate": {"prompt": "a"},
        "/generate/stream": {"prompt": "a"},
        "/generate/batch": {"prompts": ["a"]},
        "/query": {"state": "a"},
        "/rerank": {"query": "a", "documents": ["a"]},
        "/score": {"pairs": [{"query": "a", "document": "a"}]},
        "/tei/rerank": {"query": "a", "texts": ["a"]},
        "/tei/embed": {"inputs": "a"},
    }
    for path, body in bodies.items():
        response = fleet.http.post(path, json=body | {"model": "nope"})
        assert (response.status_code, "unknown model" in response.text) == (404, True), path
    conflict = fleet.http.post("/models/action/query", json={"state": "a", "model": "sumobot"})
    assert conflict.status_code == 400


def test_other_servers_names_for_a_field_take_effect(fleet):
    def post(path, **body):
        return fleet.http.post(path, json=body).json()

    search = {"query": "tea", "documents": ["It rains.", "Green tea"], "model": "reranker"}
    (best,) = post("/rerank", **search, top_n=1, return_documents=True)["results"]
    assert (best["document"], best["relevance_score"]) == ({"text": "Green tea"}, best["score"])
    assert "top_n" in post("/rerank", **search, top_n=1, top_k=2)["detail"]
    assert len(post("/v2/rerank", **search, top_k=1)["results"]) == 1
    assert len(post("/tei/rerank", query="tea", texts=search["documents"], top_n=1)) == 1
    counting = {"prompt": "1, 2, 3, 4,", "temperature": 0}
    assert post("/generate", **counting, max_new_tokens=1)["generated_text"] == [" 5"]
    assert post("/generate", **counting, stop=" 6")["generated_text"] == [" 5,"]


@pytest.mark.slow
def test_a_stream_says_when_it_filled_the_context(fleet):
    body = {"prompt": " a" * 1023, "max_length": 8, "temperature": 0}
    last = fleet.http.post("/generate/stream", json=body).text.strip().rpartition("data: ")[2]
    assert json.loads(last) == {"done": True, "finish_reason": "length", "context_full": True}
