"""What the fleet does with far more requests than it can serve, and with far larger ones.

    python -m benchmarks.overload [--seconds 30] [--sizes] [--python-proxy]

The fleet is started by plain `serve deploy`, from the shipped config with other models in it.
Requests arrive at a fixed rate, whether or not earlier ones have been answered. Useful throughput
counts replies that were delivered whole.
"""

import argparse
import asyncio
import itertools
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
import httpx
import psutil
import yaml

from serve_app.config import fleet_application
from serve_app.local.local_ray import LocalRay, free_port
from tests.support.fleet import wait_for
from tests.support.models import MINILM, SMOL

SHIPPED_CONFIG = Path(__file__).parents[1] / "config.yaml"
CHAT = {"kind": "chat", "source": SMOL, "max_queue": 32, "replicas": {"max": 1}}
RERANKER = {"kind": "reranker", "source": MINILM}
SETTLE_S, NEW_TOKENS, BURST = 8, 32, 32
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


async def offer(
    http: aiohttp.ClientSession, per_s: float, seconds: float
) -> tuple[float, list[float]]:
    """Replies per second over the steady part of the run, and how long each refusal took."""
    started_s = time.monotonic()
    served_s, refusals_s = [], []

    async def one(at_s: float) -> None:
        await asyncio.sleep(started_s + at_s - time.monotonic())
        status, took_s = await post(http, "/v1/chat/completions", chat())
        assert status in (200, 429), status
        if status == 429:
            refusals_s.append(took_s)
        elif SETTLE_S < (now_s := time.monotonic() - started_s) < SETTLE_S + seconds:
            served_s.append(now_s)

    await asyncio.gather(*(one(i / per_s) for i in range(int(per_s * (SETTLE_S + seconds)))))
    return len(served_s) / seconds, refusals_s


async def flood(http: aiohttp.ClientSession, seconds: float) -> None:
    started_s = time.monotonic()
    await asyncio.gather(*(post(http, "/v1/chat/completions", chat()) for _ in range(BURST)))
    capacity = BURST / (time.monotonic() - started_s)
    print(f"Capacity: {capacity:.1f} requests/s\n")
    print("| Load | Tokens/s | Refused | Refusal p50 |\n|---|---|---|---|")
    for multiple in (1.25, 10):
        replies_per_s, refusals_s = await offer(http, multiple * capacity, seconds)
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


async def grow(http: aiohttp.ClientSession) -> None:
    processes = psutil.Process().children(recursive=True)

    def resident_bytes() -> int:
        return sum(process.memory_info().rss for process in processes if process.is_running())

    print("| Request | Seconds | Peak extra memory |\n|---|---|---|")
    for name, (route, usual, build) in SIZES.items():
        for size in (usual, 10 * usual):
            peak_bytes = before_bytes = resident_bytes()
            reply = asyncio.create_task(post(http, route, build(size)))
            while not (await asyncio.wait([reply], timeout=0.05))[0]:
                peak_bytes = max(peak_bytes, resident_bytes())
            status, took_s = reply.result()
            assert status == 200, (name, status)
            print(f"| {size} {name} | {took_s:.2f} | {(peak_bytes - before_bytes) / 1e6:.0f} MB |")


async def measure(url: str, args: argparse.Namespace) -> None:
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        await (grow(http) if args.sizes else flood(http, args.seconds))


def is_healthy(url: str) -> bool:
    with suppress(httpx.HTTPError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="measured at each load")
    parser.add_argument("--sizes", action="store_true", help="larger requests, and no flood")
    parser.add_argument("--python-proxy", action="store_true", help="in place of HAProxy")
    args = parser.parse_args()

    document = yaml.safe_load(SHIPPED_CONFIG.read_text())
    document["http_options"]["port"] = port = free_port()
    application = fleet_application(document)
    application["args"]["models"] = {"chat": CHAT} | ({"reranker": RERANKER} if args.sizes else {})
    env_vars = document["controller_options"]["runtime_env"]["env_vars"]
    if args.python_proxy:
        env_vars["RAY_SERVE_ENABLE_HA_PROXY"] = "0"
    with LocalRay(env_vars=env_vars) as ray:
        ray.deploy(document)
        wait_for(lambda: is_healthy(f"http://127.0.0.1:{port}"), 600)
        names = {process.name() for process in psutil.Process().children(recursive=True)}
        print("Behind", "HAProxy" if "haproxy" in names else "Ray's Python proxy")
        asyncio.run(measure(f"http://127.0.0.1:{port}", args))


if __name__ == "__main__":
    main()
