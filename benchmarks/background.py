"""What a batch costs live requests, and how fast it runs on an idle fleet.

    python -m benchmarks.background [--only latency|throughput] [--batch-on embedder]

Live requests arrive at seeded random times, the same in each round, alone and beside a batch in
turn. For throughput, a batch's time runs from its upload to its status `completed`. Rounds differ
only in a number that opens each prompt, so that none finds another's in the cache.
"""

import argparse
import asyncio
import json
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise
from random import Random
from typing import Any

import numpy as np
from openai import OpenAI

from serve_app.bench import prompts
from serve_app.bench.client import Client, Sample
from tests.support.fleet import Launched, running_fleet, wait_for
from tests.support.models import SMOL
from tests.support.tiny_embedders import ALL_MINILM

CLIENTS = 32
CHAT, EMBEDDINGS = "/v1/chat/completions", "/v1/embeddings"
ONE_REPLICA = {"replicas": {"min": 1, "max": 1}}
TAGS = Random(0)

Body = dict[str, Any]


def chats(count: int, new_tokens: int) -> list[Body]:
    """Of about 60 prompt tokens each."""
    rng = Random(count)
    return [
        {
            "model": "chat",
            "messages": [
                {"role": "system", "content": prompts.tag(TAGS)},
                {"role": "user", "content": f"{prompts.passage(rng, 2)} Tell the whole story."},
            ],
            **{"max_tokens": new_tokens, "ignore_eos": True, "temperature": 0},
        }
        for _ in range(count)
    ]


def start_batch(openai: OpenAI, route: Any, bodies: list[Body]) -> str:
    lines = (
        json.dumps({"custom_id": str(index), "method": "POST", "url": route, "body": body})
        for index, body in enumerate(bodies)
    )
    file = openai.files.create(file=("lines.jsonl", "\n".join(lines).encode()), purpose="batch")
    return openai.batches.create(input_file_id=file.id, endpoint=route, completion_window="24h").id


def count_done(openai: OpenAI, batch_id: str) -> int:
    counts = openai.batches.retrieve(batch_id).request_counts
    assert not (counts and counts.failed), "a line failed"
    return counts.completed if counts else 0


@contextmanager
def endless_batch(openai: OpenAI, model: str) -> Iterator[str]:
    """The block starts once its first lines are done."""
    if model == "chat":
        batch_id = start_batch(openai, CHAT, chats(3000, 32))
    else:
        texts = [[prompts.passage(TAGS, 6) for _ in range(8)] for _ in range(5000)]
        batch_id = start_batch(openai, EMBEDDINGS, [{"model": model, "input": t} for t in texts])
    wait_for(lambda: count_done(openai, batch_id))
    yield batch_id
    assert openai.batches.cancel(batch_id).status == "cancelling", "it ended too soon"
    wait_for(lambda: openai.batches.retrieve(batch_id).status == "cancelled", 120)


async def live_load(url: str, count: int, rate_per_s: float, seed: int) -> list[Sample]:
    rng = Random(seed)
    arrivals_s = accumulate(rng.expovariate(rate_per_s) for _ in range(count))
    async with Client(url) as client:

        async def send(at_s: float, body: Body) -> Sample:
            await asyncio.sleep(at_s)
            return await client.generate(CHAT, body)

        return await asyncio.gather(*map(send, arrivals_s, chats(count, 16)))


def percentiles_ms(samples: list[Sample]) -> np.ndarray:
    """The median and p95 of first tokens, and then of pauses."""
    firsts_s = [sample.arrivals_s[0] for sample in samples]
    pauses_s = [b - a for sample in samples for a, b in pairwise(sample.arrivals_s)]
    return 1000 * np.ravel([np.percentile(each, [50, 95]) for each in (firsts_s, pauses_s)])


def measure_latency(fleet: Launched, args: argparse.Namespace) -> None:
    alone, beside, lines, beside_s = [], [], 0, 0.0
    for seed in range(args.rounds):
        alone += asyncio.run(live_load(fleet.url, args.requests, args.rate, seed))
        with endless_batch(fleet.openai, args.batch_on) as batch_id:
            started_s, before = time.monotonic(), count_done(fleet.openai, batch_id)
            beside += asyncio.run(live_load(fleet.url, args.requests, args.rate, seed))
            lines += count_done(fleet.openai, batch_id) - before
            beside_s += time.monotonic() - started_s
    print(f"\n| {len(alone)} live requests, ms | First token p50 | p95 | Pause p50 | p95 |")
    print("|---|---|---|---|---|")
    first, second = percentiles_ms(alone), percentiles_ms(beside)
    name = f"Beside a batch on `{args.batch_on}`, at {lines / beside_s:.1f} lines/s"
    for label, values in (("Alone", first), (name, second), ("Ratio", second / first)):
        print(f"| {label} | {' | '.join(f'{value:.3g}' for value in values)} |", flush=True)


async def send_live(url: str, bodies: list[Body]) -> None:
    todo = iter(bodies)
    async with Client(url) as client:

        async def keep_sending() -> None:
            for body in todo:
                await client.generate(CHAT, body)

        await asyncio.gather(*(keep_sending() for _ in range(CLIENTS)))


def run_batch(openai: OpenAI, bodies: list[Body]) -> None:
    batch_id = start_batch(openai, CHAT, bodies)
    while openai.batches.retrieve(batch_id).status != "completed":
        time.sleep(0.25)
    assert count_done(openai, batch_id) == len(bodies)


def measure_throughput(fleet: Launched, args: argparse.Namespace) -> None:
    ways = {
        f"{CLIENTS} live clients": lambda bodies: asyncio.run(send_live(fleet.url, bodies)),
        "A batch": lambda bodies: run_batch(fleet.openai, bodies),
    }
    rates: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(args.rounds):
        for name, run in ways.items():
            bodies, started_s = chats(args.lines, 32), time.monotonic()
            run(bodies)
            rates[name].append(32 * args.lines / (time.monotonic() - started_s))
    print(f"\n| {args.lines} requests | Generated tokens/s, by round |\n|---|---|")
    for name, own in rates.items():
        print(f"| {name} | {', '.join(f'{rate:.0f}' for rate in own)} |")
    live, batch = map(statistics.fmean, rates.values())
    print(f"| Ratio | {batch / live:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["latency", "throughput"])
    parser.add_argument("--batch-on", choices=["chat", "embedder"], default="chat")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--requests", type=int, default=40, help="live ones, in a round")
    parser.add_argument("--rate", type=float, default=1.5, help="of live requests, a second")
    parser.add_argument("--lines", type=int, default=192, help="in a round of throughput")
    args = parser.parse_args()
    models = {"chat": {"kind": "chat", "source": SMOL, "max_concurrency": CLIENTS} | ONE_REPLICA}
    if args.batch_on == "embedder":
        models["embedder"] = {"kind": "embedding", "source": ALL_MINILM} | ONE_REPLICA
    with running_fleet(models) as fleet:
        asyncio.run(send_live(fleet.url, chats(CLIENTS, 4)))
        if args.only != "throughput":
            measure_latency(fleet, args)
        if args.only != "latency":
            measure_throughput(fleet, args)


if __name__ == "__main__":
    main()
