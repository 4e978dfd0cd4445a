"""Batches through the `openai` SDK, on real fleets."""

import os
import signal
from contextlib import suppress

import psutil
import pytest

from tests.support.batches import CHAT, ENDS, by_id, chat, jsonl
from tests.support.fleet import Launched, document_for, wait_for

GREEDY = {"model": "chat", "temperature": 0}
RERANK = {"query": "Who wrote Emma?", "documents": ["It rains.", "Austen wrote Emma."]}


def start(fleet, bodies, endpoint=CHAT):
    file = fleet.openai.files.create(file=jsonl(bodies, endpoint), purpose="batch")
    options = {"endpoint": endpoint, "completion_window": "24h"}
    return fleet.openai.batches.create(input_file_id=file.id, **options)


def answers_of(fleet, batch):
    wait_for(lambda: fleet.openai.batches.retrieve(batch.id).status in ENDS, 300)
    batch = fleet.openai.batches.retrieve(batch.id)
    assert (batch.status, batch.error_file_id) == ("completed", None)
    results = by_id(fleet.openai.files.content(batch.output_file_id).content)
    assert len(results) == batch.request_counts.completed == batch.request_counts.total
    return batch, [results[str(at)]["response"]["body"] for at in range(len(results))]


def test_each_endpoint_answers_a_line_as_it_answers_a_live_request(fleet):
    cases = {
        CHAT: (chat(**GREEDY), lambda body: body["choices"]),
        "/v1/completions": ({"prompt": "A", "max_tokens": 2, **GREEDY}, lambda b: b["choices"]),
        "/v1/responses": (
            {"input": "Hi", "max_output_tokens": 2, **GREEDY},
            lambda body: body["output"][0]["content"],
        ),
        "/v1/embeddings": ({"input": "It rains."}, lambda body: body["data"][0]["embedding"]),
        "/v1/rerank": (RERANK, lambda b: {r["index"]: r["relevance_score"] for r in b["results"]}),
        "/classify": ({"input": "What a lovely day!"}, lambda body: body["data"][0]["probs"]),
    }
    started = {path: start(fleet, [body], path) for path, (body, _) in cases.items()}
    for path, (body, essence) in cases.items():
        batch, (answer,) = answers_of(fleet, started[path])
        live = fleet.http.post(path, json=body).json()
        is_text = "max_tokens" in body or "max_output_tokens" in body
        expected = essence(live) if is_text else pytest.approx(essence(live), abs=1e-6)
        assert essence(answer) == expected
        assert batch.usage.total_tokens == live["usage"]["total_tokens"]


def kill_everything(fleet):
    """All are stopped first, so that none sees another die."""
    launcher = psutil.Process(fleet.process.pid)
    processes = [launcher, *launcher.children(recursive=True)]
    for how in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(how)
    fleet.process.wait()


@pytest.mark.slow
def test_no_line_is_lost_or_doubled_when_the_fleet_is_killed(store_arg, tiny_chat_folder, tmp_path):
    model = {"kind": "chat", "source": str(tiny_chat_folder), "max_concurrency": 2}
    document = document_for({"chat": model | {"replicas": {"max": 1}}}, store=store_arg)
    bodies = [chat(f"Line {at}", max_tokens=24, ignore_eos=True, **GREEDY) for at in range(300)]

    def answered():
        return fleet.openai.batches.retrieve(batch.id).request_counts.completed

    fleet = Launched(document, tmp_path)
    try:
        fleet.wait_until_ready()
        batch = start(fleet, bodies)
        before = wait_for(answered)
        if store_arg.startswith("postgresql"):
            os.kill(*fleet.pids("chat"), signal.SIGKILL)
            wait_for(lambda: answered() > before + 20, 180)
        kill_everything(fleet)
        fleet = Launched(document, tmp_path)
        fleet.wait_until_ready()
        batch, answers = answers_of(fleet, batch)
        assert batch.usage.output_tokens == 24 * len(bodies)
        assert 0 < fleet.load("chat")["requests"] < len(bodies)
        for at in range(0, len(bodies), 30):
            assert (
                answers[at]["choices"] == fleet.http.post(CHAT, json=bodies[at]).json()["choices"]
            )
    finally:
        fleet.stop()
