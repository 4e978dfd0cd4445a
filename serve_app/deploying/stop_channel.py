"""How `fleetserve up` tells its ingresses to stop: a Unix socket to which each one connects.

The launcher sends a line. An ingress hangs up once it has no request left.
"""

import asyncio
import os
import select
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

SOCKET_VARIABLE = "FLEETSERVE_STOP_SOCKET"
_POLL_S = 0.1
_FLUSH_S = 0.5  # for a last frame to pass the proxy


class StopChannel:
    """The launcher's end."""

    def __init__(self, path: Path) -> None:
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX, backlog=1024)
        self._listener.setblocking(False)
        self._ingresses: list[socket.socket] = []

    def drain(self, timeout_s: float) -> None:
        """Refuse new requests, and wait for the open ones."""
        self._tell(b"drain\n", timeout_s)

    def abort(self, timeout_s: float) -> None:
        """End the open requests with an error."""
        self._tell(b"abort\n", timeout_s)

    def close(self) -> None:
        for each in (self._listener, *self._ingresses):
            each.close()

    def _tell(self, line: bytes, timeout_s: float) -> None:
        with suppress(BlockingIOError):
            while True:
                self._ingresses.append(self._listener.accept()[0])
        for ingress in self._ingresses:
            with suppress(OSError):  # it has exited
                ingress.sendall(line)
        deadline_s = time.monotonic() + timeout_s
        while self._ingresses and (left_s := deadline_s - time.monotonic()) > 0:
            for ingress in select.select(self._ingresses, [], [], left_s)[0]:
                self._ingresses.remove(ingress)
                ingress.close()


async def obey_launcher(
    stop_admitting: Callable[[], None],
    abort: Callable[[], None],
    in_flight: Callable[[], int],
    finish: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """An ingress's end. Returns at once on a cluster, which has no launcher.

    `finish` is its last work, after its requests and before the launcher ends its process.
    """
    if not (path := os.environ.get(SOCKET_VARIABLE)):
        return
    reader, writer = await asyncio.open_unix_connection(path)
    line = await reader.readline()
    stop_admitting()
    while in_flight():
        if line == b"abort\n":
            abort()
        with suppress(TimeoutError):
            line = await asyncio.wait_for(reader.readline(), _POLL_S)
        if reader.at_eof():
            break
    await asyncio.sleep(_FLUSH_S)
    if finish:
        await finish()
    writer.close()
