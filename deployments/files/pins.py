"""Holds every replica of a model to the files that were deployed.

A hub model is pinned to its commit, so a branch that moves changes nothing. A local model cannot be
fetched again, so its files are compared with their fingerprints, and refused if they differ.
"""

import hashlib
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from deployments.errors import LoadError
from deployments.files.hub import with_retries
from deployments.files.sources import Source
from deployments.protocol.specs import BaseSpec

Spec = TypeVar("Spec", bound=BaseSpec)

# A larger file is read in samples, so that a deploy takes no longer for a large model.
WHOLE_FILE_BYTES = 32 << 20
_SAMPLES, _SAMPLE_BYTES = 1024, 4096
_REMEDY = "To serve the new files, run `fleetserve apply` or deploy with a new `args.deploy_id`"


@dataclass(frozen=True)
class Fingerprint:
    content: str
    size_bytes: int
    mtime_ns: int


@dataclass(frozen=True)
class Pin:
    commit: str | None = None
    base_commit: str | None = None  # of an adapter's base model
    files: dict[str, Fingerprint] = field(default_factory=dict)  # the local ones, by name
    machine: str = ""  # a digest of the name of the host that read them

    @classmethod
    def of(cls, spec: BaseSpec) -> "Pin":
        """What the spec's source holds now. Raises LoadError."""
        commit = Source.of(spec).commit()
        source = Source.of(spec.at_commits(commit, spec.base_commit))
        base = source.base(source.list_files())
        base_commit = base.commit() if base else None
        with _explaining_errors(spec):
            files = {name: _fingerprint(path) for name, path in _files_of(source, base).items()}
        return cls(commit, base_commit, files, _machine() if files else "")

    def apply(self, spec: Spec) -> Spec:
        return spec.at_commits(self.commit, self.base_commit)

    @contextmanager
    def checking(self, spec: BaseSpec) -> Iterator[None]:
        """Around a load. Raises LoadError if the files differ before it, or change during it."""
        if not self.files:
            yield
            return
        with _explaining_errors(spec):
            before = _stamps(paths := _local_files(spec))
            for name in sorted({*paths, *self.files}):
                if name not in paths or not self._matches(name, paths[name]):
                    how = "is gone" if name not in paths else "has changed"
                    raise LoadError(f"{name} of {spec.source} {how} since the deploy. {_REMEDY}")
        yield
        with _explaining_errors(spec):
            if _stamps(_local_files(spec)) != before:
                raise LoadError(f"{spec.source} changed while it was loading. {_REMEDY}")

    def _matches(self, name: str, path: Path) -> bool:
        deployed, found = self.files.get(name), _fingerprint(path)
        if deployed is None or deployed.content != found.content:
            return False
        # Samples can miss a small edit, so the time counts too, except on another node's copy.
        is_sampled = found.size_bytes > WHOLE_FILE_BYTES
        return found == deployed or not is_sampled or self.machine != _machine()


class MappedFiles:
    """A loaded model's local files that this process has mapped.

    Writing into one changes the weights in memory. Renaming another over it does not.
    """

    def __init__(self, spec: BaseSpec) -> None:
        self._stats: dict[Path, os.stat_result] = {}
        with suppress(OSError):  # not Linux
            maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
            paths = (path.resolve() for path in _local_files(spec).values())
            self._stats = {path: path.stat() for path in paths if f" {path}\n" in maps}

    def check(self) -> None:
        for path, loaded in self._stats.items():
            with suppress(OSError):  # a file that is deleted lives on in the mapping
                found = path.stat()
                if os.path.samestat(found, loaded) and found.st_mtime_ns != loaded.st_mtime_ns:
                    raise LoadError(f"{path} was overwritten while it was being served. {_REMEDY}")


def _local_files(spec: BaseSpec) -> dict[str, Path]:
    source = Source.of(spec)
    return _files_of(source, with_retries(spec, lambda: source.base(source.list_files())))


def _files_of(source: Source, base: Source | None) -> dict[str, Path]:
    inherited = base.local_files() if base else {}
    return source.local_files() | {f"the base model's {n}": path for n, path in inherited.items()}


def _fingerprint(path: Path) -> Fingerprint:
    with path.open("rb", buffering=0) as file:
        stat = os.fstat(file.fileno())
        content = hashlib.sha256(b"%d " % stat.st_size)
        if stat.st_size <= WHOLE_FILE_BYTES:
            content.update(file.readall())
        else:
            for sample in range(_SAMPLES):
                start = (stat.st_size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1)
                content.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return Fingerprint(content.hexdigest()[:16], stat.st_size, stat.st_mtime_ns)


def _stamps(paths: dict[str, Path]) -> dict[str, tuple[int, ...]]:
    stats = {name: path.stat() for name, path in paths.items()}
    return {name: (s.st_ino, s.st_size, s.st_mtime_ns) for name, s in stats.items()}


def _machine() -> str:
    return hashlib.sha256(socket.gethostname().encode()).hexdigest()[:16]


@contextmanager
def _explaining_errors(spec: BaseSpec) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LoadError(f"cannot read {spec.source}: {error}") from error
