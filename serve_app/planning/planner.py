"""Makes the plan: sizes the models, packs them onto GPUs, then deals out CPUs, RAM and replicas.

An accepted plan guarantees that Ray can place every minimum at once, and any one deployment's
maximum beside the others' minimums. Maximums compete for the rest: see `autoscaling`.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from deployments.protocol.budgets import USABLE_MEMORY
from deployments.protocol.specs import ModelSpec
from deployments.sizing.shares import PlanError, expected_info, share_notes
from serve_app.planning.booking import OWN_CORES, Booking, book, kv_cap_for_ram
from serve_app.planning.gpu_packing import GpuShortage, Pool, label_selector, pack
from serve_app.planning.kv_growth import with_spare_room_for_kv
from serve_app.planning.model_needs import (
    KeptModel,
    SizedModel,
    may_choose_device,
    moved_to_cpu,
    size_models,
)
from serve_app.planning.nodes import Cluster, Node
from serve_app.planning.placement import UNIT
from serve_app.planning.plan import TARGET_LOAD, IngressPlan, ModelPlan, Plan, PoolPlan
from serve_app.planning.sleep_sharing import plan_with_turns

__all__ = ["PlanError", "fit_devices", "make_plan", "plan_sized"]

_GPU_REPLICA_THREADS = 2
_MOST_PARAMETERS_ON_CPU = 3e9  # a larger model is so slow there that a refusal is more useful


def make_plan(models: Mapping[str, ModelSpec], cluster: Cluster) -> Plan:
    """Raises PlanError if the fleet cannot run. Models that cannot be read go into `failed`."""
    sized, failed = size_models(models, cluster)
    plan = plan_sized(fit_devices(sized, cluster), cluster)
    return plan.model_copy(update={"failed": {name: str(error) for name, error in failed.items()}})


def fit_devices(models: Sequence[SizedModel], cluster: Cluster) -> list[SizedModel]:
    """Move small `device: auto` models to the CPU until the rest fit. One keeps a GPU."""

    def gpus_hold(some: Sequence[SizedModel]) -> bool:
        with suppress(GpuShortage):
            pack([model for model in some if model.reserves_gpu], cluster.nodes)
            return True
        return False

    if gpus_hold(models):
        return list(models)
    with suppress(PlanError):
        if any(model.spec.sleep_after_s is not None for model in models):
            plan_sized(models, cluster)
            return list(models)
    fleet = {model.name: model for model in models}
    movable = [
        m
        for m in models
        if m.on_gpu and may_choose_device(m.spec) and m.shape.parameters <= _MOST_PARAMETERS_ON_CPU
    ]
    # First what no GPU holds; then the lowest priority; then the smallest, which loses least.
    movable.sort(key=lambda m: (gpus_hold([m]), m.spec.priority, m.shape.parameters))
    for model in movable:
        with suppress(PlanError):
            fleet[model.name] = moved_to_cpu(model, cluster)
            if any(each.on_gpu for each in fleet.values()):
                plan_sized(list(fleet.values()), cluster)
                return list(fleet.values())
    return list(models)  # to be refused for what the GPUs lack


def plan_sized(
    models: Sequence[SizedModel],
    cluster: Cluster,
    ingress_cpus: float | None = None,
    is_frugal: bool = False,
) -> Plan:
    """A frugal plan hands out nothing that is merely spare, to leave room for a replacement.

    Sleepers take turns only in a fleet that does not fit otherwise, or in which some do already.
    """
    frugal = partial(_plan, cluster=cluster, ingress_cpus=ingress_cpus, is_frugal=True)
    try:
        if any(isinstance(model, KeptModel) and model.running.claim for model in models):
            raise PlanError("the running models reserve less memory than they use")
        return frugal(models, is_frugal=is_frugal)
    except PlanError:
        if shared := plan_with_turns(models, cluster, frugal):
            return shared
        raise


def _plan(
    models: Sequence[SizedModel], cluster: Cluster, ingress_cpus: float | None, is_frugal: bool
) -> Plan:
    hosts = [node for node in cluster.nodes if node.cpus or node.gpus]
    if not any(node.cpus for node in hosts):
        raise PlanError(
            "no node has CPUs for replicas. Describe those yet to start in args.cluster"
        )
    packed = pack([model for model in models if model.reserves_gpu], hosts)
    if not is_frugal:
        packed = [with_spare_room_for_kv(pool, models) for pool in packed]
    pools = {f"pool-{number}": pool for number, pool in enumerate(packed, 1)}
    kv_cap = kv_cap_for_ram(models, hosts)
    bookings, most = book(models, pools, hosts, kv_cap, ingress_cpus, is_frugal)
    ingress = bookings[-1]
    return Plan(
        models={
            model.name: _model_plan(model, booking, count, pools, hosts)
            for model, booking, count in zip(models, bookings, most, strict=False)
        },
        ingress=IngressPlan(
            num_cpus=ingress.replica.cpu / UNIT, min_replicas=ingress.least, max_replicas=most[-1]
        ),
        pools={
            name: PoolPlan(
                gpus_per_node=tuple(node.gpus for node in pool.nodes),
                gpu_memory_bytes=pool.gpu_memory_bytes,
                nodes=tuple(i for i, node in enumerate(cluster.nodes) if node in pool.nodes),
            )
            for name, pool in pools.items()
        },
        cpus=sum(node.cpus for node in hosts),
        ram_bytes=sum(node.ram_bytes for node in hosts),
        cluster=cluster,
    )


def _model_plan(
    model: SizedModel,
    booking: Booking,
    most: int,
    pools: Mapping[str, Pool],
    hosts: Sequence[Node],
) -> ModelPlan:
    spec, replica = model.spec, booking.replica
    if isinstance(model, KeptModel):
        scaling = _scaling(spec, most, model.running.notes)
        return model.running.model_copy(update=scaling | {"pool": replica.pool})
    gpus, cpus = replica.gpu / UNIT, replica.cpu / UNIT
    pool = pools[replica.pool] if replica.pool else None
    threads = None
    if spec.cpus or (cpus >= OWN_CORES and not model.on_gpu):
        threads = max(1, math.floor(cpus))
    elif model.on_gpu:
        threads = max(_GPU_REPLICA_THREADS, math.floor(cpus))
    budget_bytes = float(booking.ram_bytes)
    if pool and model.on_gpu:
        budget_bytes = gpus * pool.gpu_memory_bytes * USABLE_MEMORY
    share, *fallbacks = model.shares(gpus, budget_bytes, threads)

    expected, notes = expected_info(spec, model.shape, share), share_notes(spec, model.shape, share)
    if share.max_context < (wanted := model.wanted[0].max_context):
        notes.append(f"max_context is lowered from {wanted} to {share.max_context} to fit")
    if model.backend_note:
        notes.append(model.backend_note)
    if model.cpu_reason:
        notes.append(f"runs on the CPU, because {model.cpu_reason}")
    return ModelPlan(
        kind=spec.kind,
        backend=share.backend,
        num_gpus=gpus,
        num_cpus=cpus,
        memory_bytes=max(each.memory_bytes for each in (share, *fallbacks)),
        target_ongoing_requests=max(1, share.max_concurrency * TARGET_LOAD),
        share=share,
        fallback_shares=tuple(fallbacks),
        pool=replica.pool,
        label_selector=label_selector(pool, hosts) if pool else {},
        ram_bytes=booking.ram_bytes,
        reserves_ram=bool(replica.ram),
        batches=expected.batches,
        batches_reason=expected.batches_reason,
        kernels=expected.kernels,
        kernels_reason=expected.kernels_reason,
        **_scaling(spec, most, notes),
    )


def _scaling(spec: ModelSpec, most: int, notes: Sequence[str]) -> dict[str, Any]:
    """The part of a model's plan that changes in place."""
    notes = [note for note in notes if not note.startswith("replicas.max")]
    if most < (spec.replicas.max or 0):
        notes.append(f"replicas.max is lowered from {spec.replicas.max} to the {most} that fit")
    return {
        "min_replicas": spec.replicas.min,
        "max_replicas": most,
        "priority": spec.priority,
        "sleep_after_s": spec.sleep_after_s,
        "latency_target_ms": spec.latency_target_ms,
        "notes": tuple(notes),
    }
