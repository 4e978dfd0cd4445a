"""Runs the real `fleetserve up` for a test, and talks to it as a user would."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import yaml

from serve_app.config import IMPORT_PATH
from serve_app.local.local_ray import dashboard_client, free_port


def document_for(models, **args):
    application = {"name": "fleet", "import_path": IMPORT_PATH, "args": {"models": models, **args}}
    return {"applications": [application]}


def wait_for(check, timeout_s=60):
    """The first truthy value of `check()`."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := check()):
        assert time.monotonic() < deadline_s, f"waited {timeout_s} s in vain"
        time.sleep(0.1)
    return value


def serving_pids(deployment):
    """A replica serves on while it is UPDATING, which any deploy can cause, even a refused one."""
    replicas = deployment["replicas"]
    return [replica["pid"] for replica in replicas if replica["state"] in ("RUNNING", "UPDATING")]


class Launched:
    """Its state home is in `folder`, so one that is launched there again finds its store."""

    def __init__(self, document, folder, python=sys.executable, env=None, port=None):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)
        self.config = config = Path(folder) / "config.yaml"
        config.write_text(yaml.safe_dump(document, sort_keys=False))
        self.env = os.environ | {"XDG_STATE_HOME": str(Path(folder) / "state")} | (env or {})
        self._log = Path(folder) / "terminal.txt"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [python, "-m", "serve_app", "up", config, "--port", str(self.port)],
                stdout=log,
                stderr=subprocess.STDOUT,
                env=self.env,
                cwd=folder,
            )

    @property
    def output(self):
        return self._log.read_text()

    def wait_until_ready(self, timeout_s=800):
        wait_for(lambda: "is ready" in self.output or self.process.poll() is not None, timeout_s)
        assert self.process.poll() is None, self.output
        self.dashboard_url = re.search(r"Dashboard +(\S+)", self.output)[1]
        self.token_path = Path(re.search(r"cat (\S+)", self.output)[1])
        self.dashboard = dashboard_client(self.dashboard_url, self.token_path.read_text())

    def deployments(self):
        """Ray Serve's own account of each deployment."""
        details = self.dashboard.get("/api/serve/applications/").json()
        return details["applications"]["fleet"]["deployments"]

    def pids(self, model):
        return serving_pids(self.deployments()[model])

    def load(self, model):
        return self.http.get("/plan").json()["models"][model]["load"]

    def stop(self, how=signal.SIGINT):
        self.process.send_signal(how)
        return self.process.wait(120)


@contextmanager
def running_fleet(models, *, python=sys.executable, env=None, **args):
    """A ready fleet of these `args.models`, with any other `args`."""
    with tempfile.TemporaryDirectory() as folder:
        fleet = Launched(document_for(models, **args), folder, python, env)
        try:
            fleet.wait_until_ready()
            yield fleet
        finally:
            fleet.stop()
