"""Keeps a number of requests in flight, and turns their samples into figures."""

import asyncio
import math
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from random import Random
from typing import Any

from serve_app.bench.client import Sample

Call = Callable[[Random], Awaitable[Sample]]
"""Makes up a request from the random source, and sends it."""


@dataclass(frozen=True)
class Round:
    samples: Sequence[Sample]
    elapsed_s: float

    @property
    def rate_per_s(self) -> float:
        return sum(sample.count for sample in self.samples) / self.elapsed_s


async def run_round(call: Call, streams: int, requests_per_stream: int, seed: str) -> Round:
    """Each stream sends its next request as its last one ends. The first failure ends them all.

    The requests depend on `seed` alone, not on the order in which answers come.
    """

    async def stream(index: int) -> list[Sample]:
        rng = Random(f"{seed}/{index}")
        return [await call(rng) for _ in range(requests_per_stream)]

    started_s = time.perf_counter()
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(stream(index)) for index in range(streams)]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    elapsed_s = time.perf_counter() - started_s
    return Round([sample for task in tasks for sample in task.result()], elapsed_s)


def summarise(rounds: Sequence[Round]) -> dict[str, Any]:
    """The rate's median and range over the rounds, and percentiles over all of their requests.

    The time between tokens is the pause that a reader sees: tokens that come together are one.
    """
    rates = [each.rate_per_s for each in rounds]
    samples = [sample for each in rounds for sample in each.samples]
    prompts = [sample.prompt_tokens for sample in samples if sample.prompt_tokens is not None]
    pauses_s = [b - a for sample in samples for a, b in pairwise(sample.arrivals_s)]
    return {
        "rate_per_s": {
            "median": round(statistics.median(rates), 2),
            "min": round(min(rates), 2),
            "max": round(max(rates), 2),
        },
        "rounds": len(rounds),
        "requests": len(samples),
        "mean_prompt_tokens": round(statistics.fmean(prompts), 1) if prompts else None,
        "latency_ms": _percentiles_ms([sample.latency_s for sample in samples]),
        "first_token_ms": _percentiles_ms([s.arrivals_s[0] for s in samples if s.arrivals_s]),
        "between_tokens_ms": _percentiles_ms(pauses_s),
    }


def _percentiles_ms(times_s: Sequence[float]) -> dict[str, float] | None:
    """By nearest rank."""
    if not times_s:
        return None
    ordered = sorted(times_s)
    return {
        f"p{p}": round(1000 * ordered[math.ceil(p * len(ordered) / 100) - 1], 1) for p in (50, 99)
    }
