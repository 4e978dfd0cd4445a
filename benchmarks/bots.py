"""How many bots at 10 Hz get 99% of their answers within 100 ms, over HTTP.

    python -m benchmarks.bots [--url http://127.0.0.1:8000] [--model NAME] [--seconds 8]

Needs a running fleet, and reads its key from API_KEY. Each bot plays simulated bouts, with
one request in flight. Their number doubles until the target is missed,
and is then bisected, in 9 rounds at most. An answer with an error counts as late.
"""

import argparse
import asyncio
import math
import os
import random
import time

import aiohttp

from examples.sumobot.arena import Bout

PERIOD_S = 0.1
TARGET_SHARE = 0.99
WARM_UP_S = 0.5
MAX_ROUNDS = 9
TIMEOUT_S = 5


async def play(session: aiohttp.ClientSession, url: str, seed: int, seconds: float) -> list[float]:
    """One bot's latencies after the warm-up, in seconds. Its opponent stands still."""
    rng, latencies_s = random.Random(seed), []
    bout, counted_from_s = Bout(rng), time.monotonic() + WARM_UP_S
    await asyncio.sleep(rng.uniform(0, PERIOD_S))
    while (sent_s := time.monotonic()) < counted_from_s + seconds:
        try:
            async with session.post(url, json={"state": bout.states()[0].text()}) as response:
                if not response.ok:
                    raise SystemExit(f"{url} answered {response.status}: {await response.text()}")
                answer = await response.json()
        except TimeoutError:
            answer = {"error": "timeout", "action": {}}
        if (now_s := time.monotonic()) >= counted_from_s:
            latencies_s.append(math.inf if "error" in answer else now_s - sent_s)
        bout.play(answer["action"], {})
        bout = Bout(rng) if bout.over else bout
        await asyncio.sleep(sent_s + PERIOD_S - time.monotonic())
    return latencies_s


async def keeps_up(session: aiohttp.ClientSession, url: str, bots: int, seconds: float) -> bool:
    played = await asyncio.gather(*(play(session, url, seed, seconds) for seed in range(bots)))
    latencies_s = sorted(latency for each in played for latency in each)
    count = len(latencies_s)
    on_time = sum(latency <= PERIOD_S for latency in latencies_s) / count
    p50_ms, p99_ms = (1000 * latencies_s[math.ceil(rank * count) - 1] for rank in (0.5, 0.99))
    print(f"| {bots} | {count / seconds:.0f} | {on_time:.1%} | {p50_ms:.0f} | {p99_ms:.0f} |")
    return on_time >= TARGET_SHARE


async def most_bots(url: str, seconds: float) -> int:
    key = os.environ.get("API_KEY")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=aiohttp.ClientTimeout(TIMEOUT_S),
    ) as session:
        print("| Bots | Answers/s | Within 100 ms | p50 ms | p99 ms |\n|---|---|---|---|---|")
        met, missed = 0, None
        for _ in range(MAX_ROUNDS):
            bots = max(4, 2 * met) if missed is None else (met + missed) // 2
            if bots == met:
                break
            if await keeps_up(session, url, bots, seconds):
                met = bots
            else:
                missed = bots
        return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--model", help="by default, the fleet's first action model")
    parser.add_argument("--seconds", type=float, default=8, help="of each round")
    args = parser.parse_args()
    url = args.url.rstrip("/") + (f"/models/{args.model}/query" if args.model else "/query")
    bots = asyncio.run(most_bots(url, args.seconds))
    print(f"\n{bots} bots at 10 Hz get 99% of their answers within 100 ms")


if __name__ == "__main__":
    main()
