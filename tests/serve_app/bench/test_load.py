"""The load generator's counting, against a scripted server."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as ScriptedServer

from serve_app.bench import prompts
from serve_app.bench.client import BenchError, Client, Sample
from serve_app.bench.fleet import Load, measure_models
from serve_app.bench.load import Round, run_round, summarise

ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
TEXT = {"choices": [{"delta": {"content": "three tokens here"}}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 6}}


def stream_of(*chunks):
    frames = [f"data: {json.dumps(chunk)}\n\n" for chunk in chunks]
    return web.Response(text="".join(frames) + "data: [DONE]\n\n")


@asynccontextmanager
async def serving(answer):
    async def handle(request):
        return answer(request)

    app = web.Application()
    app.router.add_post("/{route:.*}", handle)
    async with ScriptedServer(app, host="127.0.0.1") as server:
        yield str(server.make_url("/"))


async def test_tokens_come_from_usage_and_an_empty_chunk_is_no_first_token():
    async with serving(lambda _: stream_of(ROLE, TEXT, TEXT, USAGE)) as url, Client(url) as client:
        sample = await client.generate("/v1/chat/completions", {})
    assert (sample.count, sample.prompt_tokens, len(sample.arrivals_s)) == (6, 5, 2)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda _: stream_of(TEXT), "without reporting usage"),
        (lambda _: stream_of(TEXT, {"error": {"message": "replica died"}}), "replica died"),
        (lambda _: web.Response(status=429, text="queue is full"), "429: queue is full"),
    ],
)
async def test_a_failed_stream_is_no_sample(answer, cause):
    async with serving(answer) as url, Client(url) as client:
        with pytest.raises(BenchError, match=cause):
            await client.generate("/v1/chat/completions", {})


async def test_the_key_is_sent_and_one_failing_model_leaves_the_others():
    def answer(request):
        if request.headers.get("Authorization") != "Bearer key":
            return web.Response(status=401)
        if request.path.endswith("/query"):  # fails with status 200, as the real one does
            return web.json_response({"error": "overloaded", "action": {}})
        return stream_of(TEXT, USAGE)

    async with serving(answer) as url:
        figures = await measure_models(url, "key", {"bot": "action", "a": "chat"}, Load(3, 2, 6))
    assert "overloaded" in figures["bot"]["error"]
    assert figures["a"]["requests"] == 6


async def test_a_seed_fixes_the_prompts_whatever_the_order_of_answers():
    async def prompts_of(seed, delay_s):
        async def call(rng):
            text = prompts.opening(rng)
            await asyncio.sleep(delay_s(text))
            return Sample(1, 0, text)

        return [sample.text for sample in (await run_round(call, 8, 3, seed)).samples]

    first = await prompts_of("a", lambda _: 0)
    assert await prompts_of("a", lambda text: len(text) % 5 / 1000) == first
    assert len({*first, *await prompts_of("b", lambda _: 0)}) == 48


def test_summary_takes_the_median_round_and_pools_the_times():
    sample = Sample(10, 1.0, arrivals_s=(0.2, 0.3, 0.4, 0.9))
    summary = summarise([Round([sample, sample], elapsed_s) for elapsed_s in (1, 10, 2)])
    assert summary["rate_per_s"] == {"median": 10, "min": 2, "max": 20}
    assert summary["first_token_ms"] == {"p50": 200, "p99": 200}
    assert summary["between_tokens_ms"] == {"p50": 100, "p99": 500}
