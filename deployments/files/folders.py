"""Folders and files that only their owner can enter, from the moment they are made.

The caches hold copies of weights and libraries that are loaded as code, so one that another user
made beforehand is never used.
"""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants as hub


def model_cache(*parts: str) -> Path:
    """A folder for what is derived from a model. Nodes may share it. Raises OSError."""
    return _cache(os.environ.get("HF_ASSETS_CACHE") or hub.HF_ASSETS_CACHE, parts)


def machine_cache(*parts: str) -> Path:
    """A folder for what holds on this machine alone. Raises OSError."""
    return _cache(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", parts)


def private_folder(path: Path) -> Path:
    """Make it, or close it to others. Raises PermissionError if it is another user's."""
    path.mkdir(0o700, parents=True, exist_ok=True)
    check_owner(path)
    if path.stat().st_mode & 0o077:
        with suppress(OSError):  # it is root's, or mounted read-only
            path.chmod(0o700)
    return path


def check_owner(path: Path) -> None:
    """Raises PermissionError unless this user or root made it, and what it links to."""
    strangers = {path.lstat().st_uid, path.stat().st_uid} - {os.geteuid(), 0}
    if strangers and strangers != {_owner_of_new_files(path.parent)}:
        raise PermissionError(f"{path} belongs to another user")


def write_private(path: Path, text: str) -> None:
    with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)


def _cache(home: Path | str, parts: tuple[str, ...]) -> Path:
    home = Path(home).expanduser().resolve()
    try:
        folder = private_folder(home / "fleetserve")
    except PermissionError:  # users share this home, and another was first
        folder = private_folder(home / f"fleetserve-{os.geteuid()}")
    for part in parts:
        folder = private_folder(folder / part)
    return folder


def _owner_of_new_files(folder: Path) -> int | None:
    """A network file system may record another user than the one who writes."""
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
        return os.fstat(file.fileno()).st_uid
    return None
