"""Ends vLLM's processes when the replica that started them dies, even by SIGKILL.

vLLM would leave them running, with their GPU memory. Its one hook into a worker process is
`worker_extension_cls`, a class that it imports there, so importing this module starts the watch.
"""

import multiprocessing
import os
import signal
import threading
import time
from contextlib import suppress

import psutil

from deployments.backends.vllm.launch import OWNER_PID_VARIABLE

_POLL_S = 0.5


class ParentWatchdog:
    """Mixed into vLLM's worker, to which it adds nothing."""


def _die_with(owner_pid: int, parent_pid: int | None) -> None:
    with suppress(psutil.NoSuchProcess):
        owner = psutil.Process(owner_pid)
        while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_S)
    # With several GPUs, the engine's core is a process of its own between the owner and this one.
    if parent_pid != owner_pid and os.getppid() == parent_pid:
        os.kill(os.getppid(), signal.SIGKILL)
    os._exit(1)


if (parent := multiprocessing.parent_process()) and OWNER_PID_VARIABLE in os.environ:
    pids = (int(os.environ[OWNER_PID_VARIABLE]), parent.pid)
    threading.Thread(target=_die_with, args=pids, name="parent-watchdog", daemon=True).start()
