"""Where a fleet's store is. By default that is a folder of its own in the user's state home."""

import fcntl
import hashlib
import os
import re
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from deployments.files.folders import private_folder
from serve_app.config import is_store_url

NOT_SHARED = (
    "the fleet has several nodes, and they cannot share a folder. Set args.store to a "
    "postgresql:// URL"
)


@dataclass(frozen=True)
class Location:
    """One of the three is set."""

    folder: Path | None = None
    url: str | None = None
    obstacle: str | None = None  # why the fleet has no store


def locate(store: str | None, is_local: bool, app_name: str, port: int) -> Location:
    """For `args.store`. `is_local` says that the whole fleet was deployed on this node.

    `fleetserve up` always names a folder. Under `serve deploy` there is no config file to know a
    fleet by, so it is known by its name and its port.
    """
    if store and is_store_url(store):
        return Location(url=store)
    if not is_local:
        return Location(obstacle=NOT_SHARED)
    if store:
        return Location(folder=Path(os.path.expanduser(store)).absolute())  # noqa: PTH111
    return Location(folder=_fleet_folder(app_name, f"port {port}") / "store")


def state_home() -> Path:
    return platformdirs.user_state_path()


def claim_fleet_folder(origin: str, app_name: str, port: int, held: ExitStack) -> Path:
    """The folder of a `fleetserve up`, until `held` closes. Raises OSError.

    `origin` is the config's path, or what stands for it, so edits and other ports keep the folder.
    A config that is started while it runs already is another fleet, which is known by its port.
    """
    first = _fleet_folder(app_name, origin)
    second = first.with_name(f"{first.name}-{port}")
    private_folder(first.parent)
    if not second.exists():
        descriptor = os.open(private_folder(first), os.O_RDONLY)
        held.callback(os.close, descriptor)
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return first
    return private_folder(second)


def _fleet_folder(app_name: str, origin: str) -> Path:
    digest = hashlib.sha256(os.fsencode(f"{app_name}\0{origin}")).hexdigest()[:12]
    label = re.sub(r"[^\w-]", "_", app_name, flags=re.ASCII)[:40]
    return state_home() / "fleetserve" / f"{label}-{digest}"
