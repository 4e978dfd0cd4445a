"""What decides whether a model restarts. Ray compares no constructor arguments, so these must."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from importlib import resources
from importlib.metadata import version
from pathlib import Path
from typing import Any

from deployments.files.pins import Pin
from deployments.protocol.specs import ModelSpec
from serve_app.config import FAST_PATH, HAPROXY_VARIABLE
from serve_app.planning.plan import ModelPlan

IN_PLACE_KEYS = frozenset(
    {
        "adapters",
        "aliases",
        "deadline_ms",
        "language",
        "latency_target_ms",
        "load_retries",
        "load_retry_delay_s",
        "max_images",
        "max_audio_s",
        "max_input_tokens",
        "max_output_tokens",
        "max_queue",
        "priority",
        "replicas",
        "sampling",
        "sleep_after_s",
    }
)
"""The keys of a model that need no load. Any other, a new one included, replaces the model."""


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _code_digest() -> str:
    """Of the files too, because a checkout changes without a new version number."""
    code = hashlib.sha256()
    for package in ("deployments", "serve_app"):
        for path in sorted(Path(str(resources.files(package))).rglob("*")):
            if path.suffix in (".py", ".c", ".h"):
                code.update(path.read_bytes())
    return digest(version("fleetserve"), code.hexdigest())


CODE_DIGEST = _code_digest()  # at import, so that it is of the code that this process runs


def load_digest(spec: ModelSpec, pin: Pin, code_digest: str, runtime_env: Mapping[str, Any]) -> str:
    """Without the pin's commits: a running model keeps those, wherever its branch has moved."""
    filled_in = {*FAST_PATH, HAPROXY_VARIABLE}  # by `fleetserve up`, and not by `serve deploy`
    env_vars = {k: v for k, v in (runtime_env.get("env_vars") or {}).items() if k not in filled_in}
    return digest(
        code_digest,
        {**runtime_env, "env_vars": env_vars},
        # As text, because the order of `actions` counts.
        json.dumps(spec.model_dump(mode="json", exclude=set(IN_PLACE_KEYS))),
        spec.sleep_after_s is None,
        asdict(pin)["files"],
    )


def settings_digest(spec: ModelSpec) -> str:
    return digest(spec.model_dump(mode="json"))


def model_version(plan: ModelPlan, salt: str | None) -> str:
    """A salt makes Ray restart a model that is otherwise the same."""
    shares = [asdict(share) for share in (plan.share, *plan.fallback_shares)]
    claim = plan.claim and asdict(plan.claim)
    commits = plan.pin and (plan.pin.commit, plan.pin.base_commit)
    return digest(plan.load_digest, commits, shares, plan.actor_options(), claim, salt)
