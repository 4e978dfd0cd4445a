"""The private names of Ray that need no running cluster. `tests/cluster` exercises the others."""

import inspect
import re
from pathlib import Path

import pytest
from ray import serve
from ray.serve._private.common import RunningReplicaInfo
from ray.serve._private.controller import ServeController
from ray.serve.exceptions import RayServeException

import deployments
import serve_app
from serve_app import ray_private


def test_no_other_module_imports_a_private_name_of_ray():
    roots = [Path(package.__path__[0]) for package in (serve_app, deployments)]
    private = re.compile(r"^\s*(from|import) ray\S*\._\w", re.MULTILINE)
    users = {p.name for root in roots for p in root.rglob("*.py") if private.search(p.read_text())}
    assert users == {"ray_private.py", "haproxy_manager.py"}


@pytest.mark.parametrize(
    ("method", "parameters"),
    [
        ("get_serve_instance_details", []),
        ("get_deployment_config", ["deployment_id"]),
        ("get_deployment_status", ["name", "app_name"]),
        ("get_http_config", []),
        ("get_proxies", []),
        ("_all_running_replicas", []),
        ("apply_config", ["config"]),
    ],
)
def test_the_controller_has_the_methods_that_are_called(method, parameters):
    inspect.signature(getattr(ServeController, method)).bind(None, **dict.fromkeys(parameters))


def test_asking_the_controller_starts_no_ray(monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("a Ray was started"))
    with pytest.raises(RayServeException):
        ray_private.http_options()


def test_replicas_have_metadata_and_a_handle_needs_no_check():
    assert "replica_metadata" in RunningReplicaInfo.__dataclass_fields__
    assert "_check_exists" in inspect.signature(serve.get_deployment_handle).parameters


def test_a_version_that_serve_would_overwrite_is_noticed(monkeypatch):
    from ray.serve._private import deploy_utils

    def overwriting(*args, deployment_config, version):
        copy = deployment_config.model_copy(update={"version": version})
        return {"deployment_config_proto_bytes": copy.to_proto_bytes()}

    monkeypatch.setattr(deploy_utils, "get_deploy_args", overwriting)
    with pytest.raises(RuntimeError, match="own version"):
        ray_private.pin_version(serve.deployment(lambda: None), "ours")
