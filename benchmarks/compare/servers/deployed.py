"""PORT MODELS_JSON: the shipped config.yaml with other models, as `serve deploy` runs it."""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import yaml

from serve_app.config import FAST_PATH, fleet_application
from serve_app.http.fast_path import WITH_HAPROXY
from serve_app.local.local_ray import HOST, LocalRay, env_vars_of

CONFIG = Path(__file__).parents[3] / "config.yaml"
READY = "The fleet has settled"


def _has_settled(application: dict[str, Any] | None, url: str) -> bool:
    """A model that cannot load fails only its own workloads."""
    if application is None:
        return False
    states = {each["status"] for each in application["deployments"].values()}
    if application["status"] == "DEPLOY_FAILED" and not states:
        sys.exit(application["message"])
    if states and states <= {"HEALTHY", "DEPLOY_FAILED", "UNHEALTHY"}:
        with suppress(httpx.HTTPError):
            return httpx.get(f"{url}/live", trust_env=False).is_success
    return False


def main() -> None:
    document, port = yaml.safe_load(CONFIG.read_text()), int(sys.argv[1])
    document["http_options"] |= {"host": HOST, "port": port}
    application = fleet_application(document)
    application["args"]["models"] = json.loads(sys.argv[2])
    # The deploy would give each actor these. With them in the node, all can be forked.
    os.environ.update(FAST_PATH | WITH_HAPROXY)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), LocalRay(env_vars=env_vars_of(document)) as ray:
        ray.deploy(document)
        while not _has_settled(
            ray.applications().get(application["name"]), f"http://{HOST}:{port}"
        ):
            time.sleep(1)
        print(READY, flush=True)
        while True:
            signal.pause()


if __name__ == "__main__":
    main()
