"""A replica's private copies of the adapters in its pool, named by their content.

If the replica dies, its copies stay for a while. A stream that resumes on this node finds its
weights there, whatever has become of the adapter's folder.
"""

import hashlib
import os
import shutil
import tempfile
import time
import weakref
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from deployments.adapters.folders import TEXT_FILES, weights_name
from deployments.errors import LoadError
from deployments.files.folders import model_cache
from deployments.files.names import ADAPTER_CONFIG

_ORPHAN_LIFE_S = 3600  # since a dead replica's last request
_LOCK, _PARTIAL = "in-use.lock", "partial"
_SAFETENSORS = "adapter_model.safetensors"


class Copy:
    """Of one version of an adapter. Its files go when it does. Each method raises OSError."""

    def __init__(self, home: Path, origin: Path) -> None:
        self.origin, self._weights = origin, weights_name(origin)
        self._names = [self._weights, ADAPTER_CONFIG]
        self._names += [name for name in TEXT_FILES if (origin / name).is_file()]
        self.folder = Path(tempfile.mkdtemp(dir=home))  # a backend may put its own form here
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True).atexit = False

    def read_digest(self) -> str:
        content = hashlib.sha256()
        for name in self._names:
            with (self.origin / name).open("rb") as file:
                content.update(name.encode() + hashlib.file_digest(file, "sha256").digest())
        return content.hexdigest()[:32]

    def write(self) -> None:
        self._copy(self._names, self.folder / _PARTIAL)

    def publish(self, digest: str) -> None:
        """Once the origin is known not to have changed meanwhile."""
        (self.folder / _PARTIAL).rename(self.folder / digest)

    def as_safetensors(self) -> Path:
        """The origin, or a folder with the same adapter if its weights are a pickle."""
        if self._weights == _SAFETENSORS:
            return self.origin
        import torch  # late: few adapters need it
        from safetensors.torch import save_file

        self._copy(self._names[1:], converted := self.folder / "converted")
        try:
            tensors = torch.load(self.origin / self._weights, "cpu", weights_only=True)
            apart = {name: each.contiguous().clone() for name, each in tensors.items()}
        except Exception as error:  # unpickling may raise anything
            raise LoadError(f"{self._weights} is cut short or damaged", transient=True) from error
        save_file(apart, converted / _SAFETENSORS)
        return converted

    def _copy(self, names: list[str], target: Path) -> None:
        target.mkdir()
        for name in names:
            shutil.copyfile(self.origin / name, target / name)


class Copies:
    """Nothing is written until the first copy."""

    def make(self, origin: Path) -> Copy:
        """It is empty so far. Raises OSError."""
        self._home.mkdir(0o700, parents=True, exist_ok=True)  # the cache may have been emptied
        return Copy(self._home, origin)

    def find(self, digest: str) -> Path | None:
        """Among those of all the replicas that share this cache, dead or alive."""
        return next(model_cache("adapters", "copies").glob(f"*/*/{digest}"), None)

    def touch(self) -> None:
        with suppress(OSError):
            os.utime(self._home)

    def close(self) -> None:
        if "_home" in vars(self):
            shutil.rmtree(self._home, ignore_errors=True)

    @cached_property
    def _home(self) -> Path:
        everyone = model_cache("adapters", "copies")
        for other in everyone.iterdir():
            with suppress(OSError):  # a timeout is one too: its replica lives
                if time.time() - other.stat().st_mtime > _ORPHAN_LIFE_S:
                    with FileLock(other / _LOCK, timeout=0):
                        shutil.rmtree(other)
        home = Path(tempfile.mkdtemp(dir=everyone))
        self._lock = FileLock(home / _LOCK, thread_local=False)
        self._lock.acquire()
        return home
