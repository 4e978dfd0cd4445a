"""Proves that Ray can place a set of replicas, whatever order they arrive in.

Ray gives a replica to any node with room, and there to the GPU that it fits most tightly. It never
moves one. So a set that fits on paper can strand a replica: 0.4, 0.4, 0.6, 0.6 on two GPUs.

A replica is stranded only if the others can block every node. This module computes a lower bound
on the load that blocking takes, and accepts the set if the others do not add up to that much. It
may refuse a set that is safe, and never accepts one that is not.

One argument, for sizes that nest, assumes that the GPUs fill from empty. It does not hold beside
replicas that an earlier deploy placed, among others that have since gone: see `from_empty`.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise

UNIT = 10_000
"""Ray counts GPUs and CPUs in ten-thousandths."""

MOST_PER_GPU = 64
"""Up to this many to a GPU, rounding a fraction such as 1/3 down to UNITs changes no placement."""

RAM_UNIT_BYTES = 256 << 20


@dataclass(frozen=True)
class Resources:
    """What a node has, or what a replica reserves. GPUs and CPUs are in UNITs."""

    gpu: int = 0
    cpu: int = 0
    ram: int = 0  # in RAM_UNIT_BYTES
    pool: str | None = None  # a replica with a pool goes only to that pool's nodes


def units(amount: float) -> int:
    return round(amount * UNIT)


def find_stranded(
    nodes: Sequence[Resources], replicas: Mapping[Resources, int]
) -> Resources | None:
    """A replica that some order of arrival may leave waiting, or None if there is none."""
    counts = +Counter(replicas)
    for replica in counts:
        if may_strand(nodes, replica, counts - Counter([replica])):
            return replica
    return None


def may_strand(
    nodes: Sequence[Resources],
    replica: Resources,
    others: Counter[Resources],
    from_empty: bool = True,
) -> bool:
    hosts = [
        node
        for node in nodes
        if replica.pool in (None, node.pool)
        and node.gpu >= replica.gpu
        and node.cpu >= replica.cpu
        and node.ram >= replica.ram
    ]
    blocked = _blocked_by_cpu(hosts, replica.cpu, others) if replica.cpu else 0
    if replica.ram:
        blocked += _most_blocked([node.ram - replica.ram for node in hosts], _sizes(others, "ram"))
    if blocked >= len(hosts):
        return True
    if not replica.gpu:
        return False
    gpus = sorted(node.gpu // UNIT for node in hosts)[: len(hosts) - blocked]
    rivals = Counter({other: n for other, n in others.items() if other.pool == replica.pool})
    return may_strand_on_gpus(gpus, replica.gpu, _sizes(rivals, "gpu"), from_empty)


def _blocked_by_cpu(hosts: Sequence[Resources], cpu: int, others: Counter[Resources]) -> int:
    """The most nodes whose CPUs can run out. GPU replicas take only so many for each GPU."""
    per_gpu = max((other.cpu / other.gpu for other in others if other.gpu), default=0)
    cpu_only = Counter({other: n for other, n in others.items() if not other.gpu})
    rest = [node.cpu - cpu - math.ceil(node.gpu * per_gpu) for node in hosts]
    return min(
        _most_blocked([node.cpu - cpu for node in hosts], _sizes(others, "cpu")),
        _most_blocked(rest, _sizes(cpu_only, "cpu")),
    )


def may_strand_on_gpus(
    gpus_per_node: Sequence[int], size: int, others: Counter[int], from_empty: bool = True
) -> bool:
    """Whether replicas of the sizes in `others` may leave no GPU for one of `size`."""
    whole = -(-size // UNIT)
    parts = Counter({other: n for other, n in others.items() if other < UNIT})
    rivals = [other // UNIT for other in others.elements() if other >= UNIT]
    # The GPUs that the parts must fill, counted in two ways. A node is blocked once all but
    # `whole - 1` of its GPUs are taken; and no rival spoils more places than it spans.
    to_fill = max(
        sum(max(0, gpus - whole + 1) for gpus in gpus_per_node) - sum(rivals),
        sum(gpus // whole for gpus in gpus_per_node) - sum(-(-rival // whole) for rival in rivals),
    )
    if to_fill <= 0:
        return True
    if _most_blocked([max(UNIT - size, 0)] * to_fill, parts) < to_fill:
        return False
    return not (from_empty and _nests(to_fill, len(gpus_per_node), min(size, UNIT), parts))


def _nests(gpus: int, nodes: int, size: int, parts: Counter[int]) -> bool:
    """Whether each size divides the next, as 1/8, 1/4 and 1/2 do, and the gaps cannot add up.

    With such sizes, best fit leaves less than `size` unusable on a node, and only on a node that
    got a smaller replica.
    """
    per_gpu = {each: UNIT // each for each in {*parts, size}}
    counts = sorted(per_gpu.values())
    if (
        counts[-1] > MOST_PER_GPU
        or any(UNIT // count != each for each, count in per_gpu.items())
        or any(more % fewer for fewer, more in pairwise(counts))
    ):
        return False
    slots = {each: counts[-1] // count for each, count in per_gpu.items()}
    taken = sorted(slots[part] for part in parts.elements())
    gaps = [slots[size] - part for part in taken[:nodes] if part < slots[size]]
    return gpus * counts[-1] - sum(taken) > sum(gaps)


def _most_blocked(slacks: Sequence[int], sizes: Counter[int]) -> int:
    """The most bins that items of these sizes can each load beyond its slack."""
    items = frozenset(sizes.items())
    total = sum(size * count for size, count in items)
    costs = (_least_sum_above(slack, items) if slack < total else math.inf for slack in slacks)
    blocked = sum(spent <= total for spent in accumulate(sorted(costs)))
    return min(blocked, sizes.total() + sum(slack < 0 for slack in slacks))


@lru_cache(maxsize=4096)
def _least_sum_above(slack: int, items: frozenset[tuple[int, int]]) -> int:
    """The smallest subset sum above `slack`, of which there is one."""
    if slack < 0:
        return 0
    step = math.gcd(*(size for size, _ in items))
    floor = slack // step + 1
    sums = 1  # bit n is set if some subset adds up to n steps
    for size, count in items:
        for _ in range(min(count, slack // size + 1)):
            sums |= (sums & ((1 << floor) - 1)) << size // step
    above = sums >> floor
    return (floor + (above & -above).bit_length() - 1) * step


def _sizes(replicas: Counter[Resources], resource: str) -> Counter[int]:
    sizes: Counter[int] = Counter()
    for replica, count in replicas.items():
        if size := getattr(replica, resource):
            sizes[size] += count
    return sizes
