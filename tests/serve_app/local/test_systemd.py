import configparser
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from serve_app.config import parse_args
from serve_app.local import systemd

UNIT = Path(__file__).parents[3] / "systemd" / "fleetserve.service"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_finds_no_fault_in_the_unit():
    done = subprocess.run(["systemd-analyze", "verify", UNIT], capture_output=True, text=True)
    assert done.returncode == 0 and UNIT.name not in done.stderr, done.stderr


def test_a_stop_signals_the_launcher_alone_and_waits_for_the_drain():
    unit = configparser.ConfigParser(strict=False, interpolation=None)
    unit.read(UNIT)
    service = unit["Service"]
    assert (service["Type"], service["KillMode"]) == ("notify", "mixed")
    assert "KillSignal" not in service  # any other than SIGTERM stops the fleet at once
    assert int(service["TimeoutStopSec"]) > parse_args({"models": {}}).drain_timeout_s


def test_a_longer_drain_extends_the_stop(monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0fleetserve-{os.getpid()}")
        monkeypatch.setenv("NOTIFY_SOCKET", f"@fleetserve-{os.getpid()}")
        systemd.report_stopping(3600)
        assert manager.recv(100) == b"STOPPING=1\nEXTEND_TIMEOUT_USEC=3660000000"
