"""Downloads large files into the hub's cache so that an interrupted download can go on.

The hub's client deletes a partial file. Here it stays as `blobs/ETAG.incomplete`, and becomes the
blob once it is whole and its checksum is right. The client then only has to link it.
"""

import hashlib
import os
import shutil
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from filelock import Timeout
from huggingface_hub import constants, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.utils import WeakFileLock, build_hf_headers, hf_raise_for_status, httpx
from rich.filesize import decimal

from deployments.errors import LoadError
from deployments.files.hub import repo_cache
from deployments.files.names import WEIGHT_SUFFIXES

Progress = Callable[[str, int, int], None]
"""Is told of a file's name, the bytes that it has, and its size; by several threads."""

_LARGE_BYTES = 10 * 2**20  # the hub names any larger file, and any weights, by their SHA-256
_FILES_AT_ONCE = 4
_LOCK_WAIT_S = 1
_SHA256_CHARS = 64


def free_cache_bytes() -> int:
    folder = Path(constants.HF_HUB_CACHE).absolute()
    return shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free


def download_large(repo_id: str, commit: str, sizes: Mapping[str, int], progress: Progress) -> None:
    """Those of these files that are worth it. Raises what the hub's client would."""
    if constants.HF_XET_HIGH_PERFORMANCE:  # the user prefers the client's many connections
        return
    names = [
        name
        for name, size_bytes in sizes.items()
        if name.endswith(WEIGHT_SUFFIXES) or size_bytes > _LARGE_BYTES
        if size_bytes <= constants.MAX_HTTP_DOWNLOAD_SIZE
    ]
    is_stopped, threads = threading.Event(), ThreadPoolExecutor(_FILES_AT_ONCE)
    try:
        found = threads.map(lambda name: _Blob.of(repo_id, commit, name), names)
        blobs = {blob.path: blob for blob in found if blob and not blob.path.exists()}.values()
        _check_room(repo_id, sum(blob.size_bytes - blob.partial_bytes() for blob in blobs))
        for done in as_completed(threads.submit(b.fetch, progress, is_stopped) for b in blobs):
            done.result()
    finally:
        is_stopped.set()
        threads.shutdown(wait=False, cancel_futures=True)


def _check_room(repo_id: str, needed_bytes: int) -> None:
    if needed_bytes and needed_bytes > (free_bytes := free_cache_bytes()):
        raise LoadError(
            f"cannot store {repo_id}: it needs {decimal(needed_bytes)}, and the disk of "
            f"{constants.HF_HUB_CACHE} has {decimal(free_bytes)} free. See `fleetserve cache`, or "
            "move the cache with HF_HUB_CACHE"
        )


@dataclass(frozen=True)
class _Blob:
    name: str
    url: str
    path: Path
    size_bytes: int

    @classmethod
    def of(cls, repo_id: str, commit: str, name: str) -> "_Blob | None":
        """None if the hub says too little of it."""
        url = hf_hub_url(repo_id, name, revision=commit)
        told = get_hf_file_metadata(url, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        if not (told.etag and told.etag.isalnum() and told.size):
            return None
        return cls(f"{repo_id}/{name}", url, repo_cache(repo_id) / "blobs" / told.etag, told.size)

    @property
    def _partial(self) -> Path:
        return self.path.with_suffix(".incomplete")

    def partial_bytes(self) -> int:
        with suppress(FileNotFoundError):
            return self._partial.stat().st_size
        return 0

    def fetch(self, progress: Progress, is_stopped: threading.Event) -> None:
        repo = self.path.parents[1]
        lock = repo.parent / ".locks" / repo.name / f"{self.path.name}.lock"  # the client's own
        for folder in (self.path.parent, lock.parent):
            folder.mkdir(parents=True, exist_ok=True)
        while not self.path.exists():
            with suppress(Timeout), WeakFileLock(lock, timeout=_LOCK_WAIT_S):
                return self._finish(progress, is_stopped)
            if is_stopped.is_set():
                raise InterruptedError
            progress(self.name, self.partial_bytes(), self.size_bytes)  # that of another process

    def _finish(self, progress: Progress, is_stopped: threading.Event) -> None:
        while not self.path.exists():
            was_resumed = self.partial_bytes() > 0
            self._fill(progress, is_stopped)
            if self._is_intact():
                self._partial.rename(self.path)
            else:
                self._partial.unlink()
                if not was_resumed:
                    raise ConnectionError(f"{self.name} does not match its checksum")

    def _fill(self, progress: Progress, is_stopped: threading.Event) -> None:
        """Connects again for as long as that brings more."""
        while (had_bytes := self.partial_bytes()) < self.size_bytes:
            try:
                with self._partial.open("ab") as file:
                    self._append(file, progress, is_stopped)
            except httpx.TransportError:
                if self.partial_bytes() <= had_bytes:
                    raise
            except OSError as error:
                if error.errno:  # not the hub's fault: a full disk gets its room back
                    self._partial.unlink(missing_ok=True)
                raise
            if self.partial_bytes() <= had_bytes:
                raise ConnectionError(f"the hub sends only a part of {self.name}")

    def _append(self, file: BinaryIO, progress: Progress, is_stopped: threading.Event) -> None:
        done_bytes = file.tell()
        headers = build_hf_headers() | {"Accept-Encoding": "identity"}
        headers |= {"Range": f"bytes={done_bytes}-"} if done_bytes else {}
        timeout_s = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream(
            "GET", self.url, headers=headers, follow_redirects=True, timeout=timeout_s
        ) as response:
            hf_raise_for_status(response)
            if response.status_code != httpx.codes.PARTIAL_CONTENT:  # a mirror without ranges
                done_bytes = file.truncate(0)
            progress(self.name, done_bytes, self.size_bytes)
            for block in response.iter_bytes():
                done_bytes += file.write(block)
                file.flush()
                if is_stopped.is_set():
                    raise InterruptedError
                progress(self.name, done_bytes, self.size_bytes)

    def _is_intact(self) -> bool:
        if self.partial_bytes() != self.size_bytes:
            return False
        with self._partial.open("rb") as file:
            os.fsync(file.fileno())
            if len(self.path.name) != _SHA256_CHARS:
                return True
            return hashlib.file_digest(file, "sha256").hexdigest() == self.path.name
