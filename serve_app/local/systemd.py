"""What a unit of `Type=notify` is told. Without systemd, nothing is sent."""

import os
import socket
from contextlib import suppress

_CLEAN_UP_S = 60  # for Ray to stop, after the last request


def report_ready() -> None:
    _notify("READY=1")


def report_stopping(drain_timeout_s: float) -> None:
    """The drain then gets its time, whatever the unit's TimeoutStopSec."""
    _notify(f"STOPPING=1\nEXTEND_TIMEOUT_USEC={(drain_timeout_s + _CLEAN_UP_S) * 1e6:.0f}")


def _notify(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(state.encode(), "\0" + address[1:] if address[0] == "@" else address)
