"""Plans a fleet that fits only because its sleepers take turns: oversubscription.

Ray cannot take a reservation back from a live replica. So a sleeper reserves less than it uses,
and each node's ledger hands out the real memory. What a replica keeps at all times, its resident
part, is reserved at a premium. However Ray fills a device, the resident parts then leave room for
the largest sleeper to wake.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cache

from deployments.protocol.budgets import USABLE_MEMORY
from deployments.protocol.specs import Share
from deployments.sizing.backend_descriptor import descriptor_of
from deployments.sleep.ledger import GPU, RAM, Claim
from serve_app.planning.model_needs import KV_CAPS, KeptModel, SizedModel
from serve_app.planning.nodes import Cluster
from serve_app.planning.placement import UNIT
from serve_app.planning.plan import ModelPlan, Plan

Planner = Callable[[Sequence[SizedModel]], Plan | None]
"""Hands out no spare memory. None if the models do not fit."""

# A sleeper's releasable GPU memory is reserved divided by a factor: the least of these that fits.
# Ray fills the fullest GPU first, so smaller reservations would pile up on one.
_FACTORS = (1, 1.1, 1.25, 1.5, 1.75, 2, 2.5, 3, 4, 5, 6, 8, 12, 16, 32, 64)


def oversubscriptions(
    models: Sequence[SizedModel], cluster: Cluster
) -> Iterator["Oversubscription"]:
    """The ways to try, in order: larger KV budgets first, and one kind of device before both."""
    sleepers = [model for model in models if model.spec.sleep_after_s is not None]
    devices: list[tuple[str, ...]] = (
        [(GPU,)] if any(model.reserves_gpu for model in sleepers) else []
    )
    if any(not model.on_gpu for model in sleepers):
        devices += [(RAM,), *((*each, RAM) for each in devices)]
    most = max((model.wanted[0].kv_tokens for model in models), default=0)
    for kv_cap in (most, *(cap for cap in KV_CAPS if cap < most)):
        yield from (Oversubscription(models, cluster, each, kv_cap) for each in devices)


class Oversubscription:
    """The sleepers take turns in the memory of `devices`, each with at most `kv_cap` KV tokens."""

    def __init__(
        self, models: Sequence[SizedModel], cluster: Cluster, devices: Sequence[str], kv_cap: int
    ) -> None:
        self.devices, self.kv_cap = devices, kv_cap
        self._models = models
        self._hosts = [node for node in cluster.nodes if node.cpus or node.gpus]
        self.gpu_room = cache(self._gpu_room)
        largest_bytes = max(self.ram_parts(model)[1] for model in models)
        self.ram_room = 1 - largest_bytes / max(
            1, min((n.ram_bytes for n in self._hosts), default=0)
        )

    def plan(self, planner: Planner) -> Plan | None:
        """With the least factor that fits."""

        @cache
        def attempt(factor: float) -> Plan | None:
            return planner([self._as_reserved(model, factor) for model in self._models])

        factors = _FACTORS if GPU in self.devices else _FACTORS[-1:]
        kept = (model.running for model in self._models if isinstance(model, KeptModel))
        if (RAM in self.devices and self.ram_room <= 0) or any(map(self._must_restart, kept)):
            return None
        if not (loosest := attempt(factors[-1])):
            return None
        least = bisect_left(factors, True, key=lambda factor: attempt(factor) is not None)
        found = attempt(factors[least]) or loosest
        models = {m.name: self._with_claim(m, found.models[m.name], found) for m in self._models}
        return found.model_copy(update={"models": models})

    def _as_reserved(self, model: SizedModel, factor: float) -> SizedModel:
        if isinstance(model, KeptModel):
            return model
        same = {field.name: getattr(model, field.name) for field in fields(SizedModel)}
        return _Reserved(**same, real=model, scheme=self, factor=factor)

    def _must_restart(self, running: ModelPlan) -> bool:
        """A running model stays only if it is in the same ledgers and reserves enough for them."""
        sizes = {node.gpu_memory_bytes for node in self._hosts if node.gpus}
        claimed = running.claim.resident if running.claim else {}
        ledgers = {d for d in self.devices if d == RAM or 0 < running.num_gpus <= 1}
        return (
            claimed.keys() != ledgers
            or claimed.get(RAM, 0) > max(0, running.ram_bytes * self.ram_room)
            or (
                0 < running.num_gpus < 1
                and claimed.get(GPU, 0) > UNIT * running.num_gpus * min(map(self.gpu_room, sizes))
            )
        )

    def ram_parts(self, model: SizedModel) -> tuple[int, int]:
        """Its resident and its releasable bytes."""
        if kept := _kept_parts(model, RAM):
            return kept
        total_bytes = model.ram_bytes(self.kv_cap)
        if model.on_gpu or model.spec.sleep_after_s is None:
            return total_bytes, 0
        resident_bytes = min(total_bytes, _runtime_bytes(model))
        return resident_bytes, total_bytes - resident_bytes

    def gpu_parts(self, model: SizedModel, gpu_memory_bytes: int) -> tuple[float, float] | None:
        """The same, in parts of one GPU. None if it needs more than one."""
        if kept := _kept_parts(model, GPU):
            return kept[0] / UNIT, kept[1] / UNIT
        gpus = model.gpus_needed(gpu_memory_bytes, self.kv_cap) if model.reserves_gpu else None
        if gpus is None or gpus > 1:
            return None
        if model.spec.sleep_after_s is None:
            return gpus, 0
        usable_bytes = gpu_memory_bytes * USABLE_MEMORY
        resident = min(gpus, _runtime_bytes(model) / usable_bytes) if model.on_gpu else 0
        return resident, gpus - resident

    def _gpu_room(self, gpu_memory_bytes: int) -> float:
        """The part of a GPU that resident parts may fill."""
        parts = filter(None, (self.gpu_parts(model, gpu_memory_bytes) for model in self._models))
        return 1 - max((releasable for _, releasable in parts), default=0)

    def _with_claim(self, model: SizedModel, planned: ModelPlan, plan: Plan) -> ModelPlan:
        capacity, resident, releasable, most = {}, {}, {}, planned.max_replicas
        if RAM in self.devices:
            if len(self._hosts) == 1:  # otherwise each replica asks Ray about its own node
                capacity[RAM] = self._hosts[0].ram_bytes
            resident[RAM], releasable[RAM] = self.ram_parts(model)
            awake_bytes = resident[RAM] + releasable[RAM]
            most = min(most, sum(node.ram_bytes // awake_bytes for node in self._hosts))
        pool = plan.pools[planned.pool] if planned.pool and GPU in self.devices else None
        if pool and (parts := self.gpu_parts(model, pool.gpu_memory_bytes)):
            capacity[GPU] = UNIT
            resident[GPU], releasable[GPU] = (math.floor(UNIT * part + 1e-6) for part in parts)
            most = min(most, sum(pool.gpus_per_node) * math.floor(1 / sum(parts)))
        if not resident:
            return planned
        claim = Claim(capacity, resident, {device: n for device, n in releasable.items() if n})
        # More replicas than can be awake at once would only take turns with each other.
        most = max(most, planned.min_replicas, 1)
        return planned.model_copy(update={"claim": claim, "max_replicas": most})


def _kept_parts(model: SizedModel, device: str) -> tuple[int, int] | None:
    claim = model.running.claim if isinstance(model, KeptModel) else None
    if claim is None or device not in claim.resident:
        return None
    return claim.resident[device], claim.releasable.get(device, 0)


def _runtime_bytes(model: SizedModel) -> int:
    return max(descriptor_of(s.backend).runtime_bytes[s.device] for s in model.wanted)


@dataclass(frozen=True, kw_only=True)
class _Reserved(SizedModel):
    """A model as Ray is to count it. Its replicas still run with their real shares."""

    real: SizedModel
    scheme: Oversubscription
    factor: float

    def ram_bytes(self, kv_cap: int) -> int:
        if RAM not in self.scheme.devices:
            return self.real.ram_bytes(kv_cap)
        return math.ceil(self.scheme.ram_parts(self.real)[0] / self.scheme.ram_room)

    def gpus_needed(self, gpu_memory_bytes: int, kv_cap: int) -> float | None:
        parts = GPU in self.scheme.devices and self.scheme.gpu_parts(self.real, gpu_memory_bytes)
        if not parts:
            return self.real.gpus_needed(gpu_memory_bytes, kv_cap)
        (resident, releasable), room = parts, self.scheme.gpu_room(gpu_memory_bytes)
        if resident > room:
            return 1  # a GPU to itself
        reserved = (resident and resident / room) + releasable / self.factor
        return min(1, math.ceil(UNIT * reserved) / UNIT)

    def shares(self, gpus: float, budget_bytes: float, threads: int | None) -> tuple[Share, ...]:
        scheme = self.scheme
        if not self.on_gpu and RAM in scheme.devices:
            budget_bytes = sum(scheme.ram_parts(self.real))
        elif self.on_gpu and GPU in scheme.devices:
            usable_bytes = budget_bytes / gpus
            if parts := scheme.gpu_parts(self.real, round(usable_bytes / USABLE_MEMORY)):
                gpus, budget_bytes = sum(parts), math.ceil(sum(parts) * usable_bytes)
        return self.real.shares(gpus, budget_bytes, threads)
