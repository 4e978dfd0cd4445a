"""A network namespace for a test, in which every listening socket is its fleet's."""

import functools
import ipaddress
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import grpc
import httpx
import psutil
import pytest

from tests.support.fleet import wait_for

OUTSIDE = "192.0.2.1"
"""The namespace's address beyond loopback. Nothing leads out of the namespace."""

one_network_at_a_time = pytest.mark.xdist_group("own network")
"""Their fleets all listen on port 8000, so a command could take one's record for another's."""

_INSIDE_VARIABLE = "FLEETSERVE_TEST_NETWORK"
_SETUP = f"ip link set lo up && ip address add {OUTSIDE}/32 dev lo"
_UNSHARE = ["unshare", "--map-root-user", "--net", "sh", "-c", f'{_SETUP} && exec "$@"', "sh"]


def in_own_network(test):
    """Runs the test again in a pytest of its own, in a new namespace."""

    @functools.wraps(test)
    def run(**fixtures):
        if _INSIDE_VARIABLE in os.environ:
            return test(**fixtures)
        if sys.platform != "linux" or subprocess.run([*_UNSHARE, "true"]).returncode:
            pytest.skip("this user cannot make a network namespace")
        name = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
        inner = subprocess.run(
            [*_UNSHARE, sys.executable, "-m", "pytest", "-q", "--tb=short", name],
            cwd=Path(__file__).parents[2],
            env=os.environ | {_INSIDE_VARIABLE: "1", "HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
        )
        assert inner.returncode == 0, inner.stdout + inner.stderr

    return one_network_at_a_time(run)


def assert_only_keys_open_ports(folder):
    """Each socket is on loopback, in the private `folder`, or refuses a caller who has no secret.

    Returns the ports that ask for one over HTTP.
    """
    for each in psutil.net_connections("unix"):
        assert not each.laddr or Path(each.laddr).is_relative_to(folder), each
    for each in psutil.net_connections("udp"):
        assert _is_loopback(each) or _is_port_lock(each) or not _stays_open(each), each
    listeners = [c for c in psutil.net_connections("tcp") if c.status == psutil.CONN_LISTEN]
    ports = {each.laddr.port for each in listeners if not _is_loopback(each)}
    assert ports, "a replica's gRPC port is on every interface"
    # A proxy that reloads drops its connections, so each port is asked until it answers.
    answers = {port: wait_for(lambda port=port: _answers(port), 120) for port in ports}
    for port, found in answers.items():
        assert found in ({401}, {grpc.StatusCode.UNAUTHENTICATED}), (port, found)
    return {port for port in ports if answers[port] == {401}}


def children_named(name, parent=None):
    found = []
    for child in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # a grammar's sandbox or a replaced HAProxy ends soon
            if child.name() == name:
                found.append(child)
    return found


def _is_port_lock(connection):
    """The launcher's, which never reads."""
    with suppress(psutil.NoSuchProcess):
        return connection.pid and "up" in psutil.Process(connection.pid).cmdline()


def _stays_open(connection):
    """A look-up of a host's name or of a route opens a UDP socket for an instant."""
    time.sleep(0.5)
    return connection.laddr in [each.laddr for each in psutil.net_connections("udp")]


def _answers(port):
    """The HTTP statuses or the gRPC code for a caller with no secret. Empty if it gives neither."""
    return http_statuses(port) or {_grpc_code(port)} - {grpc.StatusCode.UNAVAILABLE}


def _is_loopback(connection):
    address = ipaddress.ip_address(connection.laddr.ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def http_statuses(port):
    for scheme in ("http", "https"):
        try:
            with httpx.Client(verify=False, trust_env=False, timeout=60) as client:
                urls = (f"{scheme}://{OUTSIDE}:{port}{p}" for p in ("/metrics", "/stats", "/plan"))
                return {client.get(url).status_code for url in urls}
        except httpx.TransportError:
            continue
    return set()


def _grpc_code(port):
    with grpc.insecure_channel(f"{OUTSIDE}:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_unary("/ray.serve.ASGIService/HandleRequest").future(b"", timeout=60)
        return call.code()
