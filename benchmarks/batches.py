"""Whether a batch costs time in proportion to its lines, and no more memory for more of them.

    python -m benchmarks.batches [--lines 5000 50000] [--store URL] [--python-proxy]
    python -m benchmarks.batches --largest-file [--store URL] [--python-proxy]

The model is a tiny random one, so that the cost is the batch's own and not the model's. Memory is
the most anonymous memory that the process held while a phase ran.
"""

import argparse
import json
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from openai.types import Batch

from serve_app.batches.files import MAX_FILE_BYTES
from serve_app.batches.jsonl import MAX_LINES
from serve_app.config import HAPROXY_VARIABLE
from tests.support.batches import CHAT, ENDS, line
from tests.support.fleet import Launched, running_fleet
from tests.support.models import save_tiny_chat_model

TOPICS = 100
WARM_UP_LINES = 1000
SLOW_BYTES_PER_S = 30e6
POLL_S = 0.1


def write_input(path: Path, count: int, padding_bytes: int = 0) -> Path:
    """Each line has one of a few system prompts, in no order."""
    draw = random.Random(0)
    prompts = [f"{draw.random()}. {'Label the text. ' * 12}" for _ in range(TOPICS)]
    with path.open("w") as file:
        for number in range(count):
            system = {"role": "system", "content": draw.choice(prompts)}
            user = {"role": "user", "content": f"Text {number}{' ' * padding_bytes}"}
            body = {"messages": [system, user], "max_tokens": 2, "ignore_eos": True}
            print(line(str(number), body), file=file)
    return path


@contextmanager
def phase(fleet: Launched, name: str) -> Iterator[dict[str, Any]]:
    """Prints its time and the peaks of the ingress and of Serve's proxy, with what is added."""
    everything = psutil.Process(fleet.process.pid).children(recursive=True)
    watched = {f"ingress_{at}": psutil.Process(p) for at, p in enumerate(fleet.pids("ingress"))}
    proxies = [each for each in everything if "ProxyActor" in " ".join(each.cmdline())]
    watched |= {f"proxy_{at}": each for at, each in enumerate(proxies)}
    peaks_mb, has_ended = dict.fromkeys(watched, 0), threading.Event()

    def watch() -> None:
        while not has_ended.wait(0.05):
            for key, process in watched.items():
                memory = process.memory_info()
                peaks_mb[key] = max(peaks_mb[key], round((memory.rss - memory.shared) / 1e6))

    threading.Thread(target=watch, daemon=True).start()
    figures: dict[str, Any] = {}
    started_s = time.monotonic()
    yield figures
    has_ended.set()
    seconds = round(time.monotonic() - started_s, 2)
    print(json.dumps({"phase": name, "seconds": seconds, **figures, "mb": peaks_mb}), flush=True)


def upload(fleet: Launched, path: Path) -> str:
    with path.open("rb") as file:
        return fleet.openai.files.create(file=file, purpose="batch").id


def create(fleet: Launched, file_id: str) -> Batch:
    return fleet.openai.batches.create(
        input_file_id=file_id, endpoint=CHAT, completion_window="24h"
    )


def wait(fleet: Launched, batch: Batch, check: Callable[[Batch], Any]) -> Batch:
    while not check(batch := fleet.openai.batches.retrieve(batch.id)):
        time.sleep(POLL_S)
    return batch


def run_lines(fleet: Launched, folder: Path, count: int) -> None:
    """From the upload to the last byte of the output."""
    path = write_input(folder / "input.jsonl", count)
    with phase(fleet, f"{count} lines") as figures:
        batch = wait(fleet, create(fleet, upload(fleet, path)), lambda each: each.status in ENDS)
        assert batch.output_file_id and batch.usage, batch
        with fleet.openai.files.with_streaming_response.content(batch.output_file_id) as output:
            ids = sorted(int(json.loads(each)["custom_id"]) for each in output.iter_lines())
        assert ids == list(range(count))
        cached_tokens = batch.usage.input_tokens_details.cached_tokens
        figures["cached_part"] = round(cached_tokens / batch.usage.input_tokens, 3)


def move_largest_file(fleet: Launched, folder: Path) -> None:
    path = write_input(folder / "input.jsonl", MAX_LINES, MAX_FILE_BYTES // MAX_LINES - 450)
    with phase(fleet, "idle"):
        time.sleep(0.5)
    with phase(fleet, f"upload of {path.stat().st_size / 1e6:.0f} MB"):
        file_id = upload(fleet, path)
    with (
        phase(fleet, "slow download"),
        fleet.http.stream("GET", f"/v1/files/{file_id}/content") as r,
    ):
        for piece in r.iter_bytes():
            time.sleep(len(piece) / SLOW_BYTES_PER_S)
    with phase(fleet, "validation") as figures:
        batch, waits_ms = create(fleet, file_id), []
        while fleet.openai.batches.retrieve(batch.id).status == "validating":
            waits_ms.append(1000 * fleet.http.get("/version").elapsed.total_seconds())
            time.sleep(0.02)
        figures["live_median_ms"] = round(statistics.median(waits_ms), 1)
        figures["live_worst_ms"] = round(max(waits_ms), 1)
    with phase(fleet, "cancel") as figures:
        batch = wait(fleet, fleet.openai.batches.cancel(batch.id), lambda each: each.status in ENDS)
        figures["counts"] = batch.model_dump()["request_counts"]
    with phase(fleet, "delete"):
        fleet.openai.files.delete(file_id)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, nargs="+", default=[5000, MAX_LINES])
    parser.add_argument("--largest-file", action="store_true")
    parser.add_argument("--store", help="a postgresql:// URL, in place of SQLite")
    parser.add_argument("--python-proxy", action="store_true")
    options = parser.parse_args()
    env = {HAPROXY_VARIABLE: "0"} if options.python_proxy else {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = str(save_tiny_chat_model(folder / "model"))
        models = {"chat": {"kind": "chat", "source": source, "replicas": {"max": 1}}}
        with running_fleet(models, env=env, store=options.store or f"{folder}/store") as fleet:
            if options.largest_file:
                return move_largest_file(fleet, folder)
            for count in (WARM_UP_LINES, *options.lines):
                run_lines(fleet, folder, count)


if __name__ == "__main__":
    main()
