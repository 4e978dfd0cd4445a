"""A private Ray on this machine that contacts no other host and leaves no process behind."""

import ctypes
import json
import os
import random
import secrets
import shutil
import signal
import site
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import httpx
import psutil
import yaml
from huggingface_hub import constants as hub

from deployments.errors import FleetError
from serve_app.local import haproxy

HOST = "127.0.0.1"
_LOCAL_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # a report is sent even when they are off
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes the node's address loopback
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": HOST,
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_AUTH_MODE": "token",  # replicas listen on every interface, whatever is set
}
_FOR_ONE_MACHINE = {
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
    "RAY_worker_niceness": "0",  # else any other program on a laptop starves the models
    # Ray's housekeeping shares the models' cores, and each wake-up stalls a step.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.33",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "1000",
    "RAY_DASHBOARD_AGENT_CHECK_PARENT_INTERVAL_S": "2",
    "METRICS_RECORD_INTERVAL_S": "30",  # the dashboard's readings of its own processes
    "EVENT_AGENT_REPORT_INTERVAL_SECONDS": "2",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_memory_monitor_refresh_ms": "1000",
    "RAY_task_events_report_interval_ms": "5000",
}
_OBJECT_STORE_BYTES = 256 * 2**20  # requests travel by gRPC, so next to nothing is stored
_START_TIMEOUT_S = 180
_STOP_TIMEOUT_S = 10
_PORTS = range(20000, 31000)
_UNUSED_PORTS = iter(random.SystemRandom().sample(_PORTS, len(_PORTS)))
_PR_SET_PDEATHSIG = 1
# `ray start --address` does not join a loopback-only cluster, so this does as ray.cluster_utils.
_WORKER_NODE = """
import json, signal, sys
from ray._private import node, parameter
node.Node(parameter.RayParams(**json.loads(sys.argv[1])), head=False)
signal.pause()
"""


class LaunchError(FleetError):
    """The local cluster or the fleet on it did not start."""


class LocalRay:
    """A context manager. `env` lets `ray` and `serve` commands reach the cluster."""

    def __init__(
        self,
        num_cpus: int | None = None,
        num_gpus: int | None = None,
        dashboard_port: int = 0,
        with_haproxy: bool = False,
    ) -> None:
        self._head_resources = {"num-cpus": num_cpus, "num-gpus": num_gpus}
        self._dashboard_port = dashboard_port or free_port()
        self._nodes: list[subprocess.Popen[bytes]] = []
        self.address = f"{HOST}:{free_port()}"
        self.dashboard_url = f"http://{HOST}:{self._dashboard_port}"
        # Not under TMPDIR, which can be too long for the socket paths that Ray puts in it.
        self.folder = Path(tempfile.mkdtemp(prefix="fleetserve-", dir="/tmp"))
        self.logs = self.folder / "session_latest" / "logs"
        self.token_path = self.folder / "token"
        self.token_path.write_text(token := secrets.token_hex(32))
        self.dashboard = httpx.Client(
            base_url=self.dashboard_url,
            headers={"Authorization": f"Bearer {token}"},
            timeout=60,
            trust_env=False,
        )
        # Finding this file in its home stops the dashboard from probing cloud metadata addresses.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("RAY_AUTH", "RAY_API"))
        }
        proxy = haproxy.environment(self.folder, free_port) if with_haproxy else {}
        self.env = _user_folders() | _FOR_ONE_MACHINE | proxy | inherited | _LOCAL_ONLY
        self.env |= {
            "HOME": str(self.folder),
            "RAY_ADDRESS": self.address,
            "DASHBOARD_METRIC_PORT": str(free_port()),
            "AUTOSCALER_METRIC_PORT": str(free_port()),
            "RAY_AUTH_TOKEN_PATH": str(self.token_path),
            "no_proxy": f"{HOST},localhost,{os.environ.get('no_proxy', '')}",
        }

    def __enter__(self) -> Self:
        flags = {
            "node-ip-address": HOST,
            "port": self.address.rpartition(":")[2],
            "dashboard-host": HOST,
            "dashboard-port": self._dashboard_port,
            "temp-dir": self.folder,
            "object-store-memory": _OBJECT_STORE_BYTES,
            "include-log-monitor": "false",  # it only feeds logs to drivers
            # Free ports, so that this cluster can run beside another.
            "ray-client-server-port": free_port(),
            "dashboard-agent-listen-port": 0,
            "min-worker-port": 0,
            "max-worker-port": 0,
            **self._head_resources,
        }
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"]
        try:
            self._spawn(command + [f"--{k}={v}" for k, v in flags.items() if v is not None])
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, failure: type[BaseException] | None = None, *_: object) -> None:
        while self._nodes:
            self.remove_node(self._nodes[-1])
        self.dashboard.close()
        if failure is None or not issubclass(failure, Exception):  # else its logs are wanted
            shutil.rmtree(self.folder, ignore_errors=True)

    def add_node(self, num_cpus: int, num_gpus: int = 0) -> subprocess.Popen[bytes]:
        """Another raylet on this machine. Its GPUs need not exist."""
        settings = {
            "gcs_address": self.address,
            "node_ip_address": HOST,
            "num_cpus": num_cpus,
            "num_gpus": num_gpus,
            "object_store_memory": _OBJECT_STORE_BYTES,
            "include_log_monitor": False,
        }
        ports = ("node_manager", "min_worker", "max_worker", "dashboard_agent_listen")
        settings |= {f"{name}_port": 0 for name in ports}
        return self._spawn([sys.executable, "-c", _WORKER_NODE, json.dumps(settings)])

    def remove_node(self, node: subprocess.Popen[bytes], abruptly: bool = False) -> None:
        """End a node and all that it started. `abruptly` is like pulling its plug."""
        processes = _family(node.pid)
        if not abruptly:
            node.terminate()
            with suppress(subprocess.TimeoutExpired):
                node.wait(_STOP_TIMEOUT_S)
        processes |= _family(node.pid)
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        node.wait()
        deadline_s = time.monotonic() + _STOP_TIMEOUT_S
        while any(map(_is_running, processes)) and time.monotonic() < deadline_s:
            time.sleep(0.05)
        self._nodes.remove(node)

    def deploy(self, document: dict[str, Any]) -> None:
        """Run `serve deploy`. It returns once Ray has the config, long before the models load."""
        path = self.folder / "config.yaml"
        path.write_text(yaml.safe_dump(document, sort_keys=False))
        command = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()", "deploy"]
        command += [str(path), "--address", self.dashboard_url]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True)
        if done.returncode:
            self._check_running(self._nodes[0])
            last_block = done.stderr.strip().rpartition("\n    ")[2].partition("\n")[2]
            raise LaunchError(f"`serve deploy` failed:\n{last_block or done.stderr}")

    def applications(self) -> dict[str, Any]:
        """Ray Serve's details of each application: its status, deployments and replicas."""
        self._check_running(self._nodes[0])
        response = self.dashboard.get("/api/serve/applications/")
        return response.raise_for_status().json()["applications"]

    def _spawn(self, command: list[str]) -> subprocess.Popen[bytes]:
        expected = self._count_nodes() + 1 if self._nodes else 1
        with (self.folder / "ray.log").open("ab") as log:
            node = subprocess.Popen(
                command,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C reaches only us, and its processes can be found
                preexec_fn=_end_with_parent if sys.platform == "linux" else None,
            )
        self._nodes.append(node)
        deadline_s = time.monotonic() + _START_TIMEOUT_S
        while self._count_nodes() < expected:
            self._check_running(node)
            if time.monotonic() > deadline_s:
                raise LaunchError(f"Ray did not start in {_START_TIMEOUT_S} s. See {self.logs}")
            time.sleep(0.2)
        return node

    def _count_nodes(self) -> int:
        """Dead ones too, so the count only grows."""
        try:
            return self.dashboard.get("/api/v0/nodes").json()["data"]["result"]["total"]
        except (httpx.HTTPError, ValueError, KeyError, TypeError):
            return 0

    def _check_running(self, node: subprocess.Popen[bytes]) -> None:
        if node.poll() is not None:
            tail = (self.folder / "ray.log").read_text(errors="replace").splitlines()[-12:]
            raise LaunchError("\n".join([f"Ray has exited. Its logs are in {self.logs}", *tail]))


def free_port() -> int:
    """Not one that the system picks: it could give that to any of Ray's sockets meanwhile."""
    for port in _UNUSED_PORTS:
        if port_problem(HOST, port) is None:
            return port
    raise LaunchError(f"no port is free from {_PORTS.start} to {_PORTS.stop}")


def port_problem(host: str, port: int) -> str | None:
    """Why nothing can listen there, if so."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        return os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
    return None


def _user_folders() -> dict[str, str]:
    """Caches and installs that would otherwise be looked for in the private home."""
    return {
        "HF_HOME": hub.HF_HOME,
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),
        "PYTHONUSERBASE": site.getuserbase(),
    }


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _family(pid: int) -> set[psutil.Process]:
    """The processes in the session that `pid` leads, orphans too, and their descendants."""
    family = set()
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if process not in family and os.getsid(process.pid) == pid:
                family |= {process, *process.children(recursive=True)}
    return family


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
