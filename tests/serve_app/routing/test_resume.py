"""Replicas of real models are killed mid-reply, and the client must not be able to tell."""

import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from serve_app.routing.losses import MAX_ATTEMPTS
from tests.support.fleet import running_fleet, wait_for
from tests.support.models import GPT2, MINILM, SMOL

pytestmark = pytest.mark.slow

TEMPLATE = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
MODELS = {
    "transformers": {"kind": "chat", "source": SMOL, "max_context": 1024},
    "native": {"kind": "gpt", "source": GPT2, "chat_template": TEMPLATE, "cache_size": 0},
    "llama_cpp": {"kind": "chat", "source": SMOL, "backend": "llama_cpp", "max_context": 1024},
    "reranker": {"kind": "reranker", "source": MINILM},
}
NOTE = {
    "type": "object",
    "properties": {"text": {"type": "string", "pattern": "^[a-z]( [a-z]){30}$"}},
}
SEEDED = {"seed": 5, "temperature": 0.9, "top_k": 20, "frequency_penalty": 0.3}
REQUESTS = [
    {"temperature": 0, "ignore_eos": True},
    SEEDED | {"ignore_eos": True},
    SEEDED | {"guided_regex": "[🙂🙃🦀🦊]{30}"},  # every character spans tokens
    # Text is held back. Forced tokens come several to a step, so it is long enough to meet a kill.
    SEEDED | {"guided_regex": "(DEFG[0-9]){36}DEFGHIJ!", "stop": "DEFGHIJ", "max_tokens": 200},
    SEEDED
    | {
        "tools": [{"function": {"name": "note", "parameters": NOTE | {"required": ["text"]}}}],
        "tool_choice": {"function": {"name": "note"}},
    },
]


@pytest.fixture(scope="module")
def fleet():
    with running_fleet(MODELS) as running:
        yield running


def read(fleet, model, request, on_text=lambda text: None):
    stream = fleet.openai.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": "Tell me about the sea."}],
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"max_tokens": 90} | request,
    )
    text, endings, roles = "", [], 0
    for chunk in stream:
        for choice in chunk.choices:
            text += choice.delta.content or ""
            text += "".join(call.function.arguments for call in choice.delta.tool_calls or ())
            roles += choice.delta.role is not None
            endings += filter(None, [choice.finish_reason])
        on_text(text)
    return text, endings, roles, chunk.usage.prompt_tokens, chunk.usage.completion_tokens


def kill(pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("model", ["transformers", "native", "llama_cpp"])
def test_streams_are_unbroken_by_kills_at_random_points(fleet, model):
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        undisturbed = list(pool.map(lambda request: read(fleet, model, request), REQUESTS))
        assert all(text and "\ufffd" not in text for text, *_ in undisturbed[:2])
        for kill_at in random.Random(model).sample(range(12, 50), 2):
            pids, resumes = wait_for(lambda: fleet.pids(model)), fleet.load(model)["resumes"]
            reached = threading.Event()

            def watch(text, kill_at=kill_at, reached=reached):
                if len(text) >= kill_at:
                    reached.set()

            replies = [pool.submit(read, fleet, model, REQUESTS[0], watch)]
            replies += [pool.submit(read, fleet, model, request) for request in REQUESTS[1:]]
            assert reached.wait(300)
            kill(pids)
            assert [reply.result() for reply in replies] == undisturbed
            assert fleet.load(model)["resumes"] == resumes + len(REQUESTS)
    assert fleet.load(model)["errors"] == 0


def test_whole_responses_and_reranks_are_retried(fleet):
    calls = {
        "native": (
            "/generate",
            {"prompt": "The sea", "max_length": 150, "seed": 1},
            "generated_text",
        ),
        "reranker": ("/rerank", {"query": "sea", "documents": ["wave " * 300] * 60}, "results"),
    }
    for model, (route, body, key) in calls.items():
        undisturbed = fleet.http.post(route, json=body).json()[key]
        pids, resumes = fleet.pids(model), fleet.load(model)["resumes"]
        with ThreadPoolExecutor(1) as pool:
            wait_for(lambda model=model: not fleet.load(model)["running"])
            reply = pool.submit(fleet.http.post, route, json=body)
            wait_for(lambda model=model: fleet.load(model)["running"])
            kill(pids)
            assert reply.result().json()[key] == undisturbed
        assert fleet.load(model)["resumes"] == resumes + 1


def test_a_request_on_which_replicas_keep_dying_is_given_up(fleet):
    killed = set()

    def kill_its_replica(text):
        if len(text) > 40 * (len(killed) + 1):
            kill(pids := set(fleet.pids("native")) - killed)
            killed.update(pids)

    with pytest.raises(openai.APIError, match=f"{MAX_ATTEMPTS} replicas"):
        read(fleet, "native", REQUESTS[1] | {"max_tokens": 1000}, kill_its_replica)
    assert len(killed) == MAX_ATTEMPTS
    assert read(fleet, "native", REQUESTS[0] | {"max_tokens": 2})[1] == ["length"]
