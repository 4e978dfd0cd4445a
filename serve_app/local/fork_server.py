"""Imports Ray Serve and the model runtimes once, and forks each of a local Ray's workers.

Imports are most of a fleet's start, and Ray would repeat them in every process. The server reads
the names of modules from its stdin, and `worker_stub`'s requests from the socket that it inherits.
It starts no thread and must not touch CUDA, because neither survives a fork.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterable
from contextlib import suppress
from typing import cast

from deployments.protocol.kinds import KINDS
from deployments.protocol.specs import Task
from deployments.sizing.backend_descriptor import descriptor_of
from serve_app.planning.plan import Plan

_IN_EVERY_FLEET = ("ray.serve", "serve_app.graph", "serve_app.policy")


def modules_for(plan: Plan) -> list[str]:
    """What the replicas of a plan will import, except runtimes that may start threads."""
    loaders, others = [], ["torch"] if plan.models else []
    for model in plan.models.values():
        kind = KINDS[model.kind]
        others.append(kind.deployment.partition(":")[0])
        if descriptor_of(model.backend).gpu_owner == "torch":
            loaders.append(f"{model.backend}:{kind.spec.task}")
    return list(dict.fromkeys(loaders + others))


def _preload(names: Iterable[str]) -> None:
    """Each is a module, or `backend:task` for that backend's loader."""
    gc.disable()  # an import makes almost no garbage, and every collection scans all of it
    for name in names:
        try:
            backend, _, task = name.partition(":")
            if task:
                descriptor_of(backend).import_loader(cast(Task, task))
            else:
                importlib.import_module(name)
        except Exception:  # the worker that needs it fails again, and reports it
            traceback.print_exc()
    gc.freeze()  # so that a worker's collections do not copy the shared pages
    gc.enable()


def _serve(listener: socket.socket) -> socket.socket | None:
    """Returns in each child, with its stub's connection. None once the launcher is gone."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        if sys.stdin in select.select([sys.stdin, listener], [], [])[0]:
            if not (line := sys.stdin.readline()):
                return None
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an import may wait for a subprocess
            _preload(line.split())
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            continue
        stub, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            return stub
        stub.close()


def _become_worker(stub: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)  # the raylet ends a worker's whole process group
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    request = json.loads(stub.makefile().readline())
    del os.environ["OMP_NUM_THREADS"]
    os.environ.update(request["env"])
    stub.sendall(b".")
    threading.Thread(target=_end_with, args=(stub,), daemon=True).start()
    sys.argv = request["argv"]
    runpy.run_path(sys.argv[0], run_name="__main__")


def _end_with(stub: socket.socket) -> None:
    with suppress(OSError):
        stub.recv(1)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _preload(_IN_EVERY_FLEET)
    if connection := _serve(socket.socket(fileno=int(sys.argv[1]))):
        _become_worker(connection)
