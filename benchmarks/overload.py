"""What the fleet does with far more requests than it can serve, and with far larger ones.

    python -m benchmarks.overload

Requests arrive at a fixed rate, whether or not earlier ones have been answered. Useful throughput
counts replies that were delivered whole.
"""

import asyncio
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import aiohttp
import psutil

from tests.support.fleet import running_fleet
from tests.support.models import MINILM, SMOL

MODELS = {
    "chat": {"kind": "chat", "source": SMOL, "max_queue": 32},
    # Leaves the other cores to the client, the proxy and the ingress, as a larger node would.
    "one_core": {"kind": "chat", "source": SMOL, "max_queue": 32, "cpus": 1},
    "reranker": {"kind": "reranker", "source": MINILM},
}
SETTLE_S, MEASURE_S, NEW_TOKENS = 12, 30, 32
SENTENCE = "The harbour was quiet, and the boats lay still in the early light. "
_fresh = itertools.count()


def chat(turns: int = 1, words: str = "Tell me about the sea.") -> dict[str, Any]:
    messages = [{"role": "user", "content": f"{next(_fresh)}. {words}"} for _ in range(turns)]
    return {"messages": messages, "max_tokens": NEW_TOKENS, "ignore_eos": True}


def schema(size: int) -> dict[str, Any]:
    names = [f"p{i}" for i in range(size)]
    return {"type": "object", "properties": {name: {} for name in names}, "required": names}


async def post(http: aiohttp.ClientSession, route: str, body: Any) -> tuple[int, float]:
    started_s = time.monotonic()
    async with http.post(route, json=body) as response:
        await response.read()
    return response.status, time.monotonic() - started_s


async def offer(http: aiohttp.ClientSession, model: str, per_s: float) -> tuple[float, list[float]]:
    """Replies per second over the steady part of the run, and how long each refusal took."""
    started_s = time.monotonic()
    served_s, refusals_s = [], []

    async def one(at_s: float) -> None:
        await asyncio.sleep(started_s + at_s - time.monotonic())
        status, took_s = await post(http, "/v1/chat/completions", chat() | {"model": model})
        assert status in (200, 429), status
        if status == 429:
            refusals_s.append(took_s)
        elif SETTLE_S < (now_s := time.monotonic() - started_s) < SETTLE_S + MEASURE_S:
            served_s.append(now_s)

    await asyncio.gather(*(one(i / per_s) for i in range(int(per_s * (SETTLE_S + MEASURE_S)))))
    return len(served_s) / MEASURE_S, refusals_s


async def flood(http: aiohttp.ClientSession, model: str) -> None:
    started_s = time.monotonic()
    bodies = [chat() | {"model": model} for _ in range(64)]
    await asyncio.gather(*(post(http, "/v1/chat/completions", body) for body in bodies))
    capacity = 64 / (time.monotonic() - started_s)
    print(f"\n{model}: {capacity:.1f} requests/s\n\n| Load | Tokens/s | Refused | Refusal p50 |")
    for multiple in (1.25, 10):
        replies_per_s, refusals_s = await offer(http, model, multiple * capacity)
        p50 = f"{1000 * statistics.median(refusals_s):.0f} ms" if refusals_s else "-"
        print(f"| {multiple}× | {replies_per_s * NEW_TOKENS:.0f} | {len(refusals_s)} | {p50} |")


SIZES: dict[str, tuple[str, int, Callable[[int], Any]]] = {
    "messages": ("/v1/chat/completions", 10, lambda n: chat(n, SENTENCE) | {"max_tokens": 1}),
    "documents": ("/rerank", 50, lambda n: {"query": "boats", "documents": [SENTENCE * 5] * n}),
    "prompts": (
        "/v1/completions",
        8,
        lambda n: {"prompt": [f"{next(_fresh)} {SENTENCE}" for _ in range(n)], "max_tokens": 8},
    ),
    "stop strings": (
        "/v1/chat/completions",
        4,
        lambda n: chat() | {"stop": [f"the {i}" for i in range(n)]},
    ),
    "schema properties": (
        "/v1/chat/completions",
        20,
        lambda n: chat() | {"guided_json": schema(n)},
    ),
}


async def grow(http: aiohttp.ClientSession, launcher: psutil.Process) -> None:
    processes = [p for p in launcher.children(recursive=True) if "ray::" in " ".join(p.cmdline())]

    def resident_bytes() -> int:
        return sum(process.memory_info().rss for process in processes if process.is_running())

    print("\n| Request | Seconds | Peak extra memory |")
    for name, (route, usual, build) in SIZES.items():
        for size in (usual, 10 * usual):
            peak_bytes = before_bytes = resident_bytes()
            reply = asyncio.create_task(post(http, route, build(size)))
            while not (await asyncio.wait([reply], timeout=0.05))[0]:
                peak_bytes = max(peak_bytes, resident_bytes())
            status, took_s = reply.result()
            assert status == 200, (name, status)
            print(f"| {size} {name} | {took_s:.2f} | {(peak_bytes - before_bytes) / 1e6:.0f} MB |")


async def measure(url: str, launcher: psutil.Process) -> None:
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        await grow(http, launcher)
        for model in ("chat", "one_core"):
            await flood(http, model)


if __name__ == "__main__":
    with running_fleet(MODELS) as fleet:
        asyncio.run(measure(fleet.url, psutil.Process(fleet.process.pid)))
