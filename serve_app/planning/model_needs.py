"""Works out what each model needs of a cluster, and what it runs with once that is granted."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Self

from deployments.errors import LoadError
from deployments.files.hub import with_retries
from deployments.protocol.budgets import USABLE_MEMORY
from deployments.protocol.specs import ModelSpec, Share
from deployments.sizing.backend_descriptor import descriptor_of
from deployments.sizing.memory_estimate import estimate
from deployments.sizing.model_shape import ModelShape, read_shape
from deployments.sizing.shares import (
    PlanError,
    choose_device,
    explain_backend,
    fit_share,
    wanted_share,
    with_kv_tokens,
)
from deployments.sizing.vision import why_blind
from serve_app.planning.nodes import Cluster
from serve_app.planning.plan import ModelPlan

KV_CAPS = (1 << 40, *(n << shift for shift in range(17, 9, -1) for n in (3, 2)))
"""KV budgets, in tokens, to hold every model to in turn until the fleet fits."""

_HOST_RAM_BYTES = 1536 << 20  # of a replica whose model is on a GPU
_MOST_GPUS = 16  # on one node


def gib(size_bytes: float) -> str:
    return f"{size_bytes / (1 << 30):.1f} GiB"


@dataclass(frozen=True)
class SizedModel:
    name: str
    spec: ModelSpec
    shape: ModelShape
    wanted: tuple[Share, ...]  # of its backend, then of each fallback
    cpu_reason: str | None = None  # why `device: auto` leaves the cluster's GPUs alone
    running: ModelPlan | None = None  # what it has now, in a fleet that is being changed
    backend_note: str | None = None  # what the usual backend does badly for it on a GPU

    @property
    def on_gpu(self) -> bool:
        return self.wanted[0].device == "cuda"

    @property
    def reserves_gpu(self) -> bool:
        return self.on_gpu or bool(self.spec.gpu_fraction)

    @property
    def has_tower(self) -> bool:
        return any(not why_blind(self.spec, self.shape, share) for share in self.wanted)

    def without_tower(self) -> Self:
        if not self.has_tower:
            return self
        return replace(self, wanted=tuple(replace(s, tower_fits=False) for s in self.wanted))

    def memory_bytes(self, kv_cap: int, gpus: float = 0) -> int:
        """Enough for its backend, and for each fallback with its least KV."""
        first, *fallbacks = (replace(share, num_gpus=gpus) for share in self.wanted)
        shares = [with_kv_tokens(self.spec, self.shape, first, min(first.kv_tokens, kv_cap))]
        shares += [with_kv_tokens(self.spec, self.shape, share, 0) for share in fallbacks]
        return int(self.spec.memory or max(share.memory_bytes for share in shares))

    def ram_bytes(self, kv_cap: int) -> int:
        if not self.on_gpu:
            return self.memory_bytes(kv_cap)
        if self.spec.sleep_after_s is None:
            return _HOST_RAM_BYTES
        # A sleeper's weights wait in pinned RAM.
        return _HOST_RAM_BYTES + estimate(self.spec, self.shape, self.wanted[0]).weights_bytes

    def gpus_needed(self, gpu_memory_bytes: int, kv_cap: int) -> float | None:
        """GPUs of this size for one replica, not rounded. None if it cannot run on them."""
        usable_bytes = gpu_memory_bytes * USABLE_MEMORY
        if fraction := self.spec.gpu_fraction:
            fits = not self.on_gpu or self.memory_bytes(0, fraction) <= fraction * usable_bytes
            return fraction if fits else None
        # A larger KV budget is never the reason to take another whole GPU.
        for gpus in range(1, _MOST_GPUS + 1):
            if self.spans(gpus) and self.memory_bytes(0, gpus) <= gpus * usable_bytes:
                return gpus if gpus > 1 else min(1, self.memory_bytes(kv_cap) / usable_bytes)
        return None

    def spans(self, gpus: int) -> bool:
        return all(
            descriptor_of(s.backend).spans_gpus(self.spec, self.shape, gpus) for s in self.wanted
        )

    def shares(self, gpus: float, budget_bytes: float, threads: int | None) -> tuple[Share, ...]:
        """Its backend's share, then each fallback's. On a GPU, KV takes what is left over."""
        granted = (replace(share, num_gpus=gpus, threads=threads) for share in self.wanted)
        return tuple(
            fit_share(self.spec, self.shape, share, budget_bytes, grow=self.on_gpu)
            for share in granted
        )


@dataclass(frozen=True)
class KeptModel(SizedModel):
    """A running model that is not to restart: it needs exactly what it has."""

    running: ModelPlan = field(kw_only=True)

    @property
    def on_gpu(self) -> bool:
        return self.running.share.device == "cuda"

    @property
    def has_tower(self) -> bool:
        return False  # none that the plan could take away

    @property
    def reserves_gpu(self) -> bool:
        return self.running.num_gpus > 0

    def memory_bytes(self, kv_cap: int, gpus: float = 0) -> int:
        return self.running.memory_bytes

    def ram_bytes(self, kv_cap: int) -> int:
        return self.running.ram_bytes

    def gpus_needed(self, gpu_memory_bytes: int, kv_cap: int) -> float | None:
        gpus = self.running.num_gpus
        fits = not self.on_gpu or self.running.memory_bytes <= gpus * gpu_memory_bytes
        return gpus if fits else None


def size_models(
    specs: Mapping[str, ModelSpec], cluster: Cluster
) -> tuple[list[SizedModel], dict[str, LoadError]]:
    """The models that can be read, and why each of the others cannot."""
    with ThreadPoolExecutor(max_workers=8) as threads:
        readings = {name: threads.submit(_read_with_retries, spec) for name, spec in specs.items()}
    sized, failed = [], {}
    for name, reading in readings.items():
        try:
            sized.append(size_model(name, specs[name], reading.result(), cluster))
        except LoadError as error:
            failed[name] = error
    return sized, failed


def size_model(name: str, spec: ModelSpec, shape: ModelShape, cluster: Cluster) -> SizedModel:
    has_gpu = cluster.gpu_memory_bytes > 0
    device = choose_device(spec, shape, has_gpu, cluster.runtimes)
    if device == "cuda" and not has_gpu and cluster.gpu_obstacle:
        raise PlanError(f"{name}: device is cuda, but {cluster.gpu_obstacle}")
    if device == "cuda" and not has_gpu:
        raise PlanError(
            f"{name}: device is cuda, but no node has an NVIDIA GPU. Set `device: cpu`, or "
            "describe the nodes that are yet to start in args.cluster"
        )
    if device == "cuda" and spec.gpu_fraction == 0:
        raise PlanError(f"{name}: device is cuda, so gpu_fraction cannot be 0")
    wanted = []
    gpu = cluster.gpu_memory_bytes, cluster.compute_capability
    first, note = explain_backend(spec, shape, device, cluster.runtimes, *gpu)
    for backend in (first, *spec.fallback):
        try:
            wanted.append(wanted_share(spec, shape, backend, device, cluster.compute_capability))
        except PlanError as error:
            raise PlanError(f"{name}{' (fallback)' if wanted else ''}: {error}") from error
    cpu_reason = None
    if device == "cpu" and may_choose_device(spec) and any(node.gpus for node in cluster.nodes):
        no_gpu = cluster.gpu_obstacle or "the NVIDIA driver shows no GPU"
        cpu_reason = f"{wanted[0].backend} is a CPU build" if has_gpu else no_gpu
    model = SizedModel(name, spec, shape, tuple(wanted), cpu_reason, backend_note=note)
    if model.on_gpu and model.has_tower:  # a tower is never the reason to take another whole GPU
        both = model, model.without_tower()
        gpus = [math.ceil(each.gpus_needed(cluster.gpu_memory_bytes, 0) or 0) for each in both]
        return model if gpus[0] == gpus[1] else both[1]
    return model


def may_choose_device(spec: ModelSpec) -> bool:
    return spec.device == "auto" and spec.gpu_fraction is None


def moved_to_cpu(model: SizedModel, cluster: Cluster) -> SizedModel | None:
    """None if it cannot run there."""
    spec = model.spec.model_copy(update={"device": "cpu"})
    try:
        wanted = size_model(model.name, spec, model.shape, cluster).wanted
    except PlanError:
        return None
    reason = "the GPUs cannot hold the whole fleet"
    return replace(model, wanted=wanted, cpu_reason=reason, backend_note=None)


def _read_with_retries(spec: ModelSpec) -> ModelShape:
    return with_retries(spec, lambda: read_shape(spec))
