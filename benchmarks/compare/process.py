"""Runs a server as a child process, weighs it, and ends it with all that it started."""

import os
import re
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import httpx
import psutil

from serve_app.bench.client import BenchError

_START_TIMEOUT_S = 900  # vLLM's first start compiles the model
_STOP_TIMEOUT_S = 20
_REPLICA_TITLE = re.compile(r"ray::ServeReplica:\w+:([\w-]+)")
_EXCEPTION = re.compile(
    r"^(?:.*[\])] )?(\w+Error: .*[^:\n])$", re.MULTILINE
)  # after a log's prefix


@dataclass(frozen=True)
class Command:
    arguments: Sequence[object]
    env: Mapping[str, str] = field(default_factory=dict)
    ready_text: str | None = None  # what it prints when ready; without it, `/health` is asked


class ServerProcess:
    """A context manager. Memory is PSS, which counts a page that processes share once."""

    def __init__(self, command: Command, url: str, log: Path) -> None:
        self._command, self._url, self._log = command, url, log
        self._seen: set[psutil.Process] = set()
        self.peak_bytes = 0
        self.replica_peak_bytes: Counter[str] = Counter()  # of each Ray Serve deployment

    def __enter__(self) -> Self:
        self._started_s = time.monotonic()
        with self._log.open("w") as log:
            self._child = subprocess.Popen(
                [str(argument) for argument in self._command.arguments],
                env={**os.environ, **self._command.env},
                cwd=Path(__file__).parents[2],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._root = psutil.Process(self._child.pid)
        return self

    def __exit__(self, *_: object) -> None:
        self._family()
        self._child.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(_STOP_TIMEOUT_S)
        with suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        for process in self._seen:  # some are in groups of their own
            with suppress(psutil.Error):
                process.kill()
        self._child.wait()
        psutil.wait_procs(list(self._seen), timeout=2)

    def wait_until_ready(self) -> float:
        """Returns the seconds since it was started."""
        with httpx.Client(timeout=5, trust_env=False) as http:
            while not self._is_ready(http):
                if self._child.poll() is not None:
                    status = f"it exited with status {self._child.returncode}"
                    raise BenchError(self.first_exception() or status)
                if time.monotonic() - self._started_s > _START_TIMEOUT_S:
                    raise BenchError(f"it was not ready in {_START_TIMEOUT_S} s")
                time.sleep(0.25)
        return time.monotonic() - self._started_s

    def first_exception(self) -> str | None:
        """The first in its log, which is the cause of those that its other processes raise."""
        found = _EXCEPTION.search(self._log.read_text(errors="replace"))
        return found[1][:300] if found else None

    def weigh(self) -> None:
        """Reading PSS walks the server's page tables, so never do it during a timed round."""
        total_bytes, replicas = 0, Counter[str]()
        for process in self._family():
            with suppress(psutil.Error):
                size = process.memory_full_info().pss
                total_bytes += size
                if title := _REPLICA_TITLE.match(" ".join(process.cmdline())):
                    replicas[title[1]] += size
        self.peak_bytes = max(self.peak_bytes, total_bytes)
        self.replica_peak_bytes |= replicas

    def _is_ready(self, http: httpx.Client) -> bool:
        if self._command.ready_text:
            return self._command.ready_text in self._log.read_text(errors="replace")
        with suppress(httpx.HTTPError):
            return http.get(f"{self._url}/health").is_success
        return False

    def _family(self) -> set[psutil.Process]:
        with suppress(psutil.Error):
            self._seen |= {self._root, *self._root.children(recursive=True)}
        return {process for process in self._seen if process.is_running()}
