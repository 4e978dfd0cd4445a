"""`fleetserve apply`: send an edited config to a local fleet, and follow it until it is done."""

import secrets
import time
from collections.abc import Callable, Mapping
from typing import Any

import httpx

from serve_app.config import INGRESS, fleet_application
from serve_app.deploying.changes import ModelChange, list_changes
from serve_app.deploying.statuses import is_updating, last_error, load_failure
from serve_app.deploying.table import FleetTable
from serve_app.local.launch_record import LaunchRecord
from serve_app.local.local_ray import dashboard_client, put_config
from serve_app.local.machine import LaunchError

_POLL_S = 1.0


def apply(
    document: dict[str, Any], fleet: LaunchRecord, show: Callable[[Mapping[str, ModelChange]], None]
) -> None:
    """Raises LaunchError if the config or a line of its keys is refused, or a model cannot load."""
    document, deploy_id = fleet.adapt(document), secrets.token_hex(4)
    application = fleet_application(document)
    if application.get("name", "default") != fleet.app_name:
        raise LaunchError(f"another name than '{fleet.app_name}' would replace the whole fleet")
    application["args"]["deploy_id"] = deploy_id
    try:
        with dashboard_client(fleet.dashboard_url, fleet.token_path.read_text()) as dashboard:

            def look() -> dict[str, Any]:
                response = dashboard.get("/api/serve/applications/").raise_for_status()
                return response.json()["applications"][fleet.app_name]

            before = _table_of(look())
            put_config(dashboard, document)
            table = _wait_for_build(look, deploy_id)
            if before:
                show(list_changes(before.plan, table.plan))
            while _is_updating(deployments := look()["deployments"], table):
                time.sleep(_POLL_S)
    except (httpx.HTTPError, OSError, ValueError) as error:
        raise LaunchError(f"the fleet at {fleet.url} has stopped answering: {error}") from None
    causes = {name: load_failure(d["status"], d["message"]) for name, d in deployments.items()}
    failures = [f"{n} cannot load: {why}" for n, why in (causes | table.plan.failed).items() if why]
    if table.keys_error:
        failures.append(f"the config is applied, but {table.keys_error}")
    if failures:
        raise LaunchError("\n".join(failures))


def _wait_for_build(look: Callable[[], dict[str, Any]], deploy_id: str) -> FleetTable:
    while True:
        details = look()
        if details["deployed_app_config"]["args"].get("deploy_id") != deploy_id:
            raise LaunchError("another deploy has taken this one's place")
        if details["status"] == "DEPLOY_FAILED" and not details["deployments"]:
            raise LaunchError(f"the fleet cannot be built: {last_error(details['message'])}")
        if (table := _table_of(details)) and table.deploy_id == deploy_id:
            if table.refusal:
                raise LaunchError(f"the fleet goes on as it was: {table.refusal}")
            return table
        time.sleep(_POLL_S)


def _is_updating(deployments: Mapping[str, Any], table: FleetTable) -> bool:
    for name, deployment in deployments.items():
        versions = {replica["version"] for replica in deployment["replicas"]}
        is_behind = bool(versions - {deployment["target_version"]})
        if name in table.replaced and versions:  # the old replicas may have stopped first
            is_behind |= not deployment["num_running_replicas_at_target_version"]
        if is_updating(deployment["status"], is_behind):
            return True
    return False


def _table_of(details: Mapping[str, Any]) -> FleetTable | None:
    ingress = details["deployments"].get(INGRESS)
    return ingress and FleetTable.model_validate(ingress["deployment_config"]["user_config"])
