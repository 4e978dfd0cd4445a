"""Deals out CPUs, RAM and replica bounds, once each model has its GPU fraction."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from deployments.sizing.shares import PlanError
from serve_app.planning.gpu_packing import Pool
from serve_app.planning.model_needs import (
    KV_CAPS,
    KeptModel,
    SizedModel,
    gib,
)
from serve_app.planning.nodes import Node
from serve_app.planning.placement import RAM_UNIT_BYTES, UNIT, Resources, find_stranded, units

OWN_CORES = 8  # of a CPU replica, where the cluster has that many to spare for each
_SHARED_CORES = 0.25  # what a replica reserves otherwise; it then runs on all its node's cores
_CORES_PER_GPU = 4
_MOST_REPLICAS = 1024
_MOST_INGRESSES = 32


@dataclass(frozen=True)
class Booking:
    """What one deployment asks of Ray."""

    replica: Resources
    ram_bytes: int
    least: int
    most: int | None  # None: as many as fit


def kv_cap_for_ram(models: Sequence[SizedModel], hosts: Sequence[Node]) -> int:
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


def book(
    models: Sequence[SizedModel],
    pools: Mapping[str, Pool],
    hosts: Sequence[Node],
    kv_cap: int,
    ingress_cpus: float | None,
    is_frugal: bool,
) -> tuple[list[Booking], list[int]]:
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

    def bookings(scale: float, own_cores: bool = False) -> list[Booking]:
        found = [_model_booking(m, pools, hosts, kv_cap, scale, own_cores) for m in models]
        cores = int(sum(node.cpus for node in hosts))
        ingress = Resources(
            cpu=units(_SHARED_CORES * scale if ingress_cpus is None else ingress_cpus)
        )
        return [*found, Booking(ingress, 0, 1, min(max(2, cores // 4), _MOST_INGRESSES))]

    lightest = bookings(0)
    lightest_most = _most_replicas(lightest, nodes, ram_bytes)
    if lightest_most is None:
        raise PlanError(_why_cpus_or_ram_do_not_fit(models, lightest, nodes))
    scales = [] if is_frugal else [0.5**step for step in range(8)]
    for attempt in (bookings(1, own_cores=True), *map(bookings, scales)):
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
) -> Booking:
    spec, ram_bytes = model.spec, model.ram_bytes(kv_cap)
    pool = next((name for name in pools if model.name in pools[name].fractions), None)
    most = spec.replicas.max
    kept = model.running if isinstance(model, KeptModel) else None
    if kept:
        own_cores = kept.num_cpus >= OWN_CORES
    if pool:
        gpu = pools[pool].fractions[model.name]
        spare_per_gpu = min(node.cpus / node.gpus / 2 for node in pools[pool].nodes)
        cpu = int(gpu * min(spare_per_gpu, _CORES_PER_GPU) * scale)
    else:
        gpu, cpu = 0, units(OWN_CORES if own_cores else _SHARED_CORES * scale)
        if most is None and spec.cpus is None and not own_cores:
            most = max(spec.replicas.min, len(hosts))  # more would only split the same cores
    ram = -(-ram_bytes // RAM_UNIT_BYTES) if len(hosts) > 1 and not model.on_gpu else 0
    replica = Resources(gpu, cpu if spec.cpus is None else units(spec.cpus), ram, pool)
    if kept:
        replica = replace(replica, cpu=units(kept.num_cpus))
    if most is None and not gpu and spec.cpus is not None:
        # However little it reserves, a replica keeps a core busy.
        most = max(spec.replicas.min, 1, sum(int(node.cpus / max(spec.cpus, 1)) for node in hosts))
    return Booking(replica, ram_bytes, spec.replicas.min, most)


def _minimums(bookings: Sequence[Booking]) -> Counter[Resources]:
    replicas: Counter[Resources] = Counter()
    for booking in bookings:
        replicas[booking.replica] += booking.least
    return replicas


def _most_replicas(
    bookings: Sequence[Booking], nodes: Sequence[Resources], ram_bytes: int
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
    models: Sequence[SizedModel], bookings: Sequence[Booking], nodes: Sequence[Resources]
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
