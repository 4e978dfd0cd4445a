"""Shows downloads: as bars on a terminal, and elsewhere as a plain line for each tenth."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column

from deployments.files.downloads import Progress

_STEPS = 10


@contextmanager
def showing_progress(console: Console) -> Iterator[Progress]:
    view = _View(console)
    try:
        yield view.update
    except KeyboardInterrupt as interrupt:
        if view.is_unfinished:
            interrupt.add_note("The same command resumes the download.")
        raise
    finally:
        view.close()


class _View:
    def __init__(self, console: Console) -> None:
        self._console, self._lock, self._is_closed = console, threading.Lock(), False
        self._steps: dict[str, int] = {}
        self._tasks: dict[str, rich.progress.TaskID] = {}
        self._bars = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False, table_column=Column()),
            rich.progress.BarColumn(20),
            rich.progress.DownloadColumn(),
            rich.progress.TransferSpeedColumn(),
            rich.progress.TimeRemainingColumn(compact=True),
            console=console,
        )

    @property
    def is_unfinished(self) -> bool:
        return any(step < _STEPS for step in self._steps.values())

    def update(self, name: str, done_bytes: int, size_bytes: int) -> None:
        with self._lock:
            if self._is_closed:  # a thread outlives a Ctrl-C by a moment
                return
            step, last_step = _STEPS * done_bytes // size_bytes, self._steps.get(name)
            self._steps[name] = step
            if self._console.is_interactive:
                self._move_bar(name, done_bytes, size_bytes)
            elif step != last_step:
                verb = "Resuming" if done_bytes and last_step is None else "Downloading"
                part = f"{100 * done_bytes // size_bytes}% of {decimal(size_bytes)}"
                self._console.out(f"{verb} {name}: {part}", highlight=False)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._tasks:
                self._bars.stop()

    def _move_bar(self, name: str, done_bytes: int, size_bytes: int) -> None:
        if name not in self._tasks:
            file = name.rpartition("/")[2]
            self._tasks[name] = self._bars.add_task(file, total=size_bytes, completed=done_bytes)
            self._bars.start()
        self._bars.update(self._tasks[name], completed=done_bytes)
