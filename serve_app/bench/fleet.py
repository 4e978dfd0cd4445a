"""`fleetserve bench`: loads each model of a running fleet in turn, as its kind is used."""

import secrets
import ssl
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from deployments.protocol.kinds import KINDS
from deployments.protocol.specs import Kind
from serve_app.bench import prompts
from serve_app.bench.client import BenchError, Client, Sample
from serve_app.bench.load import run_round, summarise

_DOCUMENTS_PER_REQUEST = 10
_TIMES = {"first_token_ms": "First token", "between_tokens_ms": "Between", "latency_ms": "Request"}


@dataclass(frozen=True)
class Load:
    streams: int
    requests_per_stream: int
    new_tokens: int


def choose_models(plan: Mapping[str, Any], names: Sequence[str]) -> dict[str, Kind]:
    """The kinds of the named models of a `/plan`, or without names, of all."""
    models = plan["models"]
    for name in names:
        if name not in models:
            raise BenchError(f"the fleet serves no model '{name}'. It has {', '.join(models)}")
    return {name: models[name]["kind"] for name in names or models}


async def measure_models(
    url: str,
    api_key: str | None,
    kinds: Mapping[str, Kind],
    load: Load,
    tls: ssl.SSLContext | bool = True,
) -> dict[str, dict[str, Any]]:
    """Each model's figures, or its `error`."""
    async with Client(url, api_key, tls) as client:
        return {name: await _measure(client, name, kind, load) for name, kind in kinds.items()}


async def _measure(client: Client, model: str, kind: Kind, load: Load) -> dict[str, Any]:
    greedy = {"model": model, "max_tokens": load.new_tokens, "temperature": 0, "ignore_eos": True}

    async def call(rng: Random) -> Sample:
        if kind == "reranker":
            return await client.rerank(model, *prompts.search(rng, _DOCUMENTS_PER_REQUEST))
        if kind == "embedding":
            _, texts = prompts.search(rng, _DOCUMENTS_PER_REQUEST)
            return await client.embed(model, texts)
        if kind == "classifier":
            _, texts = prompts.search(rng, _DOCUMENTS_PER_REQUEST)
            return await client.classify(model, texts)
        if kind == "transcription":
            return await client.transcribe(model, prompts.recording())
        if kind == "action":
            return await client.act(f"/models/{model}/query", {"state": prompts.game_state(rng)})
        if kind == "gpt":
            return await client.generate(
                "/v1/completions", greedy | {"prompt": prompts.opening(rng)}
            )
        messages = [{"role": "user", "content": f"{prompts.tag(rng)}. {prompts.question(rng)}"}]
        return await client.generate("/v1/chat/completions", greedy | {"messages": messages})

    head = {"kind": kind, "unit": KINDS[kind].unit, "streams": load.streams}
    seed = secrets.token_hex()  # or a second run would be answered from the first one's caches
    try:
        await call(Random())  # wakes a model that has scaled to zero
        return head | summarise(
            [await run_round(call, load.streams, load.requests_per_stream, seed)]
        )
    except BenchError as error:
        return head | {"error": str(error)}


def render_figures(figures: Mapping[str, Mapping[str, Any]]) -> RenderableType:
    table = Table(
        *("Model", "Streams", "Rate", *_TIMES.values()),
        caption="Times are p50 / p99, in ms.",
        caption_justify="left",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        padding=(0, 0, 0, 1),
    )
    notes = []
    for name, each in figures.items():
        if "error" in each:
            notes.append(Text(f"{name}: {each['error']}", "red"))
            continue
        times = (
            "{p50:.0f} / {p99:.0f}".format(**each[key]) if each[key] else "-" for key in _TIMES
        )
        rate = f"{each['rate_per_s']['median']:.1f} {each['unit']}/s"
        table.add_row(name, str(each["streams"]), rate, *times)
    return Group(table, *notes)
