"""The logs of one `fleetserve up`, in a private folder that outlives it.

Serve's processes write there directly, so a kill loses nothing that was written. Ray's many other
logs stay in its temporary folder. The folder that holds the runs may be the user's own: only a run
that has our mark is touched, and in it only files with our names.
"""

import fcntl
import os
import re
import tempfile
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, Self

import psutil

from serve_app.config import INGRESS

RUN_BYTES = 512 * 2**20
RUN_FILES = 2000
EARLIER_RUNS = 20
EARLIER_BYTES = 2**30
INGRESS_LOGS = f"replica_*_{INGRESS}_*.log"

_RUN_PREFIX, _MARK = "run-", ".fleetserve"
_OUR_FILE = re.compile(r"(replica|controller|proxy|stderr)_.*\.log(\.\d+)?")
_STREAM_BYTES = 2**20  # of the end of each process's stderr
_RAY_HEADER = re.compile(rb"^:\w+:.*\n", re.MULTILINE)
_REFUSAL = re.compile(r"^WARNING .*? -- (The .*adapter.* are refused: .*)", re.MULTILINE)


class RunLogs:
    """A context manager. Raises OSError if the folder cannot be made."""

    def __init__(self, home: Path) -> None:
        self._home, self._held = home, ExitStack()
        self._copied_bytes: dict[Path, int] = {}

    def __enter__(self) -> Self:
        self._home.mkdir(0o700, parents=True, exist_ok=True)
        _remove_old_runs(self._home)
        prefix = time.strftime(f"{_RUN_PREFIX}%Y%m%d-%H%M%S-")
        self.folder = Path(tempfile.mkdtemp(prefix=prefix, dir=self._home))
        mark = self._held.enter_context(_open_private(self.folder / _MARK))
        fcntl.flock(mark, fcntl.LOCK_EX)  # while the run lasts
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()
        if not _our_files(self.folder):  # it never started, and must not displace one that did
            _remove_run(self.folder)

    def tidy(self, error_streams: Iterable[Path]) -> None:
        """Copy what is new in these, close the files to others, and keep to the bounds."""
        for stream in error_streams:
            with suppress(OSError):  # a full disk is no reason to stop serving
                self._copy_end(stream)
        files = _our_files(self.folder)
        for path, stat in files.items():
            if stat.st_mode & 0o077:
                with suppress(OSError):
                    path.chmod(0o600)
        _trim(files)

    def _copy_end(self, stream: Path) -> None:
        size_bytes = stream.stat().st_size
        if self._copied_bytes.get(stream) != size_bytes:
            with stream.open("rb") as file:
                file.seek(max(0, size_bytes - _STREAM_BYTES))
                text = file.read(_STREAM_BYTES)
            if _RAY_HEADER.sub(b"", text).strip():
                name = re.sub(r"-[\da-f]{56}-[\da-f]+", "", stream.stem)  # the pid remains
                with _open_private(self.folder / f"stderr_{name}.log") as copy:
                    copy.write(text)
            self._copied_bytes[stream] = size_bytes


def refused_adapters(folder: Path) -> list[str]:
    """As the ingress has logged them. It reads every adapter before it takes requests."""
    texts = (path.read_text(errors="replace") for path in folder.glob(INGRESS_LOGS))
    return [*dict.fromkeys(line for text in texts for line in _REFUSAL.findall(text))]


def _trim(files: dict[Path, os.stat_result]) -> None:
    """Rotation bounds each process's log, but every new replica brings another."""
    count, size_bytes = len(files), sum(stat.st_size for stat in files.values())
    if count <= RUN_FILES and size_bytes <= RUN_BYTES:
        return
    being_written = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            being_written |= {Path(file.path).name for file in process.open_files()}
    for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
        if (count > RUN_FILES or size_bytes > RUN_BYTES) and path.name not in being_written:
            with suppress(OSError):
                path.unlink()
            count, size_bytes = count - 1, size_bytes - files[path].st_size


def _remove_old_runs(home: Path) -> None:
    """The newest of those that have ended always stays."""
    ended = sorted(filter(_has_ended, home.glob(f"{_RUN_PREFIX}*")), reverse=True)
    size_bytes = 0
    for newer, run in enumerate(ended):
        size_bytes += sum(stat.st_size for stat in _our_files(run).values())
        if newer and (newer >= EARLIER_RUNS or size_bytes > EARLIER_BYTES):
            _remove_run(run)


def _has_ended(run: Path) -> bool:
    """False for anything but a run of this user's."""
    with suppress(OSError):
        if not run.is_symlink() and run.stat().st_uid == os.geteuid():
            with (run / _MARK).open("r+b") as mark:
                fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
    return False


def _remove_run(run: Path) -> None:
    with suppress(OSError):  # the folder stays if the user has put a file there
        for path in (*_our_files(run), run / _MARK):
            path.unlink()
        run.rmdir()


def _our_files(run: Path) -> dict[Path, os.stat_result]:
    files = {}
    with suppress(OSError):  # the user has deleted the folder
        for path in run.iterdir():
            with suppress(OSError):  # it was rotated meanwhile
                if _OUR_FILE.fullmatch(path.name) and not path.is_symlink():
                    files[path] = path.stat()
    return files


def _open_private(path: Path) -> BinaryIO:
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600))
