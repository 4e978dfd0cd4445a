"""A private Ray on this machine that contacts no other host and leaves no process behind."""

import json
import os
import secrets
import shutil
import site
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import httpx
from huggingface_hub import constants as hub

from deployments.files.folders import machine_cache, write_private
from serve_app.config import FAST_PATH, fleet_application
from serve_app.deploying import stop_channel
from serve_app.local import haproxy, worker_stub
from serve_app.local.machine import FOLDER_PREFIX, FOLDERS, end_session, start_session
from serve_app.local.machine import HOST as HOST
from serve_app.local.machine import LaunchError as LaunchError
from serve_app.local.machine import free_port as free_port
from serve_app.store.location import state_home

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
    # Only a worker without a runtime_env can be started ahead, and Serve has none such.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Of each log file. Ray's own limits come to 3 GiB.
    "RAY_ROTATION_MAX_BYTES": str(16 * 2**20),
    "RAY_ROTATION_BACKUP_COUNT": "4",
    # On a busy machine a process is slow, not dead.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "120",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "300",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_agent_register_timeout_ms": "300000",
}
_OBJECT_STORE_BYTES = 256 * 2**20  # requests travel by gRPC, so next to nothing is stored
_START_TIMEOUT_S = 400
_SESSION = "session_local"
_RUN_NODE = """
import json, sys
from serve_app.ray_private import run_node
run_node(*json.loads(sys.argv[1]))
"""


class LocalRay:
    """A context manager. `env` lets `ray` and `serve` commands reach the cluster.

    Workers whose runtime_env is just `env_vars` are forked, which saves them their imports.
    Without `wait`, entering returns while Ray starts. Serve writes its logs to `serve_logs`.
    """

    def __init__(
        self,
        num_cpus: int | None = None,
        num_gpus: int | None = None,
        dashboard_port: int = 0,
        with_haproxy: bool = False,
        env_vars: Mapping[str, str] = FAST_PATH,
        wait: bool = True,
        serve_logs: Path | None = None,
    ) -> None:
        self._head_resources = {"num_cpus": num_cpus, "num_gpus": num_gpus}
        self._env_vars, self._waits = dict(env_vars), wait
        self.keeps_logs = True  # after an error
        self.on_stopped: Callable[[], None] = lambda: None  # while its folder is still there
        self._fork_server: subprocess.Popen[bytes] | None = None
        self._dashboard_port = dashboard_port or free_port()
        self._nodes: list[subprocess.Popen[bytes]] = []
        self.address = f"{HOST}:{free_port()}"
        self.dashboard_url = f"http://{HOST}:{self._dashboard_port}"
        self.folder = Path(tempfile.mkdtemp(prefix=FOLDER_PREFIX, dir=FOLDERS))
        # Ray opens its own folder to every user, so that one lies inside the private one.
        (self.folder / "session_latest").symlink_to(f"ray/{_SESSION}")
        self.logs = self.folder / "session_latest" / "logs"
        (self.folder / "ray" / _SESSION / "logs").mkdir(parents=True)
        if serve_logs:
            (self.logs / "serve").symlink_to(serve_logs)
        self.token_path = self.folder / "token"
        write_private(self.token_path, token := secrets.token_hex(32))
        self.dashboard = dashboard_client(self.dashboard_url, token)
        # Finding this file in its home stops the dashboard from probing cloud metadata addresses.
        write_private(self.folder / "ray_bootstrap_config.yaml", "{}")
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("RAY_AUTH", "RAY_API"))
        }
        proxy = haproxy.environment(with_haproxy, free_port)
        self.env = _user_folders() | _FOR_ONE_MACHINE | proxy | inherited | _LOCAL_ONLY
        self.env |= {
            "HOME": str(self.folder),
            "TMPDIR": str(self.folder),
            "RAY_ADDRESS": self.address,
            "DASHBOARD_METRIC_PORT": str(free_port()),
            "AUTOSCALER_METRIC_PORT": str(free_port()),
            "RAY_AUTH_TOKEN_PATH": str(self.token_path),
            "no_proxy": f"{HOST},localhost,{os.environ.get('no_proxy', '')}",
            stop_channel.SOCKET_VARIABLE: str(self.folder / "stop"),
            worker_stub.SETTINGS_VARIABLE: json.dumps(
                {"socket": str(self.folder / "fork"), "env_vars": self._env_vars}
            ),
        }
        self.ingresses = stop_channel.StopChannel(self.folder / "stop")

    def __enter__(self) -> Self:
        head = {
            "gcs_server_port": int(self.address.rpartition(":")[2]),
            "include_dashboard": True,
            "dashboard_host": HOST,
            "dashboard_port": self._dashboard_port,
            "temp_dir": str(self.folder / "ray"),
            "session_name": _SESSION,
        }
        try:
            self._start_node(head | self._head_resources)
            self._start_fork_server()
            if self._waits:
                self._wait_for_nodes(1)
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, failure: type[BaseException] | None = None, *_: object) -> None:
        while self._nodes:
            self.remove_node(self._nodes[-1])
        if self._fork_server:
            end_session(self._fork_server, abruptly=True)
        self.on_stopped()
        self.dashboard.close()
        self.ingresses.close()
        if not (failure and issubclass(failure, Exception) and self.keeps_logs):
            shutil.rmtree(self.folder, ignore_errors=True)

    def preload(self, modules: Iterable[str]) -> None:
        """Have these imported once, for all the workers that start from now on."""
        assert self._fork_server and self._fork_server.stdin
        with suppress(BrokenPipeError):  # workers then start in Ray's own way
            os.write(self._fork_server.stdin.fileno(), f"{' '.join(modules)}\n".encode())

    def add_node(self, num_cpus: int, num_gpus: int = 0) -> subprocess.Popen[bytes]:
        """Another raylet on this machine. Its GPUs need not exist."""
        expected = self._count_nodes() + 1
        self._start_node({"gcs_address": self.address, "num_cpus": num_cpus, "num_gpus": num_gpus})
        self._wait_for_nodes(expected)
        return self._nodes[-1]

    def remove_node(self, node: subprocess.Popen[bytes], abruptly: bool = False) -> None:
        """End a node and all that it started. `abruptly` is like pulling its plug."""
        end_session(node, abruptly)
        self._nodes.remove(node)

    def deploy(self, document: dict[str, Any]) -> None:
        """Do as `serve deploy`. It returns once Ray has the config, long before the models load."""
        self._wait_for_nodes(1)
        try:
            put_config(self.dashboard, document)
        except LaunchError:
            self._check_running(self._nodes[0])
            raise

    def error_streams(self) -> list[Path]:
        """What its processes wrote to stderr, such as the last words of one that crashed."""
        return [*self.folder.glob("*.log"), *self.logs.glob("worker-*.err")]

    def applications(self) -> dict[str, Any]:
        """Ray Serve's details of each application: its status, deployments and replicas."""
        self._check_running(self._nodes[0])
        response = self.dashboard.get("/api/serve/applications/")
        return response.raise_for_status().json()["applications"]

    def _start_node(self, settings: dict[str, Any]) -> None:
        # Free ports, so that this cluster can run beside another.
        settings |= {f"{name}_port": 0 for name in ("node_manager", "min_worker", "max_worker")}
        # The raylet aborts if an agent takes over 15 s to choose a port, as on a busy machine.
        agents = ("metrics_agent", "metrics_export", "dashboard_agent_listen", "runtime_env_agent")
        settings |= {f"{name}_port": free_port() for name in agents} | {
            "node_ip_address": HOST,
            "object_store_memory": _OBJECT_STORE_BYTES,
            "include_log_monitor": False,  # it only feeds logs to drivers
            "setup_worker_path": worker_stub.__file__,
        }
        command = [sys.executable, "-c", _RUN_NODE, json.dumps([settings, not self._nodes])]
        self._nodes.append(start_session(command, self.env, self.folder / "ray.log"))

    def _start_fork_server(self) -> None:
        with socket.create_server(str(self.folder / "fork"), family=socket.AF_UNIX) as listener:
            self._fork_server = start_session(
                [sys.executable, "-m", "serve_app.local.fork_server", str(listener.fileno())],
                {"OMP_NUM_THREADS": "1"} | self.env | self._env_vars,  # as Ray sets it for a worker
                self.folder / "fork_server.log",
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
            )

    def _wait_for_nodes(self, count: int) -> None:
        deadline_s = time.monotonic() + _START_TIMEOUT_S
        while self._count_nodes() < count:
            self._check_running(self._nodes[-1])
            if time.monotonic() > deadline_s:
                raise LaunchError(f"Ray did not start in {_START_TIMEOUT_S} s. See {self.logs}")
            time.sleep(0.2)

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


def env_vars_of(document: dict[str, Any]) -> dict[str, str]:
    """What a config gives its replicas: they inherit the variables of Serve's controller."""
    controller, application = (
        (options.get("runtime_env") or {}).get("env_vars") or {}
        for options in (document.get("controller_options") or {}, fleet_application(document))
    )
    return controller | application


def dashboard_client(url: str, token: str) -> httpx.Client:
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False)


def put_config(dashboard: httpx.Client, document: dict[str, Any]) -> None:
    """The request that `serve deploy` makes, without that command's seconds of imports."""
    try:
        response = dashboard.put(
            "/api/serve/applications/", json=document, timeout=_START_TIMEOUT_S
        )
    except httpx.HTTPError as error:
        raise LaunchError(f"Ray's dashboard does not answer: {error}") from None
    if response.is_error:
        cause = response.text.strip().rpartition("\n    ")[2]
        raise LaunchError(f"Ray Serve refused the config:\n{cause}")


def _user_folders() -> dict[str, str]:
    """Caches, state and installs that would otherwise be looked for in the private home."""
    folders = {
        "HF_HOME": hub.HF_HOME,
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "XDG_STATE_HOME": str(state_home()),
        "PGPASSFILE": str(Path.home() / ".pgpass"),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    with suppress(OSError):  # Triton's cache is then in the private home, and goes with it
        folders["TRITON_CACHE_DIR"] = str(machine_cache("triton"))
    return folders
