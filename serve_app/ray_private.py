"""Every use of a name that Ray does not promise to keep. Each has a test of its own.

The functions import what they use, so that one that breaks takes no other with it.
"""

import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ray

CHANGED = (ImportError, AttributeError, LookupError, TypeError, ValueError, RuntimeError)
"""What a function here may raise once Ray has changed a name that it uses."""

_CONTROLLER_TIMEOUT_S = 30


def run_node(settings: Mapping[str, Any], is_head: bool) -> None:
    """Run a node until one of its processes dies.

    `ray start` cannot join a loopback-only cluster, leave Ray Client out, or choose how workers
    are started.
    """
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    node = Node(RayParams(**settings), head=is_head)
    while not (dead := node.dead_processes()):
        time.sleep(1)
    sys.exit(", ".join(f"{name} exited with {process.returncode}" for name, process in dead))


def replica_pids(app_name: str, state: str) -> list[tuple[str, int]]:
    """The deployment and the process id, or 0, of each replica whose actor is in that state."""
    from ray._private.state import actors

    prefix = f"ServeReplica:{app_name}:"
    return [
        (actor["ActorClassName"].removeprefix(prefix), actor["Pid"])
        for actor in actors(actor_state_name=state).values()
        if actor["ActorClassName"].startswith(prefix)
    ]


def pin_version(deployment: Any, version: str) -> None:
    """Give a deployment a version of its own. Raises if Serve would not keep it.

    Serve assigns one hash of the whole config to every deployment, so that any edit restarts all.
    """
    from ray.serve._private.config import DeploymentConfig
    from ray.serve._private.deploy_utils import get_deploy_args

    class PinnedConfig(DeploymentConfig):
        def __setattr__(self, name: str, value: Any) -> None:
            if name != "version":
                super().__setattr__(name, value)

    fields: dict[str, Any] = dict(deployment._deployment_config, version=version)
    pinned = PinnedConfig.model_construct(**fields)
    sent = get_deploy_args(
        deployment.name, deployment._replica_config, deployment_config=pinned, version="another"
    )
    if DeploymentConfig.from_proto_bytes(sent["deployment_config_proto_bytes"]).version != version:
        raise RuntimeError("Serve replaces a deployment's own version")
    deployment._deployment_config = pinned


def handle_for(deployment: str) -> Any:
    """A handle within this replica's application. It neither blocks nor needs the deployment."""
    from ray import serve

    return serve.get_deployment_handle(deployment, _check_exists=False)


def application_configs() -> dict[str, dict[str, Any]]:
    """The config that was last deployed for each application, even while it is being built."""
    applications = _serve_details()["applications"]
    return {name: each.get("deployed_app_config") or {} for name, each in applications.items()}


def http_options() -> Any:
    """The HTTPOptions that Serve was started with. A later deploy does not change them."""
    return ray.get(_controller().get_http_config.remote(), timeout=_CONTROLLER_TIMEOUT_S)


def has_haproxy() -> bool:
    """Serve keeps a spare Python proxy only behind HAProxy."""
    proxies = ray.get(_controller().get_proxies.remote(), timeout=_CONTROLLER_TIMEOUT_S)
    return any(name.startswith("fallback-") for name in proxies)


def redeploy(app_name: str, deploy_id: str | None, new_deploy_id: str) -> None:
    """Deploy Serve's whole config again with one application's `args.deploy_id` replaced."""
    from ray.serve.schema import ServeDeploySchema

    details = _serve_details()
    configs = {
        name: app.get("deployed_app_config") for name, app in details["applications"].items()
    }
    is_settled = details["applications"][app_name]["deployments"]  # no other build is under way
    if is_settled and (args := configs[app_name]["args"]).get("deploy_id") == deploy_id:
        args["deploy_id"] = new_deploy_id
        config = ServeDeploySchema(
            applications=list(filter(None, configs.values())),
            target_capacity=details.get("target_capacity"),
        )
        ray.get(_controller().apply_config.remote(config), timeout=_CONTROLLER_TIMEOUT_S)


def user_config(app_name: str, deployment: str) -> Any:
    """The `user_config` that a deployment runs with. None if there is no such deployment."""
    from ray.serve._private.common import DeploymentID

    asked = _controller().get_deployment_config.remote(DeploymentID(deployment, app_name))
    config = ray.get(asked, timeout=_CONTROLLER_TIMEOUT_S)
    return config and config.user_config


@dataclass(frozen=True)
class DeploymentState:
    status: str
    message: str
    versions: tuple[str | None, ...]  # that its running replicas report

    @property
    def has_failed(self) -> bool:
        return self.status in ("DEPLOY_FAILED", "UNHEALTHY")


def deployment_states(app_name: str) -> dict[str, DeploymentState]:
    """What really runs. `serve.status()` lists nothing while a build runs, or after it failed."""
    from ray.serve._private.common import DeploymentStatusInfo
    from ray.serve.generated import serve_pb2

    controller = _controller()
    running = ray.get(controller._all_running_replicas.remote(), timeout=_CONTROLLER_TIMEOUT_S)
    replicas = {key.name: found for key, found in running.items() if key.app_name == app_name}
    asked = [controller.get_deployment_status.remote(name, app_name) for name in replicas]
    states = {}
    for name, answer in zip(replicas, ray.get(asked, timeout=_CONTROLLER_TIMEOUT_S), strict=True):
        if answer is not None:
            proto = serve_pb2.DeploymentStatusInfo.FromString(answer)  # type: ignore[attr-defined]
            info = DeploymentStatusInfo.from_proto(proto)
            versions = tuple(each.replica_metadata.get("version") for each in replicas[name])
            states[name] = DeploymentState(info.status.value, info.message, versions)
    return states


def _serve_details() -> dict[str, Any]:
    asked = _controller().get_serve_instance_details.remote()
    return ray.get(asked, timeout=_CONTROLLER_TIMEOUT_S)


def _controller() -> Any:
    from ray.serve.context import _get_global_client
    from ray.serve.exceptions import RayServeException

    if not ray.is_initialized():  # Serve would start a Ray, with its defaults
        raise RayServeException("this process is not connected to Ray")
    client = _get_global_client()
    assert client is not None
    return client._controller
