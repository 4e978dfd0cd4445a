import os
import signal
import stat
import sys
from contextlib import suppress

import httpx
import psutil
import pytest

from serve_app.config import with_defaults
from serve_app.local import haproxy
from tests.support.fleet import Launched, document_for, wait_for
from tests.support.network import assert_only_keys_open_ports, children_named, in_own_network

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Ray has HAProxy on Linux only")


def test_a_local_fleet_has_it_only_on_loopback():
    assert haproxy.obstacle("127.0.0.1") is None
    assert "more ports" in haproxy.obstacle("0.0.0.0")
    assert "no TLS" in haproxy.obstacle("127.0.0.1", has_tls=True)


@pytest.mark.slow
@pytest.mark.skipif(bool(haproxy.obstacle("127.0.0.1")), reason="HAProxy cannot run here")
@in_own_network
def test_it_is_private_and_serves_under_a_prefix_across_a_redeploy_and_crashes(tmp_path):
    os.umask(0o022)
    document = document_for({"action": {"kind": "action", "source": "builtin:sumobot"}})
    document["applications"][0]["route_prefix"] = "/game"
    fleet = Launched(document, tmp_path)

    def acts():
        response = fleet.http.post("/game/query", json={"state": "AngleToEnemy=8.11"})
        return response.is_success and response.json()["action"]

    def acts_again():
        with suppress(httpx.TransportError):  # a request that the ingress had when it died
            return acts()

    def listening(process):
        with suppress(psutil.NoSuchProcess):
            return [c.laddr for c in process.net_connections() if c.status == "LISTEN"]

    def front():
        """Not a check of a new config, nor a replaced HAProxy that finishes its requests."""

        def only_listener():
            found = list(filter(listening, children_named("haproxy", fleet.process.pid)))
            return len(found) == 1 and found[0]

        return wait_for(only_listener)

    def statuses_after_killing(*processes):
        statuses = []

        def is_back():
            with suppress(httpx.TransportError):
                statuses.append(fleet.http.get("/game/live").status_code)
                return statuses[-1] == 200

        for process in processes:
            process.kill()
        wait_for(lambda: not any(map(listening, processes)))  # or the dying one might answer
        wait_for(is_back, 180)
        return statuses

    try:
        fleet.wait_until_ready()
        assert acts()
        folder = fleet.token_path.parent
        assert_only_keys_open_ports(folder)
        assert wait_for(lambda: listening(front())) == [("127.0.0.1", fleet.port)]
        private = (folder, fleet.token_path, folder / "launch.json")
        assert [stat.S_IMODE(each.stat().st_mode) for each in private] == [0o700, 0o600, 0o600]

        manager = front().parent()
        assert statuses_after_killing(front()) == [200]
        assert front().parent() == manager  # it did not wait for Serve to replace the manager
        assert statuses_after_killing(manager, front()) == [200]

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
