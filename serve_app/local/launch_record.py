"""What a running `fleetserve up` leaves in its private folder, for other commands to find.

`serve_app.config` is imported late, because `fleetserve status` has no need to wait for it.
"""

import copy
import os
import shutil
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from deployments.files.folders import write_private
from serve_app.local.machine import FOLDER_PREFIX, FOLDERS, LaunchError, port_problem

_NAME = "launch.json"
_CERTIFICATE = "certificate.pem"


class Flags(BaseModel):
    """Of `fleetserve up`. They count over the config, also over one that is applied later."""

    port: int | None = None
    host: str | None = None
    allow_anonymous: bool = False
    log_dir: Path | None = None

    def over(self, document: dict[str, Any]) -> dict[str, Any]:
        from serve_app.config import fleet_application

        document = copy.deepcopy(document)
        address = self.model_dump(include={"host", "port"}, exclude_none=True)
        document["http_options"] = (document.get("http_options") or {}) | address
        if self.allow_anonymous:
            fleet_application(document)["args"]["allow_anonymous"] = True
        return document


class LaunchRecord(BaseModel):
    origin: str  # the path of its config, or what stands for that
    url: str
    app_name: str
    http_options: dict[str, Any]
    dashboard_url: str
    token_path: Path
    flags: Flags = Flags()
    store: Path | None = None  # unless the config names one
    env_vars: dict[str, str] = {}  # that the launcher set, whatever the config says

    def save(self) -> None:
        if certificate := self.http_options.get("ssl_certfile"):  # a renewal replaces the file
            shutil.copy(certificate, self.token_path.with_name(_CERTIFICATE))
        write_private(self.token_path.with_name(_NAME), self.model_dump_json())

    def tls_context(self) -> ssl.SSLContext:
        """Trusts this fleet's own certificate alone, whatever host name it was made for."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if certificate := self.http_options.get("ssl_certfile"):
            for path in (self.token_path.with_name(_CERTIFICATE), certificate):
                with suppress(OSError):
                    context.load_verify_locations(path)
        return context

    def adapt(self, document: dict[str, Any]) -> dict[str, Any]:
        """A config as this launcher deploys it. Raises LaunchError if it needs a restart."""
        from serve_app.config import fleet_application, with_defaults

        document = self.flags.over(document)
        self._refuse_other_access(document["http_options"])
        document = with_defaults(document) | {"http_options": self.http_options}
        application = fleet_application(document)
        application["args"].setdefault("dashboard_url", self.dashboard_url)
        if self.store:
            application["args"].setdefault("store", str(self.store))
        for options in (application, document["controller_options"]):
            options["runtime_env"]["env_vars"] |= self.env_vars
        return document

    def _refuse_other_access(self, http_options: dict[str, Any]) -> None:
        """Serve would ignore the edit, and leave open what it was meant to close."""
        for key in ("host", "ssl_certfile", "ssl_keyfile"):
            if http_options.get(key) not in (None, self.http_options.get(key)):
                raise LaunchError(
                    f"http_options.{key} cannot change while the fleet runs: stop it, and run "
                    "`fleetserve up` again"
                )


def find_launch(config_path: Path, config_port: int, port: int | None) -> LaunchRecord:
    """The fleet on `port`. Without that, the one started from this config, or on its port."""
    records = running_launches()
    on_port = [r for r in records if r.http_options["port"] == (port or config_port)]
    from_config = [r for r in records if r.origin == str(config_path) and not port]
    if len({record.url for record in from_config}) > 1:
        raise LaunchError(f"several fleets were started from {config_path}: choose one with --port")
    if found := from_config or on_port:
        return found[0]
    raise LaunchError(
        f"no `fleetserve up` of yours runs on port {port or config_port}. Name its port with "
        "--port, or change a cluster with `serve deploy`"
    )


def running_launches() -> list[LaunchRecord]:
    """This user's, the newest first. A launcher that was killed leaves its record behind."""
    found = []
    for folder in FOLDERS.glob(f"{FOLDER_PREFIX}*"):
        with suppress(OSError, ValidationError):
            if folder.lstat().st_uid != os.getuid():  # nothing in it is opened
                continue
            record = LaunchRecord.model_validate_json((folder / _NAME).read_text())
            if port_problem(record.http_options["host"], record.http_options["port"]):
                found.append(((folder / _NAME).stat().st_mtime, record))
    return [record for _, record in sorted(found, key=lambda each: -each[0])]
