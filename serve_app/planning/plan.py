"""The plan: what each deployment gets. Plain data, light enough for the ingress to import."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from deployments.files.pins import Pin
from deployments.protocol.specs import Backend, Kind, Share
from deployments.sleep.ledger import Claim
from serve_app.planning.nodes import Cluster

TARGET_LOAD = 0.75
"""The part of its `max_concurrency` that a replica should be using, on average."""

Rollout = Literal["surge", "rolling", "all_at_once"]
"""How a new version replaces the old: warm before the old one drains, or after it has gone."""


class _Data(BaseModel):
    model_config = ConfigDict(frozen=True)


class _DeploymentPlan(_Data):
    num_cpus: float
    min_replicas: int
    max_replicas: int
    target_ongoing_requests: float

    def actor_options(self) -> dict[str, Any]:
        """For `ray_actor_options`."""
        return {"num_cpus": self.num_cpus}

    def autoscaling_config(self) -> dict[str, Any]:
        """For `autoscaling_config`. The delays apply only without the fleet's policy."""
        return {
            "min_replicas": self.min_replicas,
            "max_replicas": self.max_replicas,
            "target_ongoing_requests": self.target_ongoing_requests,
            "metrics_interval_s": 2.0,
            "look_back_period_s": 6.0,
            "upscale_delay_s": 6.0,
            "downscale_delay_s": 60.0,
            "downscale_to_zero_delay_s": 300.0,
        }


class IngressPlan(_DeploymentPlan):
    target_ongoing_requests: float = 128


class ModelPlan(_DeploymentPlan):
    kind: Kind
    backend: Backend
    num_gpus: float
    memory_bytes: int  # of one replica, on its device
    priority: int = 0
    latency_target_ms: float | None = None
    share: Share
    fallback_shares: tuple[Share, ...] = ()  # one for each of the spec's `fallback`
    pool: str | None = None  # None: it reserves no GPU
    label_selector: dict[str, str] = {}  # keeps it on its pool's nodes
    ram_bytes: int = 0  # of one replica, on its node
    reserves_ram: bool = False  # steers a CPU model to a node with room, where there is a choice
    notes: tuple[str, ...] = ()  # where the plan gives less than the model could use
    batches: bool | None = None  # as expected; a replica reports what it found
    batches_reason: str | None = None
    kernels: str | None = None
    kernels_reason: str | None = None
    execution: Mapping[str, str] | None = None
    vision: bool | None = None
    vision_reason: str | None = None
    sleep_after_s: float | None = None
    adapter_bytes: int = 0  # the pool, which `memory_bytes` includes
    claim: Claim | None = None  # on its node's ledger, where sleepers take turns
    pin: Pin | None = None  # the files that its replicas must load

    # Digests, by which the next deploy tells what has changed.
    load_digest: str = ""  # of the code, the files and the settings that need a load
    settings_digest: str = ""  # of all its settings
    version: str = ""  # of all that needs a restart
    rollout: Rollout = "rolling"

    def actor_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"num_cpus": self.num_cpus, "num_gpus": self.num_gpus}
        if self.reserves_ram:
            options["memory"] = self.ram_bytes
        if self.label_selector:
            options["label_selector"] = self.label_selector
        return options


class PoolPlan(_Data):
    """GPUs of one size that a set of models share."""

    gpus_per_node: tuple[int, ...]
    gpu_memory_bytes: int  # 0: Ray counts these GPUs, but the driver shows none
    nodes: tuple[int, ...] = ()  # indexes into the cluster's


class Plan(_Data):
    models: dict[str, ModelPlan]
    failed: dict[str, str] = {}  # why each of these could not be read
    ingress: IngressPlan
    pools: dict[str, PoolPlan] = {}
    cpus: float = 0  # of the whole cluster
    ram_bytes: int = 0  # of the whole cluster, as far as it is handed out
    cluster: Cluster = Cluster(())  # that it was made for
    code_digest: str = ""  # of the Fleetserve that runs it

    def turn_takers(self) -> list[list[str]]:
        """The groups of sleeping models that take turns in the same memory."""
        groups: dict[str | None, list[str]] = {}
        for name, model in self.models.items():
            if model.claim and model.claim.releasable:
                groups.setdefault(model.pool, []).append(name)
        return list(groups.values())
