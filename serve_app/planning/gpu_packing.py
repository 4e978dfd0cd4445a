"""Gives each model a pool of GPUs and a fraction of one, such that Ray can always place them.

GPUs of one size form a pool. Fractions are rounded up to the least wasteful set of sizes that
`placement` can prove safe. If there is none, large and small models get separate nodes. If that
fails too, KV budgets shrink and the search repeats. A kept model's fraction and nodes are fixed.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from deployments.protocol.budgets import USABLE_MEMORY
from deployments.sizing.shares import LEAST_CONTEXT, PlanError
from serve_app.planning.model_needs import KV_CAPS, KeptModel, SizedModel, gib
from serve_app.planning.nodes import NODE_ID_LABEL, Node
from serve_app.planning.placement import MOST_PER_GPU, UNIT, may_strand_on_gpus, units

FINEST_FRACTION = UNIT // 100
_ACCELERATOR_LABEL = "ray.io/accelerator-type"


@dataclass(frozen=True)
class Pool:
    nodes: tuple[Node, ...]
    fractions: Mapping[str, int] = field(default_factory=dict)  # in UNITs, by model

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.nodes)

    @property
    def gpu_memory_bytes(self) -> int:
        return min(node.gpu_memory_bytes for node in self.nodes)


@dataclass(frozen=True)
class GpuNeed:
    """What one model needs of one pool."""

    name: str
    size: int  # in UNITs
    is_fixed: bool  # by the user's gpu_fraction, or because the model is kept
    replicas: int  # the minimum
    is_kept: bool = False
    held: tuple[int, int] = (0, 0)  # the size and the minimum that it has in this pool now


def pack(models: Sequence[SizedModel], nodes: Sequence[Node]) -> list[Pool] | None:
    """Pools that hold every model's minimum, and one replica more of any that may be at zero.

    None if there are none: `explain_shortage` says why.
    """
    models = [model for model in models if model.reserves_gpu]
    pools = _empty_pools(models, nodes)
    if _why_a_model_has_no_pool(models, pools):
        return None
    for kv_cap in KV_CAPS:
        for spread in (True, False)[: len(pools) or 1]:
            assigned = zip(pools, _assign(models, pools, kv_cap, spread), strict=True)
            packed = [_divide(pool, needs) or _split(pool, needs) for pool, needs in assigned]
            if all(packed):
                return [pool for parts in packed for pool in parts]
    return None


def explain_shortage(models: Sequence[SizedModel], nodes: Sequence[Node]) -> str:
    models = [model for model in models if model.reserves_gpu]
    pools = _empty_pools(models, nodes)
    return _why_a_model_has_no_pool(models, pools) or _why_fleet_does_not_fit(models, pools)


def _empty_pools(models: Sequence[SizedModel], nodes: Sequence[Node]) -> list[Pool]:
    """The GPU nodes, grouped by the size of their GPUs and by the kept models that run on them."""
    selectors = [m.running.label_selector for m in models if isinstance(m, KeptModel)]
    groups: dict[tuple[int, ...], list[Node]] = {}
    for node in nodes:
        if node.gpus:  # GPUs of one type can differ by a few MiB
            key = round(node.gpu_memory_bytes / (1 << 30)), *map(node.matches, selectors)
            groups.setdefault(key, []).append(node)
    return [Pool(tuple(groups[key])) for key in sorted(groups)]


def label_selector(pool: Pool, nodes: Sequence[Node]) -> dict[str, str]:
    """Ray labels that keep a replica off the GPU nodes outside its pool."""
    others = [node for node in nodes if node.gpus and node not in pool.nodes]
    if not others:
        return {}
    common = {
        key: {node.labels[key] for node in pool.nodes}
        for key in sorted(pool.nodes[0].labels)
        if key != NODE_ID_LABEL and all(key in node.labels for node in pool.nodes)
    }
    selectors = {key: f"in({','.join(sorted(values))})" for key, values in common.items()}
    for key, values in common.items():
        if all(node.labels.get(key) not in values for node in others):
            return {key: selectors[key]}
    if not all(NODE_ID_LABEL in node.labels for node in others):
        raise PlanError("args.cluster has GPUs of several sizes. Give each group its own `labels`")
    # Naming the nodes to avoid, not those to use, lets the replacement of a lost node serve.
    avoided = ",".join(node.labels[NODE_ID_LABEL] for node in others)
    same_type = {key: value for key, value in selectors.items() if key == _ACCELERATOR_LABEL}
    return same_type | {NODE_ID_LABEL: f"!in({avoided})"}


def gpu_need(model: SizedModel, pool: Pool, kv_cap: int) -> GpuNeed | None:
    gpus = model.gpus_needed(pool.gpu_memory_bytes, kv_cap)
    if gpus is None or gpus > max(node.gpus for node in pool.nodes):
        return None
    is_kept, running = isinstance(model, KeptModel), model.running
    held = (0, 0)
    if running and running.num_gpus and all(n.matches(running.label_selector) for n in pool.nodes):
        held = units(running.num_gpus), running.min_replicas
    elif is_kept:
        return None
    is_fixed = is_kept or bool(model.spec.gpu_fraction)
    size = max(1, units(gpus)) if is_fixed else math.ceil(gpus * UNIT)
    return GpuNeed(model.name, size, is_fixed, model.spec.replicas.min, is_kept, held)


def _load(needs: Sequence[GpuNeed]) -> int:
    """The minimums, and the largest replica that may have to start from zero."""
    waking = max((need.size for need in needs if not need.replicas), default=0)
    return waking + sum(need.size * need.replicas for need in needs)


def _assign(
    models: Sequence[SizedModel], pools: Sequence[Pool], kv_cap: int, spread: bool
) -> list[list[GpuNeed]]:
    """Largest model first, to the pool with most room, or else to the smallest GPUs with room."""
    assigned: list[list[GpuNeed]] = [[] for _ in pools]
    for model in sorted(
        models, key=lambda m: (not isinstance(m, KeptModel), -m.memory_bytes(kv_cap))
    ):
        options = []
        for index, pool in enumerate(pools):
            if need := gpu_need(model, pool, kv_cap):
                needs = [*assigned[index], need]
                is_full = len(pools) > 1 and not _divide(pool, needs)
                use = sum(n.size * max(n.replicas, 1) for n in needs) / pool.gpus if spread else 0
                options.append((is_full, max(need.size, UNIT), use, index, need))
        *_, index, need = min(options)
        assigned[index].append(need)
    return assigned


def _divide(pool: Pool, needs: Sequence[GpuNeed]) -> list[Pool]:
    """The pool with its fractions, or nothing if no rounding is safe."""
    if _load(needs) > pool.gpus * UNIT:
        return []
    tight = {_round_up(needs, range(step, UNIT + 1, step)) for step in (FINEST_FRACTION, 10)}
    nested = {_round_up(needs, sizes) for sizes in NESTED_SIZES}

    def cost(fractions: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
        return sum(s * max(n.replicas, 1) for s, n in zip(fractions, needs, strict=True)), fractions

    # One GPU cannot fragment. On several, sizes that nest leave room for more replicas later.
    candidates = [
        *(sorted(nested, key=cost) if pool.gpus > 1 else ()),
        *sorted(tight, reverse=True),
    ]
    for fractions in candidates:
        if is_safe(pool, needs, fractions):
            return [Pool(pool.nodes, {n.name: s for n, s in zip(needs, fractions, strict=True)})]
    return []


def _split(pool: Pool, needs: Sequence[GpuNeed]) -> list[Pool]:
    """Two pools, so that small replicas cannot spread over the GPUs that large ones need."""
    nodes = sorted(pool.nodes, key=lambda node: -node.gpus)
    can_split = all(NODE_ID_LABEL in n.labels for n in nodes) and not any(n.is_kept for n in needs)
    if _load(needs) > pool.gpus * UNIT or not can_split:
        return []
    for threshold in (UNIT, UNIT // 2, UNIT // 4, UNIT // 8):
        large = [need for need in needs if need.size > threshold]
        small = [need for need in needs if need.size <= threshold]
        if not large or not small:
            continue
        fair = len(nodes) * _load(large) / (_load(large) + _load(small))
        for cut in sorted(range(1, len(nodes)), key=lambda cut: abs(cut - fair)):
            first = _divide(Pool(tuple(nodes[:cut])), large)
            if first and (second := _divide(Pool(tuple(nodes[cut:])), small)):
                return first + second
    return []


def _round_up(needs: Sequence[GpuNeed], sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(
        n.size if n.is_fixed or n.size >= UNIT else next(size for size in sizes if size >= n.size)
        for n in needs
    )


def is_safe(pool: Pool, needs: Sequence[GpuNeed], fractions: Sequence[int]) -> bool:
    gpus_per_node = [node.gpus for node in pool.nodes]
    always: Counter[int] = Counter()
    for need, fraction in zip(needs, fractions, strict=True):
        always[fraction] += need.replicas
    waking = {
        fraction for need, fraction in zip(needs, fractions, strict=True) if not need.replicas
    }
    arriving = _sizes_without_a_place(needs, fractions)
    return not any(
        may_strand_on_gpus(gpus_per_node, size, together - Counter([size]), size not in arriving)
        for together in [+always, *(always + Counter([fraction]) for fraction in waking)]
        for size in together
    )


def _sizes_without_a_place(needs: Sequence[GpuNeed], fractions: Sequence[int]) -> set[int]:
    """The sizes that must find room wherever the kept replicas are."""
    if not any(need.is_kept for need in needs):
        return set()
    sizes, inherited = set(), set()
    for need, fraction in zip(needs, fractions, strict=True):
        if need.held[0] != fraction or need.held[1] < need.replicas:
            sizes.add(fraction)
        elif not need.is_kept:
            inherited.add(fraction)
    # Replicas that take their old version's places are safe, unless another size gets there first.
    return sizes | inherited if sizes or len(inherited) > 1 else set()


def _nested_sizes(counts: tuple[int, ...] = (1,)) -> Iterator[tuple[int, ...]]:
    """Every way to keep dividing a GPU, such as 1, 1/3, 1/6, 1/12. Smallest size first."""
    factors = [factor for factor in (2, 3, 5, 7) if counts[-1] * factor <= MOST_PER_GPU]
    if not factors:
        yield tuple(UNIT // count for count in reversed(counts))
    for factor in factors:
        yield from _nested_sizes((*counts, counts[-1] * factor))


NESTED_SIZES = tuple(_nested_sizes())


def _why_a_model_has_no_pool(models: Sequence[SizedModel], pools: Sequence[Pool]) -> str | None:
    for model in models:
        if isinstance(model, KeptModel):
            reached = [p for p in pools if p.nodes[0].matches(model.running.label_selector)]
            if len(reached) != 1 or not gpu_need(model, reached[0], 0):
                return f"{model.name}: its nodes have changed"
    for model in models:
        if not any(gpu_need(model, pool, 0) for pool in pools):
            return f"{model.name}: {_why_no_replica_fits(model, pools)}"
    return None


def _why_no_replica_fits(model: SizedModel, pools: Sequence[Pool]) -> str:
    fraction = model.spec.gpu_fraction
    most_gpus = max((node.gpus for pool in pools for node in pool.nodes), default=0)
    if fraction and fraction > most_gpus:
        return (
            f"gpu_fraction is {fraction:g}, but no node has more than {most_gpus} GPUs. Lower or "
            "remove it, or describe the nodes that are yet to start in args.cluster"
        )

    def room_bytes(pool: Pool) -> float:
        most = max(node.gpus for node in pool.nodes)
        gpus = fraction or max(n for n in range(1, most + 1) if model.spans(n))
        return gpus * pool.gpu_memory_bytes * USABLE_MEMORY if gpus <= most else 0

    room = max(map(room_bytes, pools))
    need = model.memory_bytes(
        0, fraction or max(n for n in range(1, most_gpus + 1) if model.spans(n))
    )
    offer = f"gpu_fraction {fraction:g} gives" if fraction else "one node can give it"
    remedy = "Raise or remove gpu_fraction" if fraction else "Use larger GPUs or `device: cpu`"
    return (
        f"a replica needs {gib(need)} of GPU memory and {offer} {gib(room)}: "
        f"{gib(need - room)} short. {remedy}, or set `quantization` or a lower max_context"
    )


def _why_fleet_does_not_fit(models: Sequence[SizedModel], pools: Sequence[Pool]) -> str:
    assigned = zip(pools, _assign(models, pools, LEAST_CONTEXT, spread=False), strict=True)
    pool, needs = next((p, c) for p, c in assigned if not (_divide(p, c) or _split(p, c)))
    listing = ", ".join(
        f"{need.name} {max(need.replicas, 1)} × {need.size / UNIT:.3g}"
        for need in sorted(needs, key=lambda need: -need.size)
    )
    total = _load(needs) / UNIT
    if (short := total - pool.gpus) > 0:
        size = f" ({gib(short * pool.gpu_memory_bytes)})" if pool.gpu_memory_bytes else ""
        return (
            f"the fleet needs {total:.3g} GPUs ({listing}) and has {pool.gpus}: {short:.3g} short"
            f"{size}. Add GPUs, lower replicas.min or max_context, set `quantization`, or move a "
            "model to `device: cpu`"
        )
    return (
        f"the fleet's GPU fractions ({listing}) come to {total:.3g} of {pool.gpus} GPUs, but none "
        "can straddle two GPUs, and Ray may place them so that one finds no room. Add a GPU, lower "
        "replicas.min, or use fractions that divide a GPU and each other, such as 0.5 and 0.25"
    )
