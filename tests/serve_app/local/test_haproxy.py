import os
import signal
import sys
from contextlib import suppress

import httpx
import psutil
import pytest

from serve_app.config import with_defaults
from serve_app.local import haproxy
from tests.support.fleet import Launched, document_for, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Ray has HAProxy on Linux only")


def test_a_local_fleet_has_it_only_on_loopback():
    assert haproxy.obstacle("127.0.0.1") is None
    assert "more ports" in haproxy.obstacle("0.0.0.0")


@pytest.mark.slow
@pytest.mark.skipif(bool(haproxy.obstacle("127.0.0.1")), reason="HAProxy cannot run here")
def test_it_serves_under_a_prefix_and_across_a_redeploy_and_a_crash(tmp_path):
    document = document_for({"action": {"kind": "action", "source": "builtin:sumobot"}})
    document["applications"][0]["route_prefix"] = "/game"
    fleet = Launched(document, tmp_path)

    def acts():
        response = fleet.http.post("/game/query", json={"state": "AngleToEnemy=8.11"})
        return response.is_success and response.json()["action"]

    def acts_again():
        with suppress(httpx.TransportError):  # a request that the ingress had when it died
            return acts()

    try:
        fleet.wait_until_ready()
        assert acts()
        listeners = [
            (process.name(), connection.laddr)
            for process in psutil.Process(fleet.process.pid).children(recursive=True)
            for connection in process.net_connections("tcp4")
            if connection.status == psutil.CONN_LISTEN
        ]
        assert ("haproxy", ("127.0.0.1", fleet.port)) in listeners
        (metrics_port,) = (port for _, (ip, port) in listeners if ip != "127.0.0.1")
        metrics = httpx.get(f"http://127.0.0.1:{metrics_port}/metrics", trust_env=False)
        assert metrics.status_code == 401

        (old,) = fleet.pids("ingress")
        document["applications"][0]["args"]["cors_origins"] = ["http://a.test"]  # a new ingress
        httpx.put(
            f"{fleet.dashboard_url}/api/serve/applications/",
            json=with_defaults(document, fleet.port),
            headers={"Authorization": f"Bearer {fleet.token_path.read_text()}"},
            timeout=60,
            trust_env=False,
        ).raise_for_status()
        answers = []
        wait_for(lambda: answers.append(acts()) or not psutil.pid_exists(old), 300)
        assert all(answers)

        os.kill(wait_for(lambda: fleet.pids("ingress"), 180)[0], signal.SIGKILL)
        assert wait_for(acts_again, 180)
    finally:
        fleet.stop()
