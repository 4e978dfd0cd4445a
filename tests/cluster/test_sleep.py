"""Six models on a real Ray, in memory that holds two of them awake."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import compress

import httpx
import psutil
import pytest

from serve_app.config import with_defaults
from serve_app.local.local_ray import LocalRay, free_port
from tests.support.fleet import document_for, running_fleet, wait_for
from tests.support.models import SMOL

pytestmark = pytest.mark.slow

NAMES = [f"m{number}" for number in range(6)]
MIB = 1 << 20


def complete(http, model, **more):
    body = {"model": model, "prompt": "The sea is", "max_tokens": 6, "temperature": 0}
    answer = http.post("/v1/completions", json=body | {"logprobs": 1} | more)
    return answer.raise_for_status().json()["choices"][0]["logprobs"]["tokens"]


def shifting_load(http, expected):
    """Three models are in demand at a time, and each round moves on."""
    for first in (0, 2, 4):
        wanted = [NAMES[(first + offset) % len(NAMES)] for offset in range(3)] * 2
        random.Random(first).shuffle(wanted)
        with ThreadPoolExecutor(len(wanted)) as clients:
            assert list(clients.map(lambda name: complete(http, name), wanted)) == [expected] * 6


@contextmanager
def sampling(read):
    samples, stop = [], threading.Event()

    def run():
        while not stop.wait(0.3):
            samples.append(read())

    with ThreadPoolExecutor(1) as thread:
        sampler = thread.submit(run)
        try:
            yield samples
        finally:
            stop.set()
        sampler.result()


def at_one_moment(read):
    """Processes are read in turn, so one pass can count both a sleeper and its successor.

    What each holds in two passes, it held between them.
    """
    return list(map(min, read(), read()))


def statuses(http):
    return {name: each["status"] for name, each in http.get("/health").json()["models"].items()}


def test_six_models_share_the_ram_of_two():
    chat = {"kind": "chat", "source": SMOL, "max_context": 256, "max_concurrency": 2}
    models = {name: chat | {"sleep_after_s": 6, "memory": "1500MiB"} for name in NAMES}
    budget_bytes = (6 * 700 + 2 * 800 + 50) * MIB  # each keeps 700 MiB for its process
    node = {"cpus": 2, "memory": int(budget_bytes / 0.7)}  # Ray keeps 30% of a declared node
    with running_fleet(models, cluster={"nodes": [node]}) as fleet:
        replicas = [psutil.Process(pid) for name in NAMES for pid in fleet.pids(name)]

        def sizes():
            """Not PSS, which moves when another program maps the same libraries."""
            return [each.memory_info().rss for each in replicas]

        wait_for(lambda: set(statuses(fleet.http).values()) == {"asleep"})
        assert fleet.http.get("/health").status_code == 200
        assert fleet.http.get("/models/m0/health").status_code == 200
        asleep_bytes = sum(sizes())

        expected = complete(fleet.http, "m0")
        assert "".join(expected).strip()
        weights_bytes = sum(sizes()) - asleep_bytes
        assert weights_bytes > 250 * MIB
        with sampling(lambda: sum(at_one_moment(sizes))) as totals:
            shifting_load(fleet.http, expected)
        assert max(totals) < min(budget_bytes, asleep_bytes + 2.8 * weights_bytes)

        assert [pid for name in NAMES for pid in fleet.pids(name)] == [p.pid for p in replicas]

        def planned():
            return fleet.http.get("/plan").json()["models"].values()

        wait_for(lambda: all(model.get("wake_s") for model in planned()))  # replicas report later
        assert [model["load"]["errors"] for model in planned()] == [0] * 6


def test_six_models_share_two_gpus_on_two_nodes_and_one_is_killed_as_it_wakes():
    """llama.cpp, which loads again at each wake. The GPUs exist only in Ray's books."""
    model = {"kind": "chat", "source": SMOL, "backend": "llama_cpp", "quantization": "q8_0"}
    model |= {"max_context": 256, "max_concurrency": 2, "gpu_fraction": 1, "sleep_after_s": 6}
    model["cpus"] = 1
    port = free_port()
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False)
    document = with_defaults(document_for(dict.fromkeys(NAMES, model)), port)
    document["proxy_location"] = "HeadOnly"
    with LocalRay(num_cpus=4, num_gpus=1) as ray:
        ray.add_node(num_cpus=4, num_gpus=1)
        ray.deploy(document)
        wait_for(lambda: ray.applications().get("fleet", {}).get("status") == "RUNNING", 600)
        deployments = ray.applications()["fleet"]["deployments"]
        replicas = {name: deployments[name]["replicas"][0] for name in NAMES}
        assert len({replica["node_id"] for replica in replicas.values()}) == 2

        def holders():
            """On each node, the replicas that have the weights mapped."""
            held = at_one_moment(lambda: [has_weights(each["pid"]) for each in replicas.values()])
            nodes = [each["node_id"] for each in compress(replicas.values(), held)]
            return max(map(nodes.count, nodes), default=0)

        expected = complete(http, "m0")
        with sampling(holders) as counts:
            shifting_load(http, expected)
        assert max(counts) == 1

        doomed = replicas["m1"]["pid"]
        wait_for(lambda: statuses(http)["m1"] == "asleep")
        with ThreadPoolExecutor(1) as client:
            # Long enough that the kill comes before its end, on a busy machine too.
            answer = client.submit(complete, http, "m1", max_tokens=200, ignore_eos=True)
            while not has_weights(doomed) and not answer.done():
                time.sleep(0.002)
            psutil.Process(doomed).kill()
            assert answer.result()[:6] == expected
        assert [complete(http, name) for name in NAMES] == [expected] * 6
        assert http.get("/plan").json()["models"]["m1"]["load"]["resumes"] == 1


def has_weights(pid):
    with open(f"/proc/{pid}/maps") as maps:  # noqa: PTH123
        return "model.gguf" in maps.read()
