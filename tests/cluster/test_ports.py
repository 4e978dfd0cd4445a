"""What the shipped configs open under `serve deploy`."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from deployments.protocol.kinds import KINDS
from serve_app.config import FAST_PATH, HAPROXY_VARIABLE, fleet_application
from serve_app.http.fast_path import WITH_HAPROXY
from serve_app.local.local_ray import LocalRay, env_vars_of
from tests.support.certificates import make_certificate
from tests.support.fleet import wait_for
from tests.support.models import fetch
from tests.support.network import (
    assert_only_keys_open_ports,
    children_named,
    http_statuses,
    in_own_network,
)

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
KEY = "sk-5d20f7e91c4f1d9c0b7ae82a66d013"
PATIENCE_S = 400
ON_THE_PATH = ("ServeReplica", "ProxyActor", "HAProxyManager")


def shipped(name):
    """That config, with only the smallest model."""
    document = yaml.safe_load((ROOT / name).read_text())
    args = fleet_application(document)["args"]
    args.pop("cluster", None)
    args["models"] = {"action": {"kind": "action", "source": "builtin:sumobot"}}
    return document


def wait_until_it_acts(ray):
    def acts():
        application = ray.applications().get("fleet", {})
        assert application.get("status") != "DEPLOY_FAILED", application
        with suppress(httpx.TransportError):
            request = {"json": {"state": "AngleToEnemy=8.11"}, "headers": {"X-API-Key": KEY}}
            response = httpx.post("http://127.0.0.1:8000/query", **request, trust_env=False)
            return response.is_success and response.json()["action"]

    wait_for(acts, PATIENCE_S)
    wait_for(lambda: ray.applications()["fleet"]["status"] == "RUNNING", PATIENCE_S)


def assert_all_four_answer():
    with httpx.Client(base_url="http://127.0.0.1:8000", timeout=120, trust_env=False) as http:
        for kind in ("chat", "reranker", "action", "gpt"):
            route, body = KINDS[kind].example
            short = {"max_tokens": 2} if kind == "chat" else {}
            assert http.post(route, json=body | short).status_code == 200, kind


def assert_on_the_fast_path(ray):
    """Its variables come from code, not from the config."""
    haproxy = children_named("haproxy")[0]
    settings = Path(haproxy.cmdline()[haproxy.cmdline().index("-f") + 1]).read_text()
    assert "hard-stop-after 86400s" in settings and "nosplice" in settings
    actors = ray.dashboard.get("/api/v0/actors?detail=1").json()["data"]["result"]["result"]
    served = [each for each in actors if each["class_name"].startswith(ON_THE_PATH)]
    served = [each for each in served if each["state"] == "ALIVE"]
    assert len(served) >= 7  # the models, the ingress and both proxies
    for actor in served:
        variables = psutil.Process(actor["pid"]).environ()
        assert variables.items() >= (FAST_PATH | WITH_HAPROXY).items(), actor["class_name"]


def shut_serve_down(ray):
    """Ray waits for 30 s at most, and a controller that is still stopping would lose a deploy."""
    ray.dashboard.delete("/api/serve/applications/", timeout=PATIENCE_S).raise_for_status()

    def is_down():
        actors = ray.dashboard.get("/api/v0/actors").json()["data"]["result"]["result"]
        states = {each["state"] for each in actors if each["class_name"] == "ServeController"}
        return states == {"DEAD"}

    wait_for(is_down, PATIENCE_S)


@pytest.fixture
def default_models():
    """Fetched beforehand, since the test has no network."""
    application = fleet_application(yaml.safe_load((ROOT / "config.yaml").read_text()))
    for model in application["args"]["models"].values():
        fetch(model["source"])


@pytest.mark.usefixtures("default_models")
@in_own_network
def test_the_root_config_serves_four_models_on_loopback_and_is_refused_with_https(tmp_path):
    os.umask(0o022)
    document = shipped("config.yaml")
    with LocalRay(num_cpus=2, num_gpus=0, env_vars=env_vars_of(document)) as ray:
        document["http_options"] |= make_certificate(tmp_path)
        ray.deploy(document)
        wait_for(lambda: ray.applications()["fleet"]["status"] == "DEPLOY_FAILED", PATIENCE_S)
        assert f'{HAPROXY_VARIABLE} to "0"' in ray.applications()["fleet"]["message"]
        shut_serve_down(ray)

        serve = Path(sys.executable).with_name("serve")
        command = [serve, "deploy", ROOT / "config.yaml", "--address", ray.dashboard_url]
        subprocess.run(command, env=ray.env, check=True)
        wait_until_it_acts(ray)
        assert_all_four_answer()
        assert_on_the_fast_path(ray)
        assert assert_only_keys_open_ports(ray.folder) == set()


@in_own_network
def test_every_port_of_the_cluster_config_needs_a_key_or_the_token(monkeypatch):
    monkeypatch.setenv("FLEETSERVE_API_KEYS", KEY)
    document = shipped("cluster/config.yaml")
    controller = document["controller_options"]["runtime_env"]
    controller["env_vars"]["RAY_SERVE_HAPROXY_METRICS_PORT"] = "9101"
    with LocalRay(num_cpus=2, num_gpus=0, env_vars=env_vars_of(document)) as ray:
        ray.deploy(document)
        wait_until_it_acts(ray)
        ingress, spare_proxy = (
            int(ray.env[f"RAY_SERVE_{name}_HTTP_PORT"])
            for name in ("DIRECT_INGRESS_MIN", "FALLBACK_PROXY")
        )
        ports = {8000, 9101, ingress, spare_proxy}
        for port in ports:  # the spare proxy starts, and learns its routes, in its own time
            wait_for(lambda port=port: http_statuses(port) - {404, 503}, PATIENCE_S)
        assert assert_only_keys_open_ports(ray.folder) == ports

        def has_statistics():  # none while HAProxy reloads
            return "haproxy_backend" in ray.dashboard.get("http://127.0.0.1:9101/metrics").text

        wait_for(has_statistics)
