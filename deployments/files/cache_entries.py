"""What the caches hold, for `fleetserve cache`: downloaded models, and our own derived files.

Other programs share the hub's cache, so a model there is removed only by its name. No link is
followed out of a cache.
"""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub import DeleteCacheStrategy, constants

from deployments.errors import FleetError, LoadError
from deployments.files.artifacts import label_of
from deployments.files.folders import machine_cache, model_cache
from deployments.files.in_use import alone_with
from deployments.files.sources import Source

_REPO_PREFIX = "models--"
_DOOMED = ".removed"


@dataclass(frozen=True)
class Entry:
    """A folder of derived files."""

    folder: Path
    kind: str
    model: str | None = None

    def size_bytes(self) -> int:
        return sum(each.lstat().st_size for each in _files_under(self.folder))

    def is_in_use(self) -> bool:
        with suppress(FileNotFoundError), alone_with(self.folder) as is_alone:
            return not is_alone
        return False

    def remove(self) -> bool:
        """False if it is in use, or being written."""
        with suppress(Timeout), alone_with(self.folder) as is_alone:
            if is_alone:
                self._delete()
                return True
        return False

    def _delete(self) -> None:
        """It is renamed first: the rest of a folder would be taken for a whole entry."""
        doomed = self.folder.with_suffix(_DOOMED)
        builders_lock = self.folder.with_suffix(".lock")
        with FileLock(builders_lock, timeout=0):
            if doomed != self.folder:
                shutil.rmtree(doomed, ignore_errors=True)
                self.folder.rename(doomed)
        shutil.rmtree(doomed)


@dataclass(frozen=True)
class Download(Entry):
    """A repository in the hub's cache, or only some `files` of its snapshots."""

    files: frozenset[Path] = frozenset()

    def size_bytes(self) -> int:
        """With what it shares with other repositories, in the cache's common store."""
        paths = {path.resolve() for path in self.files or _files_under(self.folder)}
        cache = self.folder.parent.resolve()
        return sum(p.stat().st_size for p in paths if p.is_relative_to(cache) and p.is_file())

    def _delete(self) -> None:
        others = {_blob(path) for path in _files_under(self.folder / "snapshots") - self.files}
        blobs = {_blob(path) for path in self.files} - others
        DeleteCacheStrategy(
            expected_freed_size=0,
            blobs=frozenset(blobs & _files_under(self.folder / "blobs")),
            refs=frozenset(),
            repos=frozenset(() if self.files else [self.folder]),
            snapshots=frozenset(),
            files=self.files,
            cache_dir=self.folder.parent,
        ).execute()
        if not self.files and self.folder.exists():  # the client only logs its failures
            raise FleetError(f"cannot remove all of {self.folder}: check its permissions")


def downloaded_entries() -> list[Download]:
    return [
        Download(folder, "download", folder.name.removeprefix(_REPO_PREFIX).replace("--", "/"))
        for folder in _folders_in(Path(constants.HF_HUB_CACHE))
        if folder.name.startswith(_REPO_PREFIX)
    ]


def derived_entries() -> Iterator[Entry]:
    for kind in _folders_in(model_cache()):
        for group in _folders_in(kind):
            if kind.name != "adapters":
                model = group.name.replace("--", "/")
                yield from (Entry(each, kind.name, model) for each in _folders_in(group))
            elif group.name == "linked":  # a replica removes its `copies` itself
                yield from (Entry(each, "adapter links") for each in _folders_in(group))
    for kind in _folders_in(machine_cache()):
        yield from (Entry(each, kind.name) for each in _folders_in(kind))


def entries_of(name: str) -> list[Entry]:
    """A model's download and what is derived from it. Raises FleetError if there is neither."""
    try:
        source = Source().at_hub_id(name)
    except LoadError:
        source = Source(Path(name).expanduser().absolute())
    downloads = [each for each in downloaded_entries() if each.model == source.repo_id]
    found: list[Entry]
    if source.file or source.gguf_type:
        parts = (replace(each, files=_weights_in(each.folder, source)) for each in downloads)
        found = [each for each in parts if each.files]
    else:
        label = label_of(source).replace("--", "/")
        found = [*downloads, *(each for each in derived_entries() if each.model == label)]
    if not found:
        raise FleetError(f"{name} is not in the cache. `fleetserve cache` lists what is")
    return found


def _weights_in(repo: Path, source: Source) -> frozenset[Path]:
    found: set[Path] = set()
    for snapshot in [] if (repo / "snapshots").is_symlink() else _folders_in(repo / "snapshots"):
        names = [str(path.relative_to(snapshot)) for path in _files_under(snapshot)]
        with suppress(LoadError):
            found |= {snapshot / name for name in source.weight_files(names)}
    return frozenset(found)


def _blob(path: Path) -> Path:
    """Where a snapshot's file points, by one link."""
    return Path(os.path.normpath(path.parent / path.readlink())) if path.is_symlink() else path


def _folders_in(folder: Path) -> list[Path]:
    """Not links to folders."""
    with suppress(FileNotFoundError):
        return sorted(each for each in folder.iterdir() if stat.S_ISDIR(each.lstat().st_mode))
    return []


def _files_under(folder: Path) -> set[Path]:
    """Links to files too. It enters no link."""
    if folder.is_symlink():
        return set()
    return {Path(parent, name) for parent, _, names in os.walk(folder) for name in names}
