"""What the raylet runs to start a worker: it asks `fork_server` for one, and waits for its end.

It stands in for Ray's `setup_worker.py`, and hands over to that for a worker whose runtime_env
is not the fork server's. It is run as a script, and imports only the standard library.
"""

import json
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

SETTINGS_VARIABLE = "FLEETSERVE_FORK_SERVER"
"""JSON with the server's `socket`, and the `env_vars` that it was started with."""

_CONTEXT_FLAG = "--serialized-runtime-env-context="
_LANGUAGE_FLAG = "--language="


def can_fork(context: dict[str, object], env_vars: dict[str, str]) -> bool:
    """Modules read variables as they are imported, so nothing in the runtime_env may differ."""
    asked = {key: value for key, value in context.items() if value}
    is_same_python = asked.pop("py_executable", sys.executable) == sys.executable
    return is_same_python and asked.pop("env_vars", {}) == env_vars and not asked


def main(words: list[str]) -> None:
    settings = json.loads(os.environ[SETTINGS_VARIABLE])
    context = next(
        (w.removeprefix(_CONTEXT_FLAG) for w in words if w.startswith(_CONTEXT_FLAG)), ""
    )
    argv = [
        word for word in words if not word.startswith(("-s", "-S", _CONTEXT_FLAG, _LANGUAGE_FLAG))
    ]
    if can_fork(json.loads(context or "{}"), settings["env_vars"]):
        request = {"argv": argv, "env": os.environ | settings["env_vars"]}
        with suppress(OSError), socket.socket(socket.AF_UNIX) as server:
            server.connect(settings["socket"])
            server.sendall(json.dumps(request).encode() + b"\n")
            if server.recv(1):  # the worker has started
                with suppress(OSError):
                    server.recv(1)
                return
    setup_worker = Path(argv[0]).with_name("setup_worker.py")
    os.execv(sys.executable, [sys.executable, str(setup_worker), *words])


if __name__ == "__main__":
    main(sys.argv[1:])
