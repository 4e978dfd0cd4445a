"""Makes the plan: sizes the models, packs them onto GPUs, then deals out CPUs, RAM and replicas.

An accepted plan guarantees that Ray can place every minimum at once, and any one deployment's
maximum beside the others' minimums. Maximums compete for the rest: see `autoscaling`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from deployments.protocol.budgets import USABLE_MEMORY
from deployments.protocol.specs import ModelSpec
from deployments.sizing.memory_estimate import estimate
from deployments.sizing.shares import PlanError, expected_info, share_notes
from deployments.sizing.step_limits import CONCURRENCY
from serve_app.planning.booking import OWN_CORES, Booking, book, kv_cap_for_ram
from serve_app.planning.gpu_packing import Pool, explain_shortage, label_selector, pack
from serve_app.planning.kv_growth import with_spare_room_for_kv
from serve_app.planning.model_needs import (
    KeptModel,
    SizedModel,
    may_choose_device,
    moved_to_cpu,
    size_models,
)
from serve_app.planning.nodes import Cluster, Node
from serve_app.planning.oversubscription import Oversubscription, oversubscriptions
from serve_app.planning.placement import UNIT
from serve_app.planning.plan import TARGET_LOAD, IngressPlan, ModelPlan, Plan, PoolPlan

_GPU_REPLICA_THREADS = 2
_MOST_PARAMETERS_ON_CPU = 3e9  # a larger model is so slow there that a refusal is more useful


@dataclass(frozen=True)
class _Relaxation:
    """One way to run the fleet: its models on their devices, and whether sleepers take turns."""

    models: Sequence[SizedModel]
    oversubscription: Oversubscription | None = None


def make_plan(models: Mapping[str, ModelSpec], cluster: Cluster) -> Plan:
    """Raises PlanError if the fleet cannot run. Models that cannot be read go into `failed`."""
    sized, failed = size_models(models, cluster)
    plan = plan_sized(sized, cluster, may_move=True)
    return plan.model_copy(update={"failed": {name: str(error) for name, error in failed.items()}})


def plan_sized(
    models: Sequence[SizedModel],
    cluster: Cluster,
    ingress_cpus: float | None = None,
    is_frugal: bool = False,
    may_move: bool = False,
) -> Plan:
    """The plan of the first relaxation that fits. Raises PlanError with what the first one lacks.

    A frugal plan hands out nothing that is merely spare, to leave room for a replacement.
    """
    refusals = []
    for relaxation in _relaxations(models, cluster, may_move):
        if isinstance(found := _attempt(relaxation, cluster, ingress_cpus, is_frugal), Plan):
            return found
        refusals.append(found)
    raise refusals[0]


def fits(models: Sequence[SizedModel], cluster: Cluster, ingress_cpus: float | None) -> bool:
    """Whether there is a frugal plan, with each model on the device that it has."""
    return any(
        isinstance(_attempt(relaxation, cluster, ingress_cpus, is_frugal=True), Plan)
        for relaxation in _relaxations(models, cluster, may_move=False)
    )


def fit_devices(models: Sequence[SizedModel], cluster: Cluster) -> Sequence[SizedModel]:
    """The models on the devices that `make_plan` would give them, or as they are if it cannot."""
    for relaxation in _relaxations(models, cluster, may_move=True):
        if isinstance(_attempt(relaxation, cluster, None, is_frugal=False), Plan):
            return relaxation.models
    return models


def _relaxations(
    models: Sequence[SizedModel], cluster: Cluster, may_move: bool
) -> Iterator[_Relaxation]:
    """The fleet as configured, then with its sleepers taking turns; then both again, each time
    with one more model moved to the CPU. Before each of these steps, vision towers are left out.
    """
    for moved in chain([models], _moves_to_cpu(models, cluster) if may_move else ()):
        fleets = _with_fewer_towers(moved)
        yield from map(_Relaxation, fleets)
        for fleet in fleets:
            yield from (_Relaxation(fleet, each) for each in oversubscriptions(fleet, cluster))


def _with_fewer_towers(models: Sequence[SizedModel]) -> list[Sequence[SizedModel]]:
    """With all, without each one, then without ever more. The lowest priority loses first."""
    seeing = sorted(
        (m for m in models if m.has_tower), key=lambda m: (m.spec.priority, -m.shape.parameters)
    )
    names = [model.name for model in seeing]
    losers = [[], *([name] for name in names), *(names[:n] for n in range(2, len(names) + 1))]
    return [[m.without_tower() if m.name in each else m for m in models] for each in losers]


def _moves_to_cpu(models: Sequence[SizedModel], cluster: Cluster) -> Iterator[list[SizedModel]]:
    """Small `device: auto` models leave GPUs that cannot hold the fleet. One model keeps a GPU."""

    def gpus_hold(some: Sequence[SizedModel]) -> bool:
        return pack([model.without_tower() for model in some], cluster.nodes) is not None

    if gpus_hold(models):
        return
    movable = [
        m
        for m in models
        if m.on_gpu and may_choose_device(m.spec) and m.shape.parameters <= _MOST_PARAMETERS_ON_CPU
    ]
    # First what no GPU holds; then the lowest priority; then the smallest, which loses least.
    movable.sort(key=lambda m: (gpus_hold([m]), m.spec.priority, m.shape.parameters))
    fleet = {model.name: model for model in models}
    for moved in filter(None, (moved_to_cpu(model, cluster) for model in movable)):
        fleet[moved.name] = moved
        if any(model.on_gpu for model in fleet.values()):
            yield list(fleet.values())


def _attempt(
    relaxation: _Relaxation, cluster: Cluster, ingress_cpus: float | None, is_frugal: bool
) -> Plan | PlanError:
    def plan(models: Sequence[SizedModel], is_frugal: bool) -> Plan | PlanError:
        try:
            return _plan(models, cluster, ingress_cpus, is_frugal)
        except PlanError as refusal:
            return refusal

    def frugal_plan(models: Sequence[SizedModel]) -> Plan | None:
        return found if isinstance(found := plan(models, is_frugal=True), Plan) else None

    if scheme := relaxation.oversubscription:
        return scheme.plan(frugal_plan) or PlanError("its sleepers do not fit by taking turns")
    if any(isinstance(model, KeptModel) and model.running.claim for model in relaxation.models):
        return PlanError("the running models reserve less memory than they use")
    return plan(relaxation.models, is_frugal)


def _plan(
    models: Sequence[SizedModel], cluster: Cluster, ingress_cpus: float | None, is_frugal: bool
) -> Plan:
    hosts = [node for node in cluster.nodes if node.cpus or node.gpus]
    if not any(node.cpus for node in hosts):
        raise PlanError(
            "no node has CPUs for replicas. Describe those yet to start in args.cluster"
        )
    if (packed := pack(models, hosts)) is None:
        raise PlanError(explain_shortage(models, hosts))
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
    # A share with room for wider steps takes a burst with them, and is no reason to scale later.
    usual_load = spec.max_concurrency or min(share.max_concurrency, CONCURRENCY[share.device])
    return ModelPlan(
        kind=spec.kind,
        backend=share.backend,
        num_gpus=gpus,
        num_cpus=cpus,
        memory_bytes=max(each.memory_bytes for each in (share, *fallbacks)),
        target_ongoing_requests=max(1, usual_load * TARGET_LOAD),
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
        execution=expected.execution,
        vision=expected.vision,
        vision_reason=expected.vision_reason,
        adapter_bytes=estimate(spec, model.shape, share).adapter_bytes,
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
