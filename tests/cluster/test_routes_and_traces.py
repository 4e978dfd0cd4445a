"""A rollout and a trace on one real fleet. The tests run in order, and the last stops it."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
import yaml

from tests.support.fleet import Launched, document_for, wait_for
from tests.support.models import save_tiny_chat_model, save_tiny_reranker
from tests.support.otlp import http_receiver

pytestmark = pytest.mark.slow

PARENT_ID = "b7ad6b7169203331"
PRIVATE = "a-private-prompt"


def document(folder, receiver, weights):
    chat = {"kind": "chat", "source": str(folder / "chat"), "replicas": {"max": 1}}
    ranker = {"kind": "reranker", "source": str(folder / "ranker"), "sleep_after_s": 0}
    models = {"old": chat | {"max_context": 128}, "new": chat, "ranker": ranker}
    models["cold"] = chat | {"replicas": {"min": 0, "max": 1}}
    routes = {
        "prod": {"models": weights},
        "safe": {"models": ["old"], "fallback": ["new"]},
        "lazy": {"models": ["cold"], "fallback": ["new"]},
    }
    whole = document_for(models, routes=routes)
    # The endpoint comes as it does under `serve deploy`, and the rest from the shell.
    env_vars = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
    whole["applications"][0]["runtime_env"] = {"env_vars": env_vars}
    return whole


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routes")
    save_tiny_chat_model(folder / "chat")
    save_tiny_reranker(folder / "ranker")
    with http_receiver() as receiver:
        env = {"OTEL_EXPORTER_OTLP_HEADERS": "x-team=search"}
        fleet = Launched(document(folder, receiver, {"old": 100, "new": 0}), folder, env=env)
        fleet.receiver, fleet.folder = receiver, folder
        try:
            fleet.wait_until_ready()
            yield fleet
        finally:
            fleet.stop()


def chat(fleet, model, text, headers=None):
    """The model that answered, as a stream says."""
    messages = [{"role": "user", "content": text}]
    chunks = fleet.openai.chat.completions.create(
        model=model,
        messages=messages,
        max_tokens=8,
        stream=True,
        extra_body={"ignore_eos": True},
        extra_headers=headers,
    )
    (answered,) = {chunk.model for chunk in chunks}
    return answered


def joining(trace_id):
    return {"traceparent": f"00-{trace_id}-{PARENT_ID}-01"}


def trace(fleet, trace_id):
    def whole():
        spans = fleet.receiver.spans(trace_id)
        return any(span.parent == PARENT_ID for span in spans) and spans

    return {span.name: span for span in wait_for(whole)}


def line_of(fleet, trace_id):
    logs = Path(re.search(r"Logs +(\S+)", fleet.output)[1])

    def find():
        text = "".join(path.read_text() for path in logs.rglob("*ingress*"))
        return re.search(rf"POST .* trace_id={trace_id}", text)

    return dict(re.findall(r"(\w+)=(\S+)", wait_for(find)[0]))


def test_a_route_moves_from_100_0_to_0_100_under_load_with_no_failure_or_restart(fleet):
    pids = {name: fleet.pids(name) for name in ("old", "new", "ingress")}
    answers, numbers, is_done = {}, count(), threading.Event()

    def keep_asking():
        while not is_done.wait(0.05) and (number := next(numbers)) < 20_000:
            answers[number] = chat(fleet, "prod", f"Question {number}")

    def wait_for_answers_from(*models):
        start = next(numbers)  # earlier questions may still be in flight

        def later():
            return [model for number, model in answers.copy().items() if number > start]

        wait_for(lambda: len(later()) > 20 and set(later()) >= set(models), 200)
        assert set(later()) == set(models)

    with ThreadPoolExecutor(3) as threads:
        asking = [threads.submit(keep_asking) for _ in range(3)]
        try:
            wait_for_answers_from("old")
            for weights in ({"old": 50, "new": 50}, {"old": 0, "new": 100}):
                changed = document(fleet.folder, fleet.receiver, weights)
                fleet.config.write_text(yaml.safe_dump(changed, sort_keys=False))
                command = [sys.executable, "-m", "serve_app", "apply", fleet.config]
                subprocess.run([*command, "--port", str(fleet.port)], env=fleet.env, check=True)
                wait_for_answers_from(*(name for name in weights if weights[name]))
        finally:
            is_done.set()
            for each in asking:
                each.result()
    assert {name: fleet.pids(name) for name in pids} == pids
    assert fleet.http.get("/plan").json()["routes"]["prod"]["models"] == {"old": 0, "new": 100}
    metrics = fleet.http.get("/metrics", headers={"Accept": "text/plain"}).text
    for model, answered in Counter(answers.values()).items():
        labels = f'{{client="",model="{model}",route="prod"}}'
        assert f"fleetserve_route_requests_total{labels} {answered}.0" in metrics


def test_the_whole_trace_of_a_request_that_fell_back_and_its_log_line(fleet):
    trace_id = "1" * 32
    assert chat(fleet, "safe", f"{PRIVATE} " * 40, joining(trace_id)) == "new"
    spans, line = trace(fleet, trace_id), line_of(fleet, trace_id)
    request, refused, call = (
        spans[n] for n in ("POST /v1/chat/completions", "chat old", "chat new")
    )
    assert refused.parent == call.parent == request.id and not request.is_error
    assert refused.attributes["error.type"] == "PromptTooLong"
    (replica,) = fleet.deployments()["new"]["replicas"]
    assert call.attributes.items() >= {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "safe",
        "gen_ai.response.model": "new",
        "gen_ai.response.finish_reasons": ["length"],
        "gen_ai.usage.input_tokens": int(line["prompt_tokens"]),
        "gen_ai.usage.output_tokens": 8,
        "fleetserve.replica": replica["replica_id"],
    }.items()  # fmt: skip
    phases = [spans[name] for name in ("queue", "prefill", "decode")]
    times = [request.start_s, *(t for p in phases for t in (p.start_s, p.end_s)), request.end_s]
    assert {phase.parent for phase in phases} == {call.id} and times == sorted(times)
    assert (line["route"], line["model"]) == ("safe", "new")
    assert line["id"] == request.attributes["fleetserve.request_id"]
    decode_ms = 1000 * (phases[2].end_s - phases[2].start_s)
    assert float(line["decode_ms"]) == pytest.approx(decode_ms, abs=0.1)
    assert fleet.receiver.headers["x-team"] == "search"
    assert PRIVATE not in str(fleet.receiver.exports)


def test_a_batch_line_and_a_background_response_fall_back_and_count_for_their_route(fleet):
    client, long = fleet.openai, "word " * 200
    body = {"model": "safe", "prompt": long, "max_tokens": 1}
    line = {"custom_id": "1", "method": "POST", "url": "/v1/completions", "body": body}
    file = client.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
    batch = client.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )
    asked = client.responses.create(model="safe", input=long, max_output_tokens=16, background=True)
    output_id = wait_for(lambda: client.batches.retrieve(batch.id).output_file_id)
    assert json.loads(client.files.content(output_id).text)["response"]["body"]["model"] == "new"
    wait_for(lambda: client.responses.retrieve(asked.id).usage)
    assert client.responses.retrieve(asked.id).model == "new"

    def counted():
        return fleet.http.get("/usage").json()["routes"]["safe"]

    wait_for(lambda: counted()["models"]["new"]["fallbacks"] == 3)  # with the traced request
    assert (counted()["requests"], counted()["errors"]) == (3, 0)


def test_a_model_at_zero_replicas_is_passed_over_until_it_has_started(fleet):
    assert chat(fleet, "lazy", "Hi") == "new"
    wait_for(lambda: chat(fleet, "lazy", "Hi") == "cold", 200)


def test_a_sleeping_rerankers_wake_is_told_from_its_work(fleet):
    wait_for(lambda: fleet.http.get("/health").json()["models"]["ranker"]["status"] == "asleep")
    body = {"query": "q", "documents": ["d"]}
    fleet.http.post("/rerank", json=body, headers=joining(trace_id := "2" * 32)).raise_for_status()
    assert set(trace(fleet, trace_id)) == {
        "POST /rerank",
        "score ranker",
        "wake",
        "queue",
        "prefill",
    }
    assert int(line_of(fleet, trace_id)["prompt_tokens"]) > 0


def test_a_route_answers_while_its_first_model_is_dead_and_a_stop_flushes_its_trace(fleet):
    (pid,) = fleet.pids("old")
    os.kill(pid, signal.SIGKILL)
    assert chat(fleet, "safe", "Hi") in ("old", "new")
    assert fleet.http.get("/models/safe/health").json()["status"] == "healthy"
    chat(fleet, "prod", "Bye", joining(trace_id := "3" * 32))
    assert fleet.stop() == 0
    assert "decode" in {span.name for span in fleet.receiver.spans(trace_id)}
