"""A real Ray of several nodes, with GPUs that exist only in its books and tiny CPU models."""

import json
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from serve_app.config import POLICY, with_defaults
from serve_app.local.local_ray import LocalRay, free_port
from tests.support.fleet import document_for, serving_pids, wait_for
from tests.support.models import save_tiny_chat_model

pytestmark = pytest.mark.slow

PATIENCE_S = 400
# Replicas that are merely spare would stay for the whole test: only the sharing can move them.
TIMING = {
    "downscale_delay_s": 3600,
    "downscale_to_zero_delay_s": 10,
    "hold_per_start": 0,
    "settle_s": 8,
}


class Fleet:
    def __init__(self, ray, port):
        self.ray = ray
        self.http = httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE_S, trust_env=False
        )

    def is_healthy(self):
        application = self.ray.applications().get("fleet", {})
        assert application.get("status") != "DEPLOY_FAILED", application
        with suppress(httpx.HTTPError):
            return self.http.get("/health").is_success

    def replicas(self, of=lambda deployment: deployment["replicas"]):
        time.sleep(0.5)  # every poll costs the controller some of the two cores
        deployments = self.ray.applications()["fleet"]["deployments"]
        return {name: len(of(each)) for name, each in deployments.items() if name != "ingress"}

    def wait_for_running(self, **counts):
        wait_for(lambda: self.replicas(serving_pids).items() >= counts.items(), PATIENCE_S)

    def allocations(self):
        """The deployment, node and resources of each live replica, as Ray's core has them."""
        actors = self.ray.dashboard.get("/api/v0/actors", params={"detail": True, "limit": 1000})
        return [
            (actor["class_name"].rpartition(":")[2], actor["node_id"], actor["required_resources"])
            for actor in actors.json()["data"]["result"]["result"]
            if actor["state"] == "ALIVE" and actor["class_name"].startswith("ServeReplica:")
        ]

    def complete(self, model):
        body = {
            "model": model,
            "prompt": "Once upon a time " * 10,
            "max_tokens": 48,
            "temperature": 0,
        }
        return self.http.post("/v1/completions", json=body).raise_for_status().json()

    @contextmanager
    def under_load(self, model, clients=6):
        """Every request must succeed."""
        done, deadline_s = threading.Event(), time.monotonic() + 2 * PATIENCE_S

        def keep_asking():
            while not done.is_set() and time.monotonic() < deadline_s:
                assert self.complete(model)["usage"]["completion_tokens"] > 0

        with ThreadPoolExecutor(clients) as threads:
            askers = [threads.submit(keep_asking) for _ in range(clients)]
            try:
                yield
            finally:
                done.set()
        for asker in askers:
            asker.result()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside-the-checkout")
    model = {
        "kind": "chat",
        "source": str(save_tiny_chat_model(folder / "model")),
        "device": "cpu",
        "gpu_fraction": 0.5,
        "cpus": 0.25,
        "max_concurrency": 2,
    }
    document = document_for({"a": model, "b": model, "sleeper": model | {"replicas": {"min": 0}}})
    document["applications"][0]["autoscaling_policy"] = POLICY | {"policy_kwargs": TIMING}
    port = free_port()
    with chdir(folder), LocalRay(num_cpus=1, num_gpus=0) as ray:
        ray.preload(["transformers:generate"])
        for _ in range(2):
            ray.add_node(num_cpus=2, num_gpus=1)
        ray.deploy(with_defaults(document, port))
        fleet = Fleet(ray, port)
        wait_for(fleet.is_healthy, PATIENCE_S)
        yield fleet


def test_ray_allocates_what_the_plan_says(cluster):
    plan = cluster.http.get("/plan").json()["models"]
    allocated = {name: resources for name, _, resources in cluster.allocations()}
    for name in ("a", "b"):
        assert allocated[name]["GPU"] == plan[name]["num_gpus"] == 0.5
        assert allocated[name]["CPU"] == plan[name]["num_cpus"]
        assert plan[name]["max_replicas"] == 3
    assert "GPU" not in allocated["ingress"]


def test_polling_wakes_nothing(cluster):
    for _ in range(10):
        assert cluster.http.get("/health").json()["models"]["sleeper"]["replicas"] == 0
        assert "sleeper" in cluster.http.get("/v1/models").text
        assert cluster.replicas()["sleeper"] == 0


def test_the_gpus_follow_the_load_with_no_failed_request(cluster):
    with cluster.under_load("b", clients=1), cluster.under_load("a"):
        cluster.wait_for_running(a=3, b=1)
    with cluster.under_load("a", clients=1), cluster.under_load("b"):
        cluster.wait_for_running(a=1, b=3)
    on_each_node = Counter()
    for _, node, resources in cluster.allocations():
        on_each_node[node] += resources.get("GPU", 0)
    assert sorted((+on_each_node).values()) == [1, 1]
    scaling = cluster.http.get("/plan").json()["models"]["a"]["last_scaling"]
    assert "gave a replica to b" in scaling["reason"]


def test_each_turn_of_a_conversation_finds_the_replica_that_cached_it(cluster):
    def usage(messages):
        body = {"model": "b", "messages": messages, "max_tokens": 1}
        return cluster.http.post("/v1/chat/completions", json=body).json()["usage"]

    assert cluster.replicas(serving_pids)["b"] == 3
    for topic in range(12):
        first = [{"role": "user", "content": f"{topic}. Tell me about the sea. " * 8}]
        length = usage(first)["prompt_tokens"]
        later = [{"role": "assistant", "content": "No."}, {"role": "user", "content": "Please."}]
        assert usage(first + later)["prompt_tokens_details"]["cached_tokens"] >= length


def test_a_model_wakes_even_on_a_full_cluster_and_returns_to_zero(cluster):
    with cluster.under_load("b", clients=4):
        cluster.wait_for_running(b=3)
        assert cluster.complete("sleeper")["choices"][0]["text"]
        assert cluster.replicas(serving_pids) == {"a": 1, "b": 2, "sleeper": 1}
    wait_for(lambda: cluster.replicas()["sleeper"] == 0, PATIENCE_S)


def test_the_grafana_dashboard_reads_metrics_that_are_exported(cluster):
    dashboard = (Path(__file__).parents[2] / "cluster" / "grafana.json").read_text()
    wanted = set(re.findall(r"ray_\w+", dashboard))
    too_long = {"model": "a", "prompt": "word " * 2000}
    assert cluster.http.post("/v1/completions", json=too_long).status_code == 400
    discovery = cluster.ray.logs.parent / "prom_metrics_service_discovery.json"

    def missing():
        time.sleep(1)
        targets = [t for group in json.loads(discovery.read_text()) for t in group["targets"]]
        # The dashboard's client carries Ray's token, which these ports ask for too.
        pages = [cluster.ray.dashboard.get(f"http://{t}/metrics").text for t in targets]
        return wanted - set(re.findall(r"^ray_\w+", "\n".join(pages), re.MULTILINE))

    with suppress(AssertionError):
        wait_for(lambda: not missing(), PATIENCE_S / 2)
    assert missing() == set()


# Placement groups go through the same rule as replicas, and need no process each.
RESERVE = """
import ray
from ray.util import placement_group

ray.init()
large = ",".join(n["NodeID"] for n in ray.nodes() if n["Resources"].get("GPU") == 8)
selector = [{"ray.io/node-id": f"in({large})"}]
def reserve(timeout_s):
    return placement_group([{"GPU": 0.18}], bundle_label_selector=selector).wait(timeout_s)
print(sum(reserve(20) for _ in range(80)), reserve(3))
"""


def test_ray_places_five_fractions_of_018_on_a_gpu_as_the_planner_assumes(cluster):
    nodes = [cluster.ray.add_node(num_cpus=0, num_gpus=8) for _ in range(2)]
    placed = subprocess.check_output(
        [sys.executable, "-c", RESERVE], env=cluster.ray.env, text=True
    )
    for node in nodes:
        cluster.ray.remove_node(node, abruptly=True)
    assert placed.split()[-2:] == ["80", "False"]
