"""What one client costs another: beside each hostile input, and beside a flood.

    python -m benchmarks.isolation [--tokens 80] [--flood-seconds 12]

Streams are read one after another while an input is sent again and again, and the figure is the
median of their longest pauses. Exits with 1 if an input gets a 5xx, a replica is lost, or a request
of the light client fails.
"""

import argparse
import json
import resource
import secrets
import socket
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count, pairwise
from typing import Any

import httpx

from serve_app.http.limits import MAX_LOGIT_BIAS
from tests.support.fleet import running_fleet
from tests.support.models import SMOL

ROUTE = "/v1/completions"
MODELS = {"chat": {"kind": "chat", "source": SMOL, "max_concurrency": 8, "max_queue": 16}}
KEY_OF = {name: secrets.token_hex() for name in ("light", "other")}
KEYS = {"FLEETSERVE_API_KEYS": ", ".join(f"{name}: {key}" for name, key in KEY_OF.items())}
SHORT = {"model": "chat", "prompt": "A list:", "max_tokens": 2}
STALLED_CONNECTIONS = 7000
FLOOD_THREADS = 40
STREAMS = 5
SERIAL = b"<serial>"  # becomes a new number in each request, so that no verdict on it is cached


def hostile_requests() -> dict[str, tuple[str, bytes]]:
    """The route and the body of each."""
    chain = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(4000)}
    vast_array = {"type": "array", "items": {"type": "integer"}, "maxItems": 2**31 - 1}
    vast_array["title"] = SERIAL.decode()
    fields: dict[str, dict[str, Any]] = {
        "4,000 chained $defs": {
            "guided_json": {"$ref": "#/$defs/d0", "$defs": chain | {"d4000": {"type": "null"}}}
        },
        "maxItems of 2^31 - 1": {"guided_json": vast_array},
        "logit_bias of 49,152": {"logit_bias": dict.fromkeys(range(49152), 1)},
        "logit_bias at its limit": {"logit_bias": dict.fromkeys(range(MAX_LOGIT_BIAS), 1)},
    }
    requests = {name: (ROUTE, json.dumps(SHORT | each).encode()) for name, each in fields.items()}
    return requests | {
        '1 MiB of "" as tokens': ("/detokenize", b'{"tokens":[' + b'"",' * (2**20 // 3) + b'""]}'),
        "15 MiB of [] as metadata": (ROUTE, b'{"metadata":[' + b"[]," * (5 * 2**20) + b"[]]}"),
    }


def client_of(url: str, name: str) -> httpx.Client:
    return httpx.Client(
        base_url=url, headers={"X-API-Key": KEY_OF[name]}, timeout=300, trust_env=False
    )


def pauses_ms(http: httpx.Client, tokens: int) -> list[float]:
    body = SHORT | {"max_tokens": tokens, "ignore_eos": True, "seed": 1, "stream": True}
    with http.stream("POST", ROUTE, json=body) as response:
        lines = response.raise_for_status().iter_lines()
        arrivals_s = [time.monotonic() for line in lines if line.startswith("data: {")]
    return [1000 * (later - earlier) for earlier, later in pairwise(arrivals_s)]


def longest_pause_ms(http: httpx.Client, tokens: int) -> float:
    return statistics.median(max(pauses_ms(http, tokens)) for _ in range(STREAMS))


def sender(http: httpx.Client, route: str, body: bytes) -> Callable[[], httpx.Response]:
    if SERIAL not in body:  # searching a large body each time would hold up the reader's thread
        return lambda: http.post(route, content=body)
    serials = count()
    return lambda: http.post(route, content=body.replace(SERIAL, b"%d" % next(serials)))


@contextmanager
def repeating(
    send: Callable[[], httpx.Response], pause_s: float, threads: int = 1
) -> Iterator[Counter[int]]:
    """The count of each status that `send` gets while the block runs."""
    statuses: Counter[int] = Counter()
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(pause_s):
            statuses.update([send().status_code])

    with ThreadPoolExecutor(threads) as pool:
        senders = [pool.submit(repeat) for _ in range(threads)]
        try:
            yield statuses
        finally:
            done.set()
    for each in senders:
        each.result()


@contextmanager
def stalled(port: int) -> Iterator[None]:
    """Connections of which two in five send half a body, and the rest nothing."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2**14), most_files))
    key = KEY_OF["other"]
    head = f"POST /query HTTP/1.1\r\nHost: x\r\nX-API-Key: {key}\r\nContent-Length: 99\r\n\r\n{{"
    with ExitStack() as stack:
        for n in range(STALLED_CONNECTIONS):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.sendall(head.encode() if n % 5 < 2 else b"")
        yield


def measure_pauses(light: httpx.Client, other: httpx.Client, port: int, tokens: int) -> bool:
    pauses_ms(light, 8)
    alone_ms = longest_pause_ms(light, tokens)
    print("| Beside | Its answers | Longest pause, ms | Ratio |\n|---|---|---|---|")

    def report(name: str, answers: object, longest_ms: float) -> None:
        print(
            f"| {name} | {answers} | {longest_ms:.0f} | {longest_ms / alone_ms:.1f} |", flush=True
        )

    report("Nothing", "", alone_ms)
    seen: Counter[int] = Counter()
    for name, (route, body) in hostile_requests().items():
        with repeating(sender(other, route, body), 0.2) as statuses:
            longest_ms = longest_pause_ms(light, tokens)
        report(name, dict(statuses), longest_ms)
        seen += statuses
    with stalled(port):
        report(f"{STALLED_CONNECTIONS:,} stalled connections", "", longest_pause_ms(light, tokens))
    return max(seen, default=0) < 500


def measure_flood(light: httpx.Client, other: httpx.Client, seconds: float) -> bool:
    body = SHORT | {"max_tokens": 8, "ignore_eos": True}

    def ask_for(duration_s: float) -> list[httpx.Response]:
        ends_s, answers = time.monotonic() + duration_s, []
        while time.monotonic() < ends_s:
            answers.append(light.post(ROUTE, json=body))
        return answers

    alone = ask_for(seconds / 4)
    with repeating(lambda: other.post(ROUTE, json=body), 0.2, FLOOD_THREADS) as statuses:
        time.sleep(1)
        beside = ask_for(seconds)
    print("\n| Light client | Requests | Failed | p50 ms | Longest, ms |\n|---|---|---|---|---|")
    for name, answers in (("Alone", alone), (f"Beside a flood: {dict(statuses)}", beside)):
        times_ms = [1000 * answer.elapsed.total_seconds() for answer in answers]
        failed = sum(answer.is_error for answer in answers)
        p50_ms = statistics.median(times_ms)
        print(f"| {name} | {len(answers)} | {failed} | {p50_ms:.0f} | {max(times_ms):.0f} |")
    return all(answer.is_success for answer in alone + beside)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=80, help="of each stream")
    parser.add_argument("--flood-seconds", type=float, default=12)
    args = parser.parse_args()
    with running_fleet(MODELS, env=KEYS) as fleet:
        light, other = client_of(fleet.url, "light"), client_of(fleet.url, "other")
        pids = fleet.pids("chat")
        contained = measure_pauses(light, other, fleet.port, args.tokens)
        fair = measure_flood(light, other, args.flood_seconds)
        survived = fleet.pids("chat") == pids
    print(f"\nThe replica {'kept running' if survived else 'was lost'}")
    sys.exit(not (contained and fair and survived))


if __name__ == "__main__":
    main()
