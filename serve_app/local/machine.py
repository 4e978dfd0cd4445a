"""This machine's ports and processes, for a launcher that may have another running beside it."""

import ctypes
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from deployments.errors import FleetError

HOST = "127.0.0.1"
FOLDERS = Path("/tmp")  # TMPDIR can be too long for the socket paths that Ray puts in it
FOLDER_PREFIX = "fleetserve-"
_STOP_TIMEOUT_S = 10
_PORTS = range(20000, 31000)
_UNUSED_PORTS = iter(random.SystemRandom().sample(_PORTS, len(_PORTS)))
_PICKED_LOCKS: deque[socket.socket] = deque()
_MOST_PICKED_LOCKS = 64  # more than a launch picks
_PR_SET_PDEATHSIG = 1


class LaunchError(FleetError):
    """The local cluster or the fleet on it did not start."""


def free_port() -> int:
    """Not one that the system picks: it could give that to any of Ray's sockets meanwhile."""
    for port in _UNUSED_PORTS:
        if _lock_pick(port) and port_problem(HOST, port) is None:
            return port
    raise LaunchError(f"no port is free from {_PORTS.start} to {_PORTS.stop}")


def port_problem(host: str, port: int) -> str | None:
    """Why nothing can listen there, if so."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        return os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
    return None


def claim_port(host: str, port: int, held: ExitStack) -> str | None:
    """Like `port_problem`, and keeps other launchers off the port while `held` is open.

    Ray listens only many seconds later. The UDP port of the same number serves as the lock.
    """
    if problem := port_problem(host, port):
        return problem
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        held.enter_context(socket.socket(family, socket.SOCK_DGRAM)).bind((host, port))
    except OSError:
        return "another fleet is starting there"
    return None


def start_session(
    command: Sequence[str],
    env: Mapping[str, str],
    log_path: Path,
    stdin: int = subprocess.DEVNULL,
    pass_fds: Sequence[int] = (),
) -> subprocess.Popen[bytes]:
    """A process that Ctrl-C does not reach, that ends with this one, and whose own can be found."""
    with log_path.open("ab") as log:
        return subprocess.Popen(
            command,
            env=env,
            stdin=stdin,
            stdout=log,
            stderr=log,
            pass_fds=pass_fds,
            start_new_session=True,
            preexec_fn=_end_with_parent if sys.platform == "linux" else None,
        )


def end_session(leader: subprocess.Popen[bytes], abruptly: bool) -> None:
    """End what `start_session` started, and all that it started in turn."""
    processes = _family(leader.pid)
    if not abruptly:
        leader.terminate()
        with suppress(subprocess.TimeoutExpired):
            leader.wait(_STOP_TIMEOUT_S)
    processes |= _family(leader.pid)
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    leader.communicate()
    deadline_s = time.monotonic() + _STOP_TIMEOUT_S
    while any(map(_is_running, processes)) and time.monotonic() < deadline_s:
        time.sleep(0.05)


def _lock_pick(port: int) -> bool:
    """Keep other processes from picking it too. `claim_port` has the UDP port of its own number."""
    lock = socket.socket(type=socket.SOCK_DGRAM)
    try:
        lock.bind((HOST, port + len(_PORTS)))
    except OSError:
        lock.close()
        return False
    _PICKED_LOCKS.append(lock)
    if len(_PICKED_LOCKS) > _MOST_PICKED_LOCKS:
        _PICKED_LOCKS.popleft().close()
    return True


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _family(pid: int) -> set[psutil.Process]:
    """The processes in the session that `pid` leads, orphans too, and their descendants."""
    family = set()
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if process not in family and os.getsid(process.pid) == pid:
                family |= {process, *process.children(recursive=True)}
    return family


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
