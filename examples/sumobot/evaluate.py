"""Serves an action model, and scores it against the scripted policy and a random bot.

python -m examples.sumobot.evaluate [SOURCE]
"""

import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import typer
import yaml

from examples.sumobot.arena import Bout, State
from examples.sumobot.policy import actions_of, at_random, scripted

BUNDLED = "builtin:sumobot"
CONCURRENT_QUERIES = 16


@contextmanager
def serving(source: str) -> Iterator[httpx.Client]:
    """Runs `fleetserve up` with that model alone, and gives a client of it."""
    models = {"bot": {"kind": "action", "source": source}}
    fleet = {"name": "fleet", "import_path": "serve_app.graph:build", "args": {"models": models}}
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with (
        tempfile.NamedTemporaryFile("w", suffix=".yaml") as config,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
    ):
        yaml.safe_dump({"applications": [fleet]}, config)
        fleetserve = Path(sys.executable).with_name("fleetserve")
        with subprocess.Popen([fleetserve, "up", config.name, "--port", str(port)]) as server:
            try:
                while not _is_healthy(http):
                    if server.poll() is not None:
                        raise typer.Exit(1)  # it has printed why
                    time.sleep(0.5)
                yield http
            finally:
                server.send_signal(signal.SIGINT)


def _is_healthy(http: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return http.get("/health").is_success
    return False


def query(http: httpx.Client, state: str) -> dict[str, Any]:
    answer = http.post("/query", json={"state": state}).raise_for_status().json()
    if "error" in answer:  # /query reports overload and a failed model with status 200
        raise RuntimeError(answer["error"])
    return answer


def unseen_states(count: int) -> list[State]:
    """From bouts of the policy against a random bot, seen by both. Training plays no bouts."""
    rng, states = random.Random("unseen"), set[State]()
    while len(states) < 4 * count:
        bout = Bout(rng)
        while not bout.over:
            states.update(both := bout.states())
            bout.play(actions_of(scripted(both[0])), actions_of(at_random(rng)))
    return rng.sample(sorted(states, key=State.text), count)


def agreement(http: httpx.Client, states: Sequence[State], mark: str) -> tuple[float, float]:
    """The fractions of answers with the policy's action names in order, and with its exact text."""
    with ThreadPoolExecutor(CONCURRENT_QUERIES) as threads:
        answers = threads.map(lambda state: query(http, state.text(mark)), states)
    pairs = list(zip(answers, map(scripted, states), strict=True))
    same_names = sum(list(got["action"]) == list(actions_of(want)) for got, want in pairs)
    same_text = sum(got["raw_output"] == want for got, want in pairs)
    return same_names / len(pairs), same_text / len(pairs)


def wins(http: httpx.Client, bouts: int) -> int:
    """Against the random bot. Several bouts are played at once, so their queries are batched."""

    def play(seed: int) -> bool:
        bout = Bout(rng := random.Random(seed))
        while not bout.over:
            bout.play(query(http, bout.states()[0].text())["action"], actions_of(at_random(rng)))
        return bout.winner == 0

    with ThreadPoolExecutor(CONCURRENT_QUERIES) as threads:
        return sum(threads.map(play, range(bouts)))


def main(source: str = typer.Argument(BUNDLED), states: int = 2000, bouts: int = 100) -> None:
    with serving(str(Path(source).absolute()) if Path(source).exists() else source) as http:
        for mark in ".,":
            names, text = agreement(http, unseen_states(states), mark)
            print(f"decimal mark '{mark}': same names {names:.2%}, same text {text:.2%}")
        print(f"won {wins(http, bouts)} of {bouts} bouts against a random bot")


if __name__ == "__main__":
    typer.run(main)
