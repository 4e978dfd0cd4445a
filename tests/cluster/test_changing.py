"""Each kind of edit, by plain `serve deploy`, on a real Ray of several nodes under traffic.

The tests run in order, each on the fleet that the one before left. Together they also guard the
private names in `ray_private` that need a running Serve.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager, suppress
from itertools import count

import httpx
import pytest
import yaml
from typer.testing import CliRunner

from serve_app.cli import app
from serve_app.config import with_defaults
from serve_app.local.local_ray import LocalRay, free_port
from tests.support.fleet import document_for, serving_pids, wait_for
from tests.support.mock_hub import running_hub
from tests.support.models import save_tiny_chat_model

pytestmark = pytest.mark.slow

PATIENCE_S = 300
SERVE = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()"]


class Fleet:
    def __init__(self, ray, folder):
        self.ray, self.folder, self.port = ray, folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE_S, trust_env=False)
        self.models, self.args, self.asked, self.answers = {}, {}, [], []
        self.is_done, self.asking, self._ids = threading.Event(), threading.Lock(), count()

    def model(self, source="one", **more):
        source = str(self.folder / source)
        return {"kind": "chat", "source": source, "device": "cpu", "gpu_fraction": 0.25} | more

    def write(self, models, **args):
        path = self.folder / "config.yaml"
        document = with_defaults(document_for(models, **self.args | args), self.port)
        path.write_text(yaml.safe_dump(document, sort_keys=False))
        return path

    def send(self, path):
        command = [*SERVE, "deploy", path, "--address", self.ray.dashboard_url]
        subprocess.run(command, env=self.ray.env, check=True, capture_output=True)

    def deploy(self, **edits):
        """None removes a model. Returns `/plan` once nothing is changing any more."""
        self.models = {name: model for name, model in (self.models | edits).items() if model}
        return self.follow(self.models)

    def follow(self, models):
        deploy_id = str(next(self._ids))
        self.send(self.write(models, deploy_id=deploy_id))

        def settled():
            time.sleep(0.5)
            with suppress(httpx.HTTPError):
                plan = self.http.get("/plan").raise_for_status().json()
                is_updating = any(model.get("updating") for model in plan["models"].values())
                return plan["deploy_id"] == deploy_id and not is_updating and plan

        return wait_for(settled, PATIENCE_S)

    def changes(self, **edits):
        path = self.write(self.models | edits)
        result = CliRunner().invoke(app, ["plan", str(path), "--against", self.url, "--json"])
        return json.loads(result.stdout)["changes"]

    def pids(self):
        deployments = self.ray.applications()["fleet"]["deployments"]
        return {name: set(serving_pids(each)) for name, each in deployments.items()}

    def log_of(self, model):
        return "".join(p.read_text() for p in self.ray.logs.glob(f"serve/replica_fleet_{model}_*"))

    def complete(self, model, **more):
        body = {"model": model, "prompt": "Once upon a time", "max_tokens": 8} | more
        return self.http.post("/v1/completions", json=body)

    def keep_asking(self):
        deadline_s = time.monotonic() + 3 * PATIENCE_S
        while not self.is_done.wait(0.2) and time.monotonic() < deadline_s:
            with self.asking:
                responses = [*map(self.complete, self.asked), self.http.get("/ready")]
            self.answers += [(each.status_code, each.text) for each in responses]


@pytest.fixture(scope="module")
def mock_hub():
    with running_hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def running(tmp_path_factory, mock_hub):
    folder = tmp_path_factory.mktemp("changing")
    save_tiny_chat_model(folder / "one")
    save_tiny_chat_model(folder / "two", "qwen2")
    # The plan reads only its headers, so this one fails in the replica.
    (shutil.copytree(folder / "one", folder / "broken") / "tokenizer.json").write_text("{")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_KUBERAY_IN_USE", "1")
        patch.setenv("HF_ENDPOINT", mock_hub.url)
        patch.setenv("HF_HUB_CACHE", str(folder / "hub"))
        patch.delenv("HF_HUB_OFFLINE", raising=False)
        ray = LocalRay(num_cpus=1, num_gpus=0)
    with chdir(folder), ray, ThreadPoolExecutor(1) as thread:
        ray.preload(["transformers:generate"])
        for _ in range(2):
            ray.add_node(num_cpus=2, num_gpus=1)
        fleet = Fleet(ray, folder)
        fleet.deploy(a=fleet.model(), b=fleet.model())
        fleet.asked, fleet.traffic = ["a", "b"], thread.submit(fleet.keep_asking)
        yield fleet
        fleet.is_done.set()


@pytest.fixture
def fleet(running):
    """Whatever a test does, `b` and the ingress keep their processes, and no request fails."""
    before, running.answers = running.pids(), []
    yield running
    after = running.pids()
    assert all(before[name] and before[name] <= after[name] for name in ("b", "ingress"))
    assert not running.traffic.done(), running.traffic.result()
    assert running.answers and [each for each in running.answers if each[0] != 200] == []


def test_a_model_is_added(fleet):
    before = fleet.pids()
    actions = {name: each["action"] for name, each in fleet.changes(c=fleet.model("two")).items()}
    assert actions == {"a": "stay", "b": "stay", "c": "start"}
    assert fleet.deploy(c=fleet.model("two"))["models"]["c"]["status"] == "healthy"
    assert fleet.pids().items() > before.items()
    fleet.asked.append("c")


def test_settings_change_in_place(fleet):
    before = fleet.pids()
    settings = {"replicas": {"min": 2, "max": 2}, "priority": 3, "latency_target_ms": 60_000}
    settings |= {"max_queue": 7, "deadline_ms": 200_000, "aliases": ["gpt-4o"]}
    settings |= {"sampling": {"temperature": 0}, "max_output_tokens": 5}
    fleet.args["allowed_hosts"] = ["fleet.example"]
    entry = fleet.deploy(a=fleet.model(**settings))["models"]["a"]
    assert (entry["replicas"], entry["priority"], entry["latency_target_ms"]) == (2, 3, 60_000)
    assert all(pids <= fleet.pids()[name] for name, pids in before.items())
    assert fleet.http.get("/live", headers={"Host": "fleet.example"}).status_code == 200
    replies = [fleet.complete("gpt-4o").json() for _ in range(6)]
    assert len({reply["choices"][0]["text"] for reply in replies}) == 1
    assert replies[0]["usage"]["completion_tokens"] == 5


def test_a_version_that_cannot_load_leaves_the_old_one_serving(fleet):
    before = fleet.pids()
    fleet.deploy(c=fleet.model("broken"))
    health = fleet.http.get("/health")
    assert health.status_code == 200 and health.json()["models"]["c"]["update_error"]
    assert fleet.http.get("/models/c/").json()["model"] == "two"
    assert fleet.pids() == before


def test_a_new_source_replaces_only_that_model(fleet):
    before, text = fleet.pids(), fleet.complete("c", temperature=0).json()["choices"]
    assert "until the new one is warm" in fleet.changes(c=fleet.model())["c"]["detail"]
    assert "stops first" in fleet.changes(c=fleet.model(gpu_fraction=1))["c"]["detail"]
    assert "update_error" not in fleet.deploy(c=fleet.model())["models"]["c"]
    after = fleet.pids()
    assert before.pop("c").isdisjoint(after.pop("c")) and before == after
    assert fleet.complete("c", temperature=0).json()["choices"] != text
    assert fleet.http.get("/models/c/").json()["model"] == "one"


def test_a_model_is_removed(fleet):
    with fleet.asking:
        fleet.asked.remove("c")
    before = fleet.pids()
    assert list(fleet.deploy(c=None, z=fleet.model(replicas={"min": 0}))["models"]) == [
        "a",
        "b",
        "z",
    ]
    assert fleet.complete("c").status_code == 404
    assert fleet.pids()["a"] == before["a"] and "c" not in fleet.pids()


def test_after_a_refused_config_the_fleet_serves_and_scales(fleet):
    fleet.follow(fleet.models | {"a": fleet.model(temprature=0)})
    health = fleet.http.get("/health")
    assert health.status_code == 200 and "temprature" in health.json()["deploy_error"]
    assert "temprature" in CliRunner().invoke(app, ["status", fleet.url]).stdout
    assert fleet.pids()["z"] == set() and fleet.complete("z").status_code == 200


def test_health_is_true_after_a_build_that_fails_outside_fleetserve(fleet):
    path = fleet.write(fleet.models)
    path.write_text(path.read_text().replace("graph:build", "graph:biuld"))
    fleet.send(path)
    wait_for(
        lambda: "biuld" in fleet.http.get("/health").json().get("deploy_error", ""), PATIENCE_S
    )
    health = fleet.http.get("/health")
    assert (health.status_code, health.json()["models"]["a"]["replicas"]) == (200, 2)
    assert "deploy_error" not in fleet.deploy()


def test_weights_that_were_replaced_are_served_only_after_a_deploy(fleet):
    folder = shutil.copytree(fleet.folder / "one", fleet.folder / "local")
    fleet.deploy(e=fleet.model("local"))
    before = fleet.complete("e", temperature=0).json()["choices"]
    retrained = save_tiny_chat_model(fleet.folder / "retrained", initializer_range=1.0)
    (retrained / "model.safetensors").replace(folder / "model.safetensors")
    assert fleet.complete("e", temperature=0).json()["choices"] == before
    os.kill(fleet.pids()["e"].pop(), signal.SIGKILL)

    def error():
        time.sleep(0.5)
        return fleet.http.get("/health").json()["models"]["e"].get("error")

    assert "has changed since the deploy" in wait_for(error, PATIENCE_S)
    assert "has changed since the deploy" in fleet.log_of("e")
    fleet.deploy()
    wait_for(lambda: not error(), PATIENCE_S)
    assert fleet.complete("e", temperature=0).json()["choices"] != before
    fleet.deploy(e=None)


def test_under_kuberay_a_model_outlasts_an_outage_and_its_log_says_so(fleet, mock_hub):
    mock_hub.push_folder("org/repo", fleet.folder / "one")
    mock_hub.fault = lambda _, path: 520 if "/tree/" in path else None  # only a download lists
    model = fleet.model() | {"source": "org/repo", "load_retries": 0}
    with ThreadPoolExecutor(1) as thread:
        deploying = thread.submit(fleet.deploy, f=model)
        try:  # Ray would have given up after two attempts
            wait_for(lambda: fleet.log_of("f").count("Waiting for the hub") >= 2, PATIENCE_S)
        finally:
            mock_hub.fault = lambda *_: None
    assert deploying.result()["models"]["f"]["status"] == "healthy"
    assert fleet.complete("f").status_code == 200
    fleet.deploy(f=None)


def test_under_kuberay_a_model_that_cannot_load_leaves_the_application_running(fleet):
    fleet.send(fleet.write(fleet.models | {"d": fleet.model("broken")}))

    def is_running_without_it():
        time.sleep(0.5)
        application = fleet.ray.applications()["fleet"]
        is_left_out = application["deployed_app_config"]["args"].get("deploy_id") == "left out: d"
        return is_left_out and application["status"] == "RUNNING"

    wait_for(is_running_without_it, PATIENCE_S)

    def is_reported():  # /health answers from its last reading, which may predate that deploy
        model = fleet.http.get("/health").json()["models"]["d"]
        return model["status"] == "failed" and model["error"]

    wait_for(is_reported)


def test_the_fleets_periodic_calls_leave_no_records_in_rays_gcs(running):
    listed = running.ray.dashboard.get("/api/v0/tasks").json()["data"]["result"]["result"]
    assert [task["name"] for task in listed if "StatsActor" in task["name"]] == []


def test_a_stopping_fleet_refuses_new_requests_and_gives_open_streams_a_last_frame(running):
    running.is_done.set()
    running.traffic.result()
    replicas = running.pids()["b"]
    body = {"model": "b", "prompt": ["Once"] * 16, "n": 4, "max_tokens": 400, "ignore_eos": True}
    with running.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as stream:
        lines = stream.iter_lines()
        assert "choices" in next(lines)
        with paused(replicas):  # or a fast replica could finish the stream first
            running.ray.ingresses.drain(0)
            wait_for(lambda: running.http.get("/ready").status_code == 503)
            assert running.complete("b").status_code == 503
            running.ray.ingresses.abort(0)
            assert "the server is stopping" in "".join(list(lines)[-4:])


@contextmanager
def paused(pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            with suppress(ProcessLookupError):  # a replica that is frozen for long is replaced
                os.kill(pid, signal.SIGCONT)
