"""The CPU time of a live request with a store, against the same request on a fleet that has none.

python -m benchmarks.store [--source MODEL] [--store URL] [--rounds N]

Both fleets run at once and take turns. A turn's cost is the CPU time of all of its fleet's
processes, Ray's among them. A PostgreSQL server's own is not counted.
"""

import argparse
import statistics
import tempfile
from collections import defaultdict
from contextlib import ExitStack

import psutil

from benchmarks.cpu_time import cpu_s
from tests.support.fleet import Launched, document_for

NO_STORE = "/dev/null/store"  # a folder that cannot be made
PROMPT = "Write a few lines about the tide. " * 8
GREEDY = {"temperature": 0, "ignore_eos": True}
# The route, the body, and the requests in a turn.
WORKLOADS = {
    "chat, 32 tokens": (
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 32},
        1,
    ),
    "response, 32 tokens": ("/v1/responses", {"max_output_tokens": 32}, 1),
    "response, 32 tokens, streamed": (
        "/v1/responses",
        {"max_output_tokens": 32, "stream": True},
        1,
    ),
    "response, 1 token": ("/v1/responses", {"max_output_tokens": 1}, 8),
}


class Side:
    def __init__(self, fleet: Launched, is_stored: bool) -> None:
        self.fleet, self.is_stored, self.sent = fleet, is_stored, 0
        self.ingress = fleet.pids("ingress")
        launcher = psutil.Process(fleet.process.pid)
        self.all = [each.pid for each in (launcher, *launcher.children(recursive=True))]
        assert {*self.ingress, *fleet.pids("chat")} <= set(self.all)

    def turn(self, path: str, body: dict, count: int) -> tuple[float, float]:
        """Milliseconds of CPU for a request: of the whole fleet, and of its ingress."""
        before = cpu_s(self.all), cpu_s(self.ingress)
        for _ in range(count):
            self.sent += 1
            own = {"input": f"{PROMPT}{self.sent}"} if "responses" in path else {}
            reply = self.fleet.http.post(path, json=GREEDY | body | own).raise_for_status()
            if own:
                last = reply.text.rpartition('"store":')[2].lstrip()
                assert last.startswith("true") == self.is_stored, reply.text
        after = cpu_s(self.all), cpu_s(self.ingress)
        return 1000 * (after[0] - before[0]) / count, 1000 * (after[1] - before[1]) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--store", help="a postgresql:// URL. By default, SQLite")
    parser.add_argument("--rounds", type=int, default=16)
    options = parser.parse_args()
    models = {"chat": {"kind": "chat", "source": options.source, "max_context": 1024}}
    with ExitStack() as held:
        fleets = []
        for store in (options.store, NO_STORE):
            document = document_for(models, **{"store": store} if store else {})
            fleets.append(Launched(document, held.enter_context(tempfile.TemporaryDirectory())))
            held.callback(fleets[-1].stop)
        for fleet in fleets:
            fleet.wait_until_ready()
        sides = [Side(fleets[0], is_stored=True), Side(fleets[1], is_stored=False)]
        print("| Request | Fleet, ms | With no store | Ratio | Added in the ingress |")
        print("|---|---|---|---|---|")
        for name, workload in WORKLOADS.items():
            turns = defaultdict(list)
            for number in range(-1, options.rounds):  # the first warms up
                for side in sides[:: (-1) ** (number % 2)]:
                    turns[side.is_stored].append(side.turn(*workload))
            pairs = list(zip(turns[True], turns[False], strict=True))[1:]
            stored, bare = (statistics.median(pair[at][0] for pair in pairs) for at in (0, 1))
            low, ratio, high = statistics.quantiles(a[0] / b[0] for a, b in pairs)
            added = statistics.median(a[1] - b[1] for a, b in pairs)
            print(
                f"| {name} | {stored:.1f} | {bare:.1f} | {ratio:.3f} (quartiles {low:.3f} to "
                f"{high:.3f}) | {added:.2f} ms, {added / bare:.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
