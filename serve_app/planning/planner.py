"""Makes the plan: sizes the models, packs them onto GPUs, then deals out CPUs, RAM and replicas.

An accepted plan guarantees that Ray can place every minimum at once, and any one deployment's
maximum beside the others' minimums. Maximums compete for the rest: see `autoscaler`.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from deployments.shares import USABLE_MEMORY, PlanError
from deployments.specs import ModelSpec
from serve_app.planning.gpu_packing import Pool, label_selector, pack
from serve_app.planning.model_needs import KV_CAPS, SizedModel, gib, size_models
from serve_app.planning.nodes import Cluster, Node
from serve_app.planning.placement import RAM_UNIT_BYTES, UNIT, Resources, find_stranded, units
from serve_app.planning.plan import TARGET_LOAD, IngressPlan, ModelPlan, Plan, PoolPlan

__all__ = ["PlanError", "make_plan", "plan_sized"]

_OWN_CORES = 8  # of a CPU replica, where the cluster has that many to spare for each
_SHARED_CORES = 0.25  # what a replica reserves otherwise; it then runs on all its node's cores
_CORES_PER_GPU = 4
_GPU_REPLICA_THREADS = 2
_MOST_REPLICAS = 1024
_MOST_INGRESSES = 32


@dataclass(frozen=True)
class _Booking:
    """What one deployment asks of Ray."""

    replica: Resources
    ram_bytes: int
    least: int
    most: int | None  # None: as many as fit


def make_plan(models: Mapping[str, ModelSpec], cluster: Cluster) -> Plan:
    """Raises PlanError if the fleet cannot run. Models that cannot be read go into `failed`."""
    sized, failed = size_models(models, cluster)
    return plan_sized(sized, cluster).model_copy(update={"failed": failed})


def plan_sized(models: Sequence[SizedModel], cluster: Cluster) -> Plan:
    hosts = [node for node in cluster.nodes if node.cpus or node.gpus]
    if not any(node.cpus for node in hosts):
        raise PlanError(
            "no node has CPUs for replicas. Describe those yet to start in args.cluster"
        )
    packed = pack([model for model in models if model.reserves_gpu], hosts)
    pools = {f"pool-{number}": pool for number, pool in enumerate(packed, 1)}
    kv_cap = _kv_cap_for_ram(models, hosts)
    bookings, most = _book(models, pools, hosts, kv_cap)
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
            )
            for name, pool in pools.items()
        },
        cpus=sum(node.cpus for node in hosts),
        ram_bytes=sum(node.ram_bytes for node in hosts),
    )


def _kv_cap_for_ram(models: Sequence[SizedModel], hosts: Sequence[Node]) -> int:
    """The largest KV budget with which the CPU models fit into RAM."""
    total_bytes = sum(node.ram_bytes for node in hosts)
    node_bytes = max(node.ram_bytes for node in hosts)
    for kv_cap in KV_CAPS:
        sizes = [(model.ram_bytes(kv_cap), model.spec.replicas.min) for model in models]
        need = sum(size * count for size, count in sizes)
        need += max((size for size, count in sizes if not count), default=0)
        largest = max(sizes, default=(0, 0))[0]
        if need <= total_bytes and largest <= node_bytes:
            return kv_cap
    what, need, room = (
        ("a replica", largest, node_bytes)
        if largest > node_bytes
        else ("the fleet", need, total_bytes)
    )
    listing = ", ".join(
        f"{model.name} {max(count, 1)} × {gib(size)}"
        for model, (size, count) in zip(models, sizes, strict=True)
    )
    raise PlanError(
        f"{what} needs {gib(need)} of RAM ({listing}) and can have {gib(room)}: "
        f"{gib(need - room)} short. Add memory, lower replicas.min or max_context, or set "
        "`quantization` or `dtype: bfloat16`"
    )


def _book(
    models: Sequence[SizedModel], pools: Mapping[str, Pool], hosts: Sequence[Node], kv_cap: int
) -> tuple[list[_Booking], list[int]]:
    """Each model's booking and the ingress's, with their maximums.

    CPUs that the user left open are reserved as generously as is possible at no cost in replicas.
    """
    nodes = [
        Resources(
            gpu=node.gpus * UNIT,
            cpu=units(node.cpus),
            ram=node.ram_bytes // RAM_UNIT_BYTES,
            pool=next((name for name, pool in pools.items() if node in pool.nodes), None),
        )
        for node in hosts
    ]
    ram_bytes = sum(node.ram_bytes for node in hosts)

    def bookings(scale: float, own_cores: bool = False) -> list[_Booking]:
        found = [_model_booking(m, pools, hosts, kv_cap, scale, own_cores) for m in models]
        cores = int(sum(node.cpus for node in hosts))
        ingress = Resources(cpu=units(_SHARED_CORES * scale))
        return [*found, _Booking(ingress, 0, 1, min(max(2, cores // 4), _MOST_INGRESSES))]

    lightest = bookings(0)
    lightest_most = _most_replicas(lightest, nodes, ram_bytes)
    if lightest_most is None:
        raise PlanError(_why_cpus_or_ram_do_not_fit(models, lightest, nodes))
    for attempt in (bookings(1, own_cores=True), *(bookings(0.5**step) for step in range(8))):
        most = _most_replicas(attempt, nodes, ram_bytes)
        if most and all(
            count >= possible or (booking.most is None and not booking.replica.gpu)
            for booking, count, possible in zip(attempt, most, lightest_most, strict=True)
        ):
            return attempt, most
    return lightest, lightest_most


def _model_booking(
    model: SizedModel,
    pools: Mapping[str, Pool],
    hosts: Sequence[Node],
    kv_cap: int,
    scale: float,
    own_cores: bool,
) -> _Booking:
    spec, ram_bytes = model.spec, model.ram_bytes(kv_cap)
    pool = next((name for name in pools if model.name in pools[name].shares), None)
    most = spec.replicas.max
    if pool:
        gpu = pools[pool].shares[model.name]
        spare_per_gpu = min(node.cpus / node.gpus / 2 for node in pools[pool].nodes)
        cpu = int(gpu * min(spare_per_gpu, _CORES_PER_GPU) * scale)
    else:
        gpu, cpu = 0, units(_OWN_CORES if own_cores else _SHARED_CORES * scale)
        if most is None and spec.cpus is None and not own_cores:
            most = max(spec.replicas.min, len(hosts))  # more would only split the same cores
    ram = -(-ram_bytes // RAM_UNIT_BYTES) if len(hosts) > 1 and not model.on_gpu else 0
    replica = Resources(gpu, cpu if spec.cpus is None else units(spec.cpus), ram, pool)
    if most is None and not gpu and spec.cpus is not None:
        # However little it reserves, a replica keeps a core busy.
        most = max(spec.replicas.min, 1, sum(int(node.cpus / max(spec.cpus, 1)) for node in hosts))
    return _Booking(replica, ram_bytes, spec.replicas.min, most)


def _minimums(bookings: Sequence[_Booking]) -> Counter[Resources]:
    replicas: Counter[Resources] = Counter()
    for booking in bookings:
        replicas[booking.replica] += booking.least
    return replicas


def _most_replicas(
    bookings: Sequence[_Booking], nodes: Sequence[Resources], ram_bytes: int
) -> list[int] | None:
    """How many of each fit beside the others' minimums. None if any has too little room."""
    always = _minimums(bookings)
    if find_stranded(nodes, always):
        return None
    spare_bytes = ram_bytes - sum(booking.ram_bytes * booking.least for booking in bookings)

    @cache
    def room_for(replica: Resources) -> int:
        def strands(extra: int) -> bool:
            return find_stranded(nodes, always + Counter({replica: extra})) is not None

        return bisect_left(range(1, _MOST_REPLICAS), True, key=strands)

    most = []
    for booking in bookings:
        extra = min(room_for(booking.replica), spare_bytes // max(booking.ram_bytes, 1))
        most.append(min(booking.least + extra, booking.most or _MOST_REPLICAS))
    return most if all(most) else None


def _why_cpus_or_ram_do_not_fit(
    models: Sequence[SizedModel], bookings: Sequence[_Booking], nodes: Sequence[Resources]
) -> str:
    asked = list(zip(models, bookings, strict=False))
    without_ram = [replace(b, replica=replace(b.replica, ram=0)) for b in bookings]
    if _most_replicas(without_ram, nodes, 1 << 60):
        listing = ", ".join(
            f"{m.name} {max(b.least, 1)} × {gib(b.ram_bytes)}" for m, b in asked if b.replica.ram
        )
        return (
            f"Ray may spread the CPU models ({listing}) so that one finds no node with enough RAM. "
            "Add a node, lower replicas.min or max_context, or set `quantization`"
        )
    listing = ", ".join(
        f"{m.name} {max(b.least, 1)} × {m.spec.cpus:g}" for m, b in asked if m.spec.cpus
    )
    need = sum(b.replica.cpu * b.least for b in bookings)
    need += max((b.replica.cpu for b in bookings if not b.least), default=0)
    short = (need - sum(node.cpu for node in nodes)) / UNIT
    problem = f"{short:g} more than the cluster has" if short > 0 else "and one may find no node"
    return f"the fleet reserves {need / UNIT:g} CPUs ({listing}), {problem}. Lower or remove `cpus`"


def _model_plan(
    model: SizedModel,
    booking: _Booking,
    most: int,
    pools: Mapping[str, Pool],
    hosts: Sequence[Node],
) -> ModelPlan:
    spec, replica = model.spec, booking.replica
    gpus, cpus = replica.gpu / UNIT, replica.cpu / UNIT
    pool = pools[replica.pool] if replica.pool else None
    threads = None
    if spec.cpus or (cpus >= _OWN_CORES and not model.on_gpu):
        threads = max(1, math.floor(cpus))
    elif model.on_gpu:
        threads = max(_GPU_REPLICA_THREADS, math.floor(cpus))
    budget_bytes = float(booking.ram_bytes)
    if pool and model.on_gpu:
        budget_bytes = gpus * pool.gpu_memory_bytes * USABLE_MEMORY
    share, *fallbacks = model.shares(gpus, budget_bytes, threads)

    notes = []
    if share.max_context < (wanted := model.wanted[0].max_context):
        notes.append(f"max_context is lowered from {wanted} to {share.max_context} to fit")
    if most < (spec.replicas.max or 0):
        notes.append(f"replicas.max is lowered from {spec.replicas.max} to the {most} that fit")
    wants_gpu = spec.device == "auto" and spec.gpu_fraction != 0
    if wants_gpu and not model.on_gpu and any(node.gpus for node in hosts):
        has_gpu = any(node.gpu_memory_bytes for node in hosts)
        cause = f"{share.backend} is a CPU build" if has_gpu else "nvidia-smi shows no GPU"
        notes.append(f"runs on the CPU, because {cause}")
    return ModelPlan(
        kind=spec.kind,
        backend=share.backend,
        num_gpus=gpus,
        num_cpus=cpus,
        memory_bytes=max(each.memory_bytes for each in (share, *fallbacks)),
        min_replicas=booking.least,
        max_replicas=most,
        target_ongoing_requests=max(1, share.max_concurrency * TARGET_LOAD),
        priority=spec.priority,
        latency_target_ms=spec.latency_target_ms,
        share=share,
        fallback_shares=tuple(fallbacks),
        pool=replica.pool,
        label_selector=label_selector(pool, hosts) if pool else {},
        ram_bytes=booking.ram_bytes,
        reserves_ram=bool(replica.ram),
        notes=tuple(notes),
    )
