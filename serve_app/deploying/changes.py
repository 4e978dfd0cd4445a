"""Turns a config and the fleet that runs into the next plan, and says what that changes."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Literal

from deployments.errors import LoadError
from deployments.files.hub import with_retries
from deployments.files.pins import Pin
from deployments.protocol.specs import ModelSpec
from deployments.sizing.shares import PlanError
from serve_app.config import FleetConfig, check_route_folders
from serve_app.deploying.digests import CODE_DIGEST, load_digest
from serve_app.deploying.sticky_plan import plan_over
from serve_app.planning.model_needs import size_models
from serve_app.planning.nodes import Cluster
from serve_app.planning.plan import ModelPlan, Plan

Action = Literal["start", "restart", "update", "stay", "go"]

_ROLLOUTS = {
    "surge": "the old version serves until the new one is warm",
    "rolling": "no room for both versions: old replicas stop first, a few at a time",
    "all_at_once": "both versions cannot run at once: the old one stops first, and requests wait",
}


@dataclass(frozen=True)
class ModelChange:
    action: Action
    detail: str = ""


def next_plan(
    config: FleetConfig,
    runtime_env: Mapping[str, Any],
    cluster: Cluster,
    running: Plan | None,
    failed_versions: Mapping[str, str],
    code_digest: str = CODE_DIGEST,
    refuses_transient_failure: bool = False,
    has_all_models: bool = True,
) -> Plan:
    """Raises PlanError for a fleet that does not fit, or that would lose a running model."""
    specs, old = config.models, running.models if running else {}

    def digest_of(name: str, pin: Pin) -> str:
        return load_digest(specs[name], pin, code_digest, runtime_env)

    def pin_of(name: str) -> Pin:
        pin = old[name].pin if name in old else None
        kept = pin if pin and old[name].load_digest == digest_of(name, pin) else None
        return with_retries(specs[name], lambda: _pin(specs[name], kept))

    with ThreadPoolExecutor(max_workers=8) as threads:
        pinning = {name: threads.submit(pin_of, name) for name in specs}
    failed = {n: e for n, each in pinning.items() if isinstance(e := each.exception(), LoadError)}
    pins = {name: each.result() for name, each in pinning.items() if name not in failed}
    pinned = {name: pin.apply(specs[name]) for name, pin in pins.items()}
    if has_all_models:  # or routes may name those that it lacks
        # At their commits, since two embedders that were started at different times may differ.
        check_route_folders(config if failed else config.model_copy(update={"models": pinned}))
    sized, unread = size_models(pinned, cluster)
    sized, failed = [replace(model, spec=specs[model.name]) for model in sized], failed | unread
    for name, error in failed.items():
        if name in old or (error.transient and refuses_transient_failure):
            raise PlanError(f"{name}: {error}")
    digests = {name: digest_of(name, pin) for name, pin in pins.items()}
    plan = plan_over(running, sized, cluster, digests, failed_versions, pins)
    causes = {name: str(error) for name, error in failed.items()}
    return plan.model_copy(update={"failed": causes, "code_digest": code_digest})


def _pin(spec: ModelSpec, kept: Pin | None) -> Pin:
    """A model that needs no load keeps its commits, wherever their branches have moved."""
    if kept and not kept.files:
        return kept
    found = Pin.of(spec)
    if kept and found.files == kept.files:
        return replace(found, commit=kept.commit, base_commit=kept.base_commit)
    return found


def list_changes(running: Plan, plan: Plan) -> dict[str, ModelChange]:
    changes = {name: _change(running.models.get(name), new) for name, new in plan.models.items()}
    gone = ModelChange("go", "it finishes its requests first")
    return changes | {name: gone for name in running.models if name not in plan.models}


def _change(old: ModelPlan | None, new: ModelPlan) -> ModelChange:
    if old is None:
        return ModelChange("start", "" if new.min_replicas else "on its first request")
    if old.version != new.version:
        cause = "the fleet fits no other way; " if old.load_digest == new.load_digest else ""
        return ModelChange("restart", cause + _ROLLOUTS[new.rollout])
    if old.settings_digest != new.settings_digest:
        return ModelChange("update", "in place")
    return ModelChange("stay")
