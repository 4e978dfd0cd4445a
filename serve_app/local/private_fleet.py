"""A `fleetserve up` of one model for the length of a command, which leaves nothing behind."""

import os
import secrets
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.text import Text

from deployments.files.sources import Source
from deployments.protocol.specs import ModelSpec
from serve_app.config import DEFAULT_KEYS_ENV
from serve_app.local.banner import READY
from serve_app.local.machine import HOST, LaunchError, free_port, start_session
from serve_app.local.progress import showing_progress
from serve_app.planning.nodes import local_cluster
from serve_app.planning.planner import make_plan


@contextmanager
def private_fleet(spec: ModelSpec, console: Console) -> Iterator[tuple[str, str]]:
    """Its URL and its API key, once it serves. Raises FleetError."""
    make_plan({spec.source: spec}, local_cluster())  # a refusal comes before the download
    with showing_progress(console) as progress:
        Source.of(spec).fetch(progress)
    port, api_key = free_port(), secrets.token_hex(24)
    command = [sys.executable, "-m", "serve_app", "up", spec.source, "--port", str(port)]
    with tempfile.TemporaryDirectory() as state:
        env = os.environ | {DEFAULT_KEYS_ENV: api_key, "XDG_STATE_HOME": state, "NO_COLOR": "1"}
        launcher = start_session(command, env, output := Path(state, "output.txt"))
        try:
            with console.status(Text(f"Loading {spec.source}")):
                while READY not in output.read_text(errors="replace"):
                    if launcher.poll() is not None:
                        raise LaunchError(_cause(output.read_text(errors="replace")))
                    time.sleep(0.2)
            yield f"http://{HOST}:{port}", api_key
        finally:
            launcher.send_signal(signal.SIGINT)
            launcher.wait()


def _cause(output: str) -> str:
    """A model's own failure says more than the launcher's last line."""
    lines = output.splitlines() or ["the fleet has ended"]
    failure = next((line for line in lines if line.startswith(("✗ ", "Error: "))), lines[-1])
    return failure.removeprefix("✗ ").removeprefix("Error: ")
