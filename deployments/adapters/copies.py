"""A replica's private copies of the adapters in its pool, named by their content.

An adapter is loaded from its copy, so its owner may change the folder at any moment. If the replica
dies, its copies stay for a while, and a stream that resumes on this node finds its weights there.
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
_LOCK = "in-use.lock"
_SAFETENSORS = "adapter_model.safetensors"


class Copy:
    """Its files go when it does."""

    def __init__(self, home: Path, origin: Path) -> None:
        own = Path(tempfile.mkdtemp(dir=home))
        weakref.finalize(self, shutil.rmtree, own, ignore_errors=True).atexit = False
        (partial := own / "partial").mkdir()
        content, weights = hashlib.sha256(), weights_name(origin)
        for name in (weights, ADAPTER_CONFIG, *TEXT_FILES):
            if name == weights or (origin / name).is_file():
                with Path(shutil.copyfile(origin / name, partial / name)).open("rb") as file:
                    content.update(name.encode() + hashlib.file_digest(file, "sha256").digest())
        self.digest = content.hexdigest()[:32]
        self.folder = partial.rename(own / self.digest)

    def as_safetensors(self) -> Path:
        """The folder, or another with the same adapter if its weights are a pickle."""
        if (name := weights_name(self.folder)) == _SAFETENSORS:
            return self.folder
        import torch  # late: few adapters need it
        from safetensors.torch import save_file

        converted = self.folder.with_name("converted")
        shutil.copytree(self.folder, converted, ignore=shutil.ignore_patterns(name))
        try:
            tensors = torch.load(self.folder / name, "cpu", weights_only=True)
            save_file(
                {k: v.contiguous().clone() for k, v in tensors.items()}, converted / _SAFETENSORS
            )
        except Exception as error:  # unpickling may raise anything
            raise LoadError(f"{name} is cut short or damaged", transient=True) from error
        return converted


class Copies:
    """Nothing is written until the first copy."""

    def make(self, origin: Path) -> Copy:
        """Raises LoadError."""
        try:
            self._home.mkdir(0o700, parents=True, exist_ok=True)  # the cache may have been emptied
            return Copy(self._home, origin)
        except OSError as error:
            message = f"it cannot be copied into the cache: {error.strerror}"
            raise LoadError(message, transient=isinstance(error, FileNotFoundError)) from None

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
