"""The CPU time that tracing adds to a request, with every request sampled and exported.

python -m benchmarks.tracing [--rounds N]

Two equal fleets, of which one traces, take turns. A request's CPU time is that of the HTTP proxy,
the ingress and the replica. Only the ingress traces, so its difference is the cost without the
replica's noise.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import ExitStack

import psutil

from benchmarks.cpu_time import cpu_s
from tests.support.fleet import Launched, running_fleet
from tests.support.models import SMOL
from tests.support.otlp import Receiver, http_receiver

EXPORTED_AFTER_S = 7  # a trace is queued for one, and the SDK exports every five
MODELS = {
    "chat": {"kind": "chat", "source": SMOL, "max_context": 512, "speculation": False},
    "embedder": {"kind": "embedding", "source": "sentence-transformers/all-MiniLM-L6-v2"},
}


def chat(tokens: int) -> Callable[[Launched, int], object]:
    def send(fleet: Launched, number: int) -> object:
        messages = [{"role": "user", "content": f"Tell me story number {number}."}]
        body = {"messages": messages, "max_tokens": tokens, "ignore_eos": True, "stream": True}
        return fleet.http.post("/v1/chat/completions", json=body).raise_for_status()

    return send


def embed(fleet: Launched, number: int) -> object:
    body = {"input": f"The train to Dover leaves from platform {number}."}
    return fleet.http.post("/v1/embeddings", json=body).raise_for_status()


# Its model, how to send one, and how many make a turn.
WORKLOADS = {
    "Chat, 32 tokens": ("chat", chat(32), 2),
    "Chat, 1 token": ("chat", chat(1), 20),
    "One short embedding": ("embedder", embed, 100),
}


def cpu_clock(fleet: Launched, model: str) -> Callable[[], tuple[float, float]]:
    """Reads the CPU time of the ingress, and that of the request's whole path."""
    everyone = psutil.Process(fleet.process.pid).children(recursive=True)
    proxies = [p.pid for p in everyone if "haproxy" in p.name() or "ProxyActor" in p.name()]
    ingress, replica = fleet.pids("ingress"), fleet.pids(model)
    return lambda: (cpu_s(ingress), cpu_s(ingress + replica + proxies))


def measure(fleets: list[Launched], receiver: Receiver, name: str, rounds: int) -> str:
    model, send, per_turn = WORKLOADS[name]
    for fleet in fleets:
        send(fleet, -1)
    clocks = [cpu_clock(fleet, model) for fleet in fleets]
    time.sleep(EXPORTED_AFTER_S)
    receiver.exports.clear()
    before = [read() for read in clocks]
    for turn in range(rounds):
        for fleet in reversed(fleets) if turn % 2 else fleets:
            for number in range(turn * per_turn, (turn + 1) * per_turn):
                send(fleet, number)
    time.sleep(EXPORTED_AFTER_S)  # so that the last export counts
    after, requests = [read() for read in clocks], rounds * per_turn
    (ingress_off, all_off), (ingress_on, all_on) = (
        [1000 * (end - start) / requests for start, end in zip(*pair, strict=True)]
        for pair in zip(before, after, strict=True)
    )
    spans = receiver.spans()
    assert sum(not span.parent for span in spans) == requests, "a trace was lost"
    added_ms = ingress_on - ingress_off
    return (
        f"| {name} | {requests} | {len(spans) / requests:.0f} | {all_off:.1f} ms | {all_on:.1f} ms "
        f"| {added_ms:.2f} ms | {added_ms / all_off:.1%} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12, help="turns of each fleet")
    rounds = parser.parse_args().rounds
    with ExitStack() as stack:
        receiver = stack.enter_context(http_receiver())
        settings = {}, {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
        models = {name: model | {"replicas": {"max": 1}} for name, model in MODELS.items()}
        fleets = [stack.enter_context(running_fleet(models, env=env)) for env in settings]
        print("| Request | Count | Spans | CPU, off | CPU, on | Added in the ingress | Share |")
        print("|---|---|---|---|---|---|---|")
        for name in WORKLOADS:
            print(measure(fleets, receiver, name, rounds), flush=True)


if __name__ == "__main__":
    main()
