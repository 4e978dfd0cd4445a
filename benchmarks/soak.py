"""Mixed load on a real multi-node Ray while replicas, nodes and the deployment come and go.

    python -m benchmarks.soak [--minutes 10]

A hostile client sends the inputs of `benchmarks.isolation` throughout, and must get no 5xx.
Every other reply is greedy or seeded and is compared with the same request's undisturbed reply.
Exits with 1 if a request was lost, wrong or hung, memory grew, or KV use did not return to zero.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle
from typing import Any

import httpx
import psutil

from benchmarks.isolation import hostile_requests
from serve_app.config import IMPORT_PATH, with_defaults
from serve_app.local.local_ray import LocalRay, free_port
from tests.support.fleet import wait_for

HANG_S = 240
HOSTILE_PAUSE_S = 3
MAX_GROWTH = 0.05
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
# Each at its part of the run. Between a burst and a lull, the policy adds and drains a replica.
EVENTS = (
    (0.05, "burst"),
    (0.17, "kill chat"),
    (0.25, "lull"),
    (0.28, "kill gpt"),
    (0.34, "kill action"),
    (0.38, "kill reranker"),
    (0.44, "lose node"),
    (0.56, "redeploy"),
    (0.68, "burst"),
    (0.76, "freeze chat"),
    (0.82, "lull"),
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
    def __init__(self, ray: LocalRay, seconds: float) -> None:
        self.ray, self.seconds, self.port = ray, seconds, free_port()
        self.http = httpx.AsyncClient(base_url=f"http://127.0.0.1:{self.port}", timeout=None)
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
        ancestors = {p.pid for p in psutil.Process(self.replicas(name)[0]["pid"]).parents()}
        return next((worker for worker in self.workers if worker.pid in ancestors), None)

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
        for route, body in hostile_requests().values():  # what they load once is no leak
            await self.http.post(route, content=body)
        before = memory_bytes()

        self.ends_s = (started_s := time.monotonic()) + self.seconds
        steady = [("chat", 0.5), ("gpt", 1), ("reranker", 0.5), ("action", 0.2)]
        clients = [self.client(*each) for each in steady + [("chat", 0.2, True)] * 8]
        load = asyncio.gather(*clients, self.hostile_client())
        for part, event in EVENTS:
            await asyncio.sleep(started_s + part * self.seconds - time.monotonic())
            print(
                f"{time.monotonic() - started_s:4.0f} s  {event}  {dict(self.counts)}", flush=True
            )
            await asyncio.to_thread(self.disturb, event)
        await load

        await self.settled()
        await asyncio.sleep(5)  # for a drained replica to exit
        plan = await self.settled()
        sizes = [each["replicas"] for each in plan["scalings"] if each["deployment"] == "chat"]
        after = memory_bytes()
        return {
            **{key: self.counts[key] for key in OUTCOMES},
            "resumes": sum(model["load"]["resumes"] for model in plan["models"].values()),
            "scale_downs": sizes.count(1),
            "slowest_s": round(self.slowest_s, 1),
            "kv_used_tokens": sum(m["load"]["kv_used_tokens"] for m in plan["models"].values()),
            "memory_before_gb": round(before.total() / 1e9, 2),
            "memory_after_gb": round(after.total() / 1e9, 2),
            "grown_mb": {name: size // 10**6 for name, size in (after - before).most_common(12)},
        }


def memory_bytes() -> Counter[str]:
    """Of the cluster's processes by their titles, with shared pages counted once."""
    sizes: Counter[str] = Counter()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            title = " ".join(process.cmdline()).strip()
            name = title if title.startswith("ray::") else process.name()
            sizes[name] += process.memory_full_info().pss
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    seconds = 60 * parser.parse_args().minutes
    with LocalRay(num_cpus=4, num_gpus=0) as ray:
        result = asyncio.run(Soak(ray, seconds).run())
    print(json.dumps(result, indent=2))
    grew = result["memory_after_gb"] > result["memory_before_gb"] * (1 + MAX_GROWTH)
    sys.exit(grew or any(result[key] for key in ("wrong", "lost", "hung", "kv_used_tokens")))


if __name__ == "__main__":
    main()
