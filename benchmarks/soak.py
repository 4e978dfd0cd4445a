"""Mixed load on a real multi-node Ray while replicas, nodes and the deployment come and go.

    python -m benchmarks.soak [--minutes 30] [--warm-up-minutes 4] [--samples FILE]

A hostile client sends the inputs of `benchmarks.isolation` throughout, and must get no 5xx.
Every other reply is greedy or seeded and is compared with the same request's undisturbed reply.
Exits with 1 if a request was lost, wrong or hung, a process's memory kept growing (see
`benchmarks.memory_trend`), a replica's process was left behind, or KV use did not return to zero.
"""

import argparse
import asyncio
import csv
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks import memory_trend
from benchmarks.isolation import hostile_requests
from serve_app.config import IMPORT_PATH, with_defaults
from serve_app.local.local_ray import LocalRay, free_port
from tests.support.fleet import wait_for

HANG_S = 240
HOSTILE_PAUSE_S = 3
SAMPLE_PERIOD_S = 5
# The GPUs are logical. They keep the models on the worker nodes, which can then be lost.
ON_WORKERS = {"device": "cpu", "gpu_fraction": 0.125, "replicas": {"min": 1, "max": 1}}
MODELS = {
    "chat": {
        "kind": "chat",
        "source": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "max_context": 1024,
        "max_concurrency": 4,
        **ON_WORKERS,
        "replicas": {"min": 1, "max": 2},
    },
    "gpt": {"kind": "gpt", "source": "openai-community/gpt2", "cache_size": 0, **ON_WORKERS},
    "reranker": {"kind": "reranker", "source": "cross-encoder/ms-marco-MiniLM-L6-v2", **ON_WORKERS},
    "action": {
        "kind": "action",
        "source": "builtin:sumobot",
        "sampling": {"temperature": 0},
        **ON_WORKERS,
    },
}
OUTCOMES = ("right", "hung up", "hostile", "wrong", "lost", "hung")
TOPICS = ("the sea", "bread", "volcanoes", "chess")
# Each at its part of the warm-up. They replace most processes, whose successors are then judged.
WARM_UP_EVENTS = (
    (0.05, "kill gpt"),
    (0.15, "kill action"),
    (0.25, "kill reranker"),
    (0.40, "lose node"),
    (0.65, "redeploy"),
    (0.80, "burst"),
)
# Each at its part of the rest. Between a burst and a lull, the policy adds and drains a replica.
EVENTS = (
    (0.02, "kill chat"),
    (0.08, "freeze chat"),
    (0.13, "lull"),
    (0.40, "burst"),
    (0.46, "lull"),
    (0.70, "burst"),
    (0.76, "lull"),
)


def request_for(model: str, topic: str) -> tuple[str, dict[str, Any]]:
    messages = [{"role": "user", "content": f"Tell me about {topic}."}]
    return {
        "chat": ("/chat", {"messages": messages, "max_tokens": 40, "temperature": 0}),
        "gpt": ("/generate", {"prompt": topic, "max_length": 24, "seed": 1}),
        "reranker": ("/rerank", {"query": topic, "documents": [f"On {t}." for t in TOPICS]}),
        "action": ("/query", {"state": f"AngleToEnemy={9 * len(topic)}.00"}),
    }[model]


class Soak:
    def __init__(self, ray: LocalRay, warm_up_s: float, seconds: float, samples_path: Path) -> None:
        self.ray, self.warm_up_s, self.seconds, self.port = ray, warm_up_s, seconds, free_port()
        url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.AsyncClient(base_url=url, timeout=None, trust_env=False)
        self.samples: list[memory_trend.Sample] = []
        self.samples_path = samples_path
        self.rng = random.Random(0)
        self.workers: list[Any] = []
        self.counts: Counter[str] = Counter()
        self.expected: dict[tuple[str, str], Any] = {}
        self.slowest_s = 0.0
        self.bursting = False
        self.ends_s = 0.0

    def deploy(self, edited: bool) -> None:
        """The edit replaces the ingress and the gpt model, and changes the others in place."""
        models = {name: model | {"max_queue": 512 - edited} for name, model in MODELS.items()}
        models["gpt"]["max_concurrency"] = 8 - edited
        args = {"models": models, "cors_origins": ["http://a.test"] if edited else []}
        application = {"name": "fleet", "import_path": IMPORT_PATH, "args": args}
        # On one machine every node's proxy would share the port, and hold some of the connections.
        document = {"applications": [application], "proxy_location": "HeadOnly"}
        self.ray.deploy(with_defaults(document, self.port))

    def replicas(self, name: str) -> list[dict[str, Any]]:
        """Those that run. In a short soak, a replacement may have to be waited for."""

        def running() -> list[dict[str, Any]]:
            deployment = self.ray.applications()["fleet"]["deployments"].get(name, {})
            replicas = [r for r in deployment.get("replicas", ()) if r["state"] == "RUNNING"]
            return [replica for replica in replicas if psutil.pid_exists(replica["pid"])]

        return wait_for(running, HANG_S)

    async def ask(self, model: str, topic: str, hang_up: bool = False) -> Any:
        route, body = request_for(model, topic)
        async with self.http.stream("POST", route, json=body) as response:
            response.raise_for_status()
            if model != "chat":
                answer = json.loads(await response.aread())
                if model == "reranker":
                    return [result["index"] for result in answer["results"]]
                return answer["generated_text" if model == "gpt" else "raw_output"]
            events = []
            async for line in response.aiter_lines():
                if line.startswith("data: "):
                    events.append(json.loads(line.removeprefix("data: ")))
                    if hang_up:
                        return None
            return "".join(event["content"] for event in events), events[-1]["type"]

    async def client(self, model: str, pause_s: float, only_in_bursts: bool = False) -> None:
        while time.monotonic() < self.ends_s:
            await asyncio.sleep(pause_s)
            if only_in_bursts and not self.bursting:
                continue
            topic, hang_up = self.rng.choice(TOPICS), model == "chat" and self.rng.random() < 0.15
            started_s = time.monotonic()
            try:
                answer = await asyncio.wait_for(self.ask(model, topic, hang_up), HANG_S)
                right = answer == self.expected[model, topic]
                outcome = "hung up" if hang_up else "right" if right else "wrong"
            except TimeoutError:
                answer, outcome = None, "hung"
            except (httpx.HTTPError, KeyError) as error:
                answer, outcome = repr(error), "lost"
            if outcome not in ("right", "hung up"):
                print(f"{outcome}: {model}: {answer}", flush=True)
            self.counts[outcome] += 1
            self.slowest_s = max(self.slowest_s, time.monotonic() - started_s)

    async def hostile_client(self) -> None:
        for name, (route, body) in cycle(hostile_requests().items()):
            await asyncio.sleep(HOSTILE_PAUSE_S)
            if time.monotonic() > self.ends_s:
                return
            try:
                response = await self.http.post(route, content=body, timeout=HANG_S)
                answer, is_lost = response.text[:200], response.is_server_error
            except httpx.HTTPError as error:
                answer, is_lost = repr(error), True
            if is_lost:
                print(f"lost: {name}: {answer}", flush=True)
            self.counts["lost" if is_lost else "hostile"] += 1

    def disturb(self, event: str) -> None:
        if event in ("burst", "lull"):
            self.bursting = event == "burst"
        elif event == "redeploy":
            self.deploy(edited=True)
        elif event == "lose node":
            ingress, chat = (self.node_of(name) for name in ("ingress", "chat"))
            victim = next(w for w in [chat, *self.workers] if w not in (ingress, None))
            self.workers.remove(victim)
            self.ray.remove_node(victim, abruptly=True)
            self.workers.append(self.ray.add_node(2, 1))
        else:
            action, name = event.split()
            how = signal.SIGSTOP if action == "freeze" else signal.SIGKILL
            os.kill(self.rng.choice(self.replicas(name))["pid"], how)

    def node_of(self, name: str) -> Any:
        """By the node's id, because a forked replica is no child of its raylet."""
        flag = f"--node_id={self.replicas(name)[0]['node_id']}"
        for worker in self.workers:
            for process in psutil.Process(worker.pid).children():
                with suppress(psutil.Error):
                    if flag in process.cmdline():
                        return worker
        return None

    async def sample_memory(self) -> None:
        """Each sample is saved at once, so a run that is cut short can still be judged."""
        with self.samples_path.open("w", newline="", buffering=1) as file:
            rows = csv.writer(file)
            rows.writerow(memory_trend.Sample._fields)
            while (left_s := self.ends_s - time.monotonic()) > 0:
                taken = await asyncio.to_thread(memory_trend.take_samples, self.seconds - left_s)
                rows.writerows(taken)
                self.samples += taken
                await asyncio.sleep(SAMPLE_PERIOD_S)

    async def settled(self) -> dict[str, Any]:
        """The plan, once each model is back at one idle replica."""
        async with asyncio.timeout(600):
            while True:
                await asyncio.sleep(2)
                with suppress(httpx.HTTPError, KeyError, ValueError):
                    plan = (await self.http.get("/plan")).json()
                    models = plan["models"].values()
                    if all(m["replicas"] == 1 and not m["load"]["in_flight"] for m in models):
                        return plan

    async def run(self) -> dict[str, Any]:
        self.workers = [self.ray.add_node(2, 1) for _ in range(2)]
        self.deploy(edited=False)
        await self.settled()
        for key in ((model, topic) for model in MODELS for topic in TOPICS):
            self.expected[key] = await self.ask(*key)

        started_s = time.monotonic()
        self.ends_s = started_s + self.warm_up_s + self.seconds
        steady = [("chat", 0.5), ("gpt", 1), ("reranker", 0.5), ("action", 0.2)]
        clients = [self.client(*each) for each in steady + [("chat", 0.2, True)] * 8]
        load = asyncio.gather(*clients, self.hostile_client(), self.sample_memory())
        events = [(part * self.warm_up_s, event) for part, event in WARM_UP_EVENTS]
        events += [(self.warm_up_s + part * self.seconds, event) for part, event in EVENTS]
        for at_s, event in events:
            await asyncio.sleep(started_s + at_s - time.monotonic())
            print(
                f"{time.monotonic() - started_s:4.0f} s  {event}  {dict(self.counts)}", flush=True
            )
            await asyncio.to_thread(self.disturb, event)
        await load

        await self.settled()
        await asyncio.sleep(5)  # for the replicas' last reports
        plan = await self.settled()
        sizes = [each["replicas"] for each in plan["scalings"] if each["deployment"] == "chat"]
        return {
            **{key: self.counts[key] for key in OUTCOMES},
            "resumes": sum(model["load"]["resumes"] for model in plan["models"].values()),
            "scale_downs": sizes.count(1),
            "slowest_s": round(self.slowest_s, 1),
            "kv_used_tokens": sum(m["load"]["kv_used_tokens"] for m in plan["models"].values()),
            "left_behind": await asyncio.to_thread(left_behind),
        }


def left_behind() -> list[str]:
    """The deployments that have more than one process, even after a drained one's time to exit."""
    for _ in range(60):
        names = Counter(sample.name for sample in memory_trend.take_samples(0))
        if not (extra := [n for n, count in names.items() if "ServeReplica" in n and count > 1]):
            break
        time.sleep(1)
    return extra


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="after the warm-up")
    parser.add_argument("--warm-up-minutes", type=float, default=4)
    parser.add_argument("--samples", type=Path, help="the CSV file for the memory samples")
    args = parser.parse_args()
    path = args.samples or Path(tempfile.mkdtemp(prefix="soak-"), "memory.csv")
    print(f"The memory samples go to {path}", flush=True)
    with LocalRay(num_cpus=4, num_gpus=0) as ray:
        soak = Soak(ray, 60 * args.warm_up_minutes, 60 * args.minutes, path)
        result = asyncio.run(soak.run())
    trends = memory_trend.trends(soak.samples)
    print(memory_trend.table(trends), json.dumps(result, indent=2), sep="\n")
    must_be_none = ("wrong", "lost", "hung", "kv_used_tokens", "left_behind")
    faults = [f"{key}: {result[key]}" for key in must_be_none if result[key]]
    sys.exit("\n".join(faults + memory_trend.faults(trends)) or None)


if __name__ == "__main__":
    main()
