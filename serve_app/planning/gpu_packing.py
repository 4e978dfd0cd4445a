"""Gives each model a pool of GPUs and a share of one, such that Ray can always place them.

GPUs of one size form a pool. Shares are rounded up to the least wasteful set of sizes that
`placement` can prove safe. If there is none, large and small models get separate nodes. If that
fails too, KV budgets shrink and the search repeats.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from deployments.shares import LEAST_CONTEXT, USABLE_MEMORY, PlanError
from serve_app.planning.model_needs import KV_CAPS, SizedModel, gib
from serve_app.planning.nodes import NODE_ID_LABEL, Node
from serve_app.planning.placement import MOST_PER_GPU, UNIT, may_strand_on_gpus, units

_FINEST_SHARE = UNIT // 100
_ACCELERATOR_LABEL = "ray.io/accelerator-type"


@dataclass(frozen=True)
class Pool:
    nodes: tuple[Node, ...]
    shares: Mapping[str, int] = field(default_factory=dict)  # in UNITs, by model

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.nodes)

    @property
    def gpu_memory_bytes(self) -> int:
        return min(node.gpu_memory_bytes for node in self.nodes)


@dataclass(frozen=True)
class _Claim:
    name: str
    need: int  # in UNITs
    is_fixed: bool  # by the user's gpu_fraction
    replicas: int  # the minimum


def pack(models: Sequence[SizedModel], nodes: Sequence[Node]) -> list[Pool]:
    """Pools that hold every model's minimum, and one replica more of any that may be at zero."""
    by_size: dict[int, list[Node]] = {}
    for node in nodes:
        if node.gpus:  # GPUs of one type can differ by a few MiB
            by_size.setdefault(round(node.gpu_memory_bytes / (1 << 30)), []).append(node)
    pools = [Pool(tuple(by_size[size])) for size in sorted(by_size)]
    for model in models:
        if not any(_claim(model, pool, 0) for pool in pools):
            raise PlanError(f"{model.name}: {_why_no_replica_fits(model, pools)}")
    for kv_cap in KV_CAPS:
        for spread in (True, False)[: len(pools) or 1]:
            assigned = zip(pools, _assign(models, pools, kv_cap, spread), strict=True)
            packed = [_share(pool, claims) or _split(pool, claims) for pool, claims in assigned]
            if all(packed):
                return [pool for parts in packed for pool in parts]
    raise PlanError(_why_fleet_does_not_fit(models, pools))


def label_selector(pool: Pool, nodes: Sequence[Node]) -> dict[str, str]:
    """Ray labels that keep a replica off the GPU nodes outside its pool."""
    others = [node for node in nodes if node.gpus and node not in pool.nodes]
    if not others:
        return {}
    shared = {
        key: {node.labels[key] for node in pool.nodes}
        for key in sorted(pool.nodes[0].labels)
        if key != NODE_ID_LABEL and all(key in node.labels for node in pool.nodes)
    }
    selectors = {key: f"in({','.join(sorted(values))})" for key, values in shared.items()}
    for key, values in shared.items():
        if all(node.labels.get(key) not in values for node in others):
            return {key: selectors[key]}
    if not all(NODE_ID_LABEL in node.labels for node in others):
        raise PlanError("args.cluster has GPUs of several sizes. Give each group its own `labels`")
    # Naming the nodes to avoid, not those to use, lets the replacement of a lost node serve.
    avoided = ",".join(node.labels[NODE_ID_LABEL] for node in others)
    same_type = {key: value for key, value in selectors.items() if key == _ACCELERATOR_LABEL}
    return same_type | {NODE_ID_LABEL: f"!in({avoided})"}


def _claim(model: SizedModel, pool: Pool, kv_cap: int) -> _Claim | None:
    gpus = model.gpus_needed(pool.gpu_memory_bytes, kv_cap)
    if gpus is None or gpus > max(node.gpus for node in pool.nodes):
        return None
    is_fixed = bool(model.spec.gpu_fraction)
    need = max(1, units(gpus)) if is_fixed else math.ceil(gpus * UNIT)
    return _Claim(model.name, need, is_fixed, model.spec.replicas.min)


def _load(claims: Sequence[_Claim]) -> int:
    """The minimums, and the largest replica that may have to start from zero."""
    waking = max((claim.need for claim in claims if not claim.replicas), default=0)
    return waking + sum(claim.need * claim.replicas for claim in claims)


def _assign(
    models: Sequence[SizedModel], pools: Sequence[Pool], kv_cap: int, spread: bool
) -> list[list[_Claim]]:
    """Largest model first, to the pool with most room, or else to the smallest GPUs with room."""
    assigned: list[list[_Claim]] = [[] for _ in pools]
    for model in sorted(models, key=lambda model: -model.memory_bytes(kv_cap)):
        options = []
        for index, pool in enumerate(pools):
            if claim := _claim(model, pool, kv_cap):
                claims = [*assigned[index], claim]
                is_full = len(pools) > 1 and not _share(pool, claims)
                use = sum(c.need * max(c.replicas, 1) for c in claims) / pool.gpus if spread else 0
                options.append((is_full, max(claim.need, UNIT), use, index, claim))
        *_, index, claim = min(options)
        assigned[index].append(claim)
    return assigned


def _share(pool: Pool, claims: Sequence[_Claim]) -> list[Pool]:
    """The pool with its shares, or nothing if no rounding is safe."""
    if _load(claims) > pool.gpus * UNIT:
        return []
    tight = {_round_up(claims, range(step, UNIT + 1, step)) for step in (_FINEST_SHARE, 10)}
    nested = {_round_up(claims, sizes) for sizes in _NESTED_SIZES}

    def cost(shares: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
        return sum(s * max(c.replicas, 1) for s, c in zip(shares, claims, strict=True)), shares

    # One GPU cannot fragment. On several, sizes that nest leave room for more replicas later.
    candidates = [
        *(sorted(nested, key=cost) if pool.gpus > 1 else ()),
        *sorted(tight, reverse=True),
    ]
    for shares in candidates:
        if _is_safe(pool, claims, shares):
            return [Pool(pool.nodes, {c.name: s for c, s in zip(claims, shares, strict=True)})]
    return []


def _split(pool: Pool, claims: Sequence[_Claim]) -> list[Pool]:
    """Two pools, so that small replicas cannot spread over the GPUs that large ones need."""
    nodes = sorted(pool.nodes, key=lambda node: -node.gpus)
    if _load(claims) > pool.gpus * UNIT or not all(NODE_ID_LABEL in n.labels for n in nodes):
        return []
    for threshold in (UNIT, UNIT // 2, UNIT // 4, UNIT // 8):
        large = [claim for claim in claims if claim.need > threshold]
        small = [claim for claim in claims if claim.need <= threshold]
        if not large or not small:
            continue
        fair = len(nodes) * _load(large) / (_load(large) + _load(small))
        for cut in sorted(range(1, len(nodes)), key=lambda cut: abs(cut - fair)):
            first = _share(Pool(tuple(nodes[:cut])), large)
            if first and (second := _share(Pool(tuple(nodes[cut:])), small)):
                return first + second
    return []


def _round_up(claims: Sequence[_Claim], sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(
        c.need if c.is_fixed or c.need >= UNIT else next(size for size in sizes if size >= c.need)
        for c in claims
    )


def _is_safe(pool: Pool, claims: Sequence[_Claim], shares: Sequence[int]) -> bool:
    gpus_per_node = [node.gpus for node in pool.nodes]
    always: Counter[int] = Counter()
    for claim, share in zip(claims, shares, strict=True):
        always[share] += claim.replicas
    waking = {share for claim, share in zip(claims, shares, strict=True) if not claim.replicas}
    return not any(
        may_strand_on_gpus(gpus_per_node, size, together - Counter([size]))
        for together in [+always, *(always + Counter([share]) for share in waking)]
        for size in together
    )


def _nested_sizes(counts: tuple[int, ...] = (1,)) -> Iterator[tuple[int, ...]]:
    """Every way to keep dividing a GPU, such as 1, 1/3, 1/6, 1/12. Smallest size first."""
    factors = [factor for factor in (2, 3, 5, 7) if counts[-1] * factor <= MOST_PER_GPU]
    if not factors:
        yield tuple(UNIT // count for count in reversed(counts))
    for factor in factors:
        yield from _nested_sizes((*counts, counts[-1] * factor))


_NESTED_SIZES = tuple(_nested_sizes())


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
    pool, claims = next((p, c) for p, c in assigned if not (_share(p, c) or _split(p, c)))
    listing = ", ".join(
        f"{claim.name} {max(claim.replicas, 1)} × {claim.need / UNIT:.3g}"
        for claim in sorted(claims, key=lambda claim: -claim.need)
    )
    need = _load(claims) / UNIT
    if (short := need - pool.gpus) > 0:
        size = f" ({gib(short * pool.gpu_memory_bytes)})" if pool.gpu_memory_bytes else ""
        return (
            f"the fleet needs {need:.3g} GPUs ({listing}) and has {pool.gpus}: {short:.3g} short"
            f"{size}. Add GPUs, lower replicas.min or max_context, set `quantization`, or move a "
            "model to `device: cpu`"
        )
    return (
        f"the fleet's shares ({listing}) come to {need:.3g} of {pool.gpus} GPUs, but none can "
        "straddle two GPUs, and Ray may place them so that one finds no room. Add a GPU, lower "
        "replicas.min, or use shares that divide a GPU and each other, such as 0.5 and 0.25"
    )
