"""What a running `fleetserve up` leaves in its private folder, for `fleetserve apply` to find."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from serve_app.config import fleet_application, with_defaults
from serve_app.local.local_ray import FOLDER_PREFIX, FOLDERS
from serve_app.local.machine import LaunchError, port_problem

_NAME = "launch.json"


class LaunchRecord(BaseModel):
    config_path: Path | None
    url: str
    app_name: str
    http_options: dict[str, Any]
    dashboard_url: str
    token_path: Path
    env_vars: dict[str, str] = {}  # that the launcher set, whatever the config says

    def save(self) -> None:
        self.token_path.with_name(_NAME).write_text(self.model_dump_json())

    def adapt(self, document: dict[str, Any]) -> dict[str, Any]:
        """A config as this launcher deploys it."""
        document = with_defaults(document) | {"http_options": self.http_options}
        application = fleet_application(document)
        application["args"].setdefault("dashboard_url", self.dashboard_url)
        for options in (application, document["controller_options"]):
            options["runtime_env"]["env_vars"] |= self.env_vars
        return document


def find_launch(config_path: Path, config_port: int, port: int | None) -> LaunchRecord:
    """The fleet on `port`. Without that, the one started from this config, or on its port."""
    records = []
    for path in sorted(FOLDERS.glob(f"{FOLDER_PREFIX}*/{_NAME}"), key=_modified_at, reverse=True):
        with suppress(OSError, ValidationError):
            record = LaunchRecord.model_validate_json(path.read_text())
            is_listening = port_problem(record.http_options["host"], record.http_options["port"])
            if path.stat().st_uid == os.getuid() and is_listening:
                records.append(record)
    on_port = [r for r in records if r.http_options["port"] == (port or config_port)]
    from_config = [r for r in records if r.config_path == config_path and not port]
    if len({record.url for record in from_config}) > 1:
        raise LaunchError(f"several fleets were started from {config_path}: choose one with --port")
    if found := from_config or on_port:
        return found[0]
    raise LaunchError(
        f"no `fleetserve up` of yours runs on port {port or config_port}. Name its port with "
        "--port, or change a cluster with `serve deploy`"
    )


def _modified_at(path: Path) -> float:
    """A launcher that was killed leaves its record behind."""
    with suppress(OSError):
        return path.stat().st_mtime
    return 0
