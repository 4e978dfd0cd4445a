"""No accepted set of replicas, and no accepted plan, can be stranded by Ray's placement rule."""

import random
from collections import Counter

import pytest

from deployments.sizing.model_shape import from_config
from deployments.sizing.shares import PlanError
from serve_app.planning.model_needs import size_model
from serve_app.planning.placement import UNIT, Resources, find_stranded
from serve_app.planning.planner import plan_sized
from tests.support.planning import (
    CONFIGS,
    as_ray_sees,
    place_on,
    random_cluster,
    some_order_strands,
    spec,
)


def accepts(gpus_per_node, sizes):
    nodes = [Resources(gpu=gpus * UNIT, pool="p") for gpus in gpus_per_node]
    return find_stranded(nodes, Counter(Resources(gpu=size, pool="p") for size in sizes)) is None


def strands(gpus_per_node, sizes):
    nodes = [("p", gpus, 0, 0) for gpus in gpus_per_node]
    return some_order_strands(nodes, [(size, 0, 0, ("p",)) for size in sizes])


@pytest.mark.parametrize(
    ("gpus_per_node", "sizes", "safe"),
    [
        ([2], [4000, 4000, 6000, 6000], False),
        ([2], [4000, 4000, 6000], True),
        ([1], [7000, 2000, 1000], True),
        ([2], [10_000, 5000, 2500, 1250, 1250], True),
        ([1, 1], [10_000, 2500, 2500], False),  # the quarters may go to different nodes
        ([1, 1, 1], [5000] * 5 + [625], True),
        ([2], [3333] * 5 + [1666] * 2, True),
        ([2, 2], [20_000, 5000, 5000], False),
        ([4], [20_000, 5000, 5000, 5000, 5000], True),
        ([1, 1], [20_000], False),
        ([4, 4], [20_000] * 4, True),
    ],
)
def test_known_sets(gpus_per_node, sizes, safe):
    assert accepts(gpus_per_node, sizes) == safe
    assert strands(gpus_per_node, sizes) != safe


def test_the_proof_is_sound_and_seldom_too_strict():
    rng = random.Random(0)
    families = [
        [312, 625, 1250, 2500, 5000, 10_000, 20_000],
        [833, 1666, 3333, 10_000],
        [5000, 10_000, 20_000, 30_000],
        [1000, 2000, 2500, 3333, 5000],
        range(1000, 10_001, 100),
    ]
    verdicts = Counter()
    for _ in range(800):
        gpus_per_node = [rng.choice([1, 1, 2, 4]) for _ in range(rng.randint(1, 3))]
        choices, sizes = rng.sample(rng.choice(families), 3), []
        while (
            len(sizes) < 6
            and sum(sizes) + (size := rng.choice(choices)) <= sum(gpus_per_node) * UNIT
        ):
            sizes.append(size)
        verdicts[accepts(gpus_per_node, sizes), strands(gpus_per_node, sizes)] += 1
    assert verdicts[True, True] == 0
    assert verdicts[False, True] > 50
    assert verdicts[False, False] < 0.1 * verdicts[True, False]


def test_the_proof_is_sound_when_cpus_and_ram_are_short_too():
    rng = random.Random(1)
    accepted = 0
    for _ in range(1500):
        nodes = [
            Resources(gpus * UNIT, rng.randint(2, 8), rng.randint(3, 9), "p" if gpus else None)
            for gpus in rng.choices([0, 1, 2], k=rng.randint(1, 3))
        ]
        shapes = [
            Resources(gpu, rng.randint(0, 3), 0 if gpu else rng.randint(0, 4), "p" if gpu else None)
            for gpu in rng.choices([0, 0, 2500, 4000, 5000, 10_000], k=3)
        ]
        replicas = rng.choices(shapes, k=rng.randint(2, 6))
        if find_stranded(nodes, Counter(replicas)) is None:
            accepted += 1
            assert not some_order_strands(
                [("any", node.gpu // UNIT, node.cpu, node.ram) for node in nodes],
                [(r.gpu, r.cpu, r.ram, ("any",)) for r in replicas],
            )
    assert accepted > 300


def random_plan(rng):
    cluster = random_cluster(rng)
    sized = []
    for index in range(rng.randint(1, 5)):
        model = spec(
            "unused",
            replicas={"min": rng.choice([0, 1, 1, 2, 3])},
            gpu_fraction=rng.choice([None] * 8 + [0, 0.18, 0.4, 0.6, 2]),
            cpus=rng.choice([None] * 5 + [1, 2]),
        )
        shape = from_config(CONFIGS[rng.choice(["135m", "135m", "1b", "8b-awq", "8b"])])
        sized.append(size_model(f"m{index}", model, shape, cluster))
    return cluster, plan_sized(sized, cluster)


def this_order_strands(nodes, replicas, rng):
    free = {name: ((10_000,) * gpus, cpu, ram) for name, gpus, cpu, ram in nodes}
    for gpu, cpu, ram, allowed in replicas:
        options = [
            (name, (left, c - cpu, r - ram))
            for name, (gpus, c, r) in free.items()
            if name in allowed and c >= cpu and r >= ram
            if (left := place_on(gpus, gpu)) is not None
        ]
        if not options:
            return True
        free.update([rng.choice(options)])
    return False


@pytest.mark.slow
def test_no_accepted_plan_strands_a_replica():
    rng = random.Random(2)
    accepted = exhaustive = 0
    for _ in range(120):
        try:
            cluster, plan = random_plan(rng)
        except PlanError:
            continue
        accepted += 1
        nodes = [
            (i, n.gpus, int(n.cpus * 10_000), n.ram_bytes) for i, n in enumerate(cluster.nodes)
        ]
        deployments = [*plan.models.values(), plan.ingress]
        minimums = [as_ray_sees(cluster, d) for d in deployments for _ in range(d.min_replicas)]
        for grown in deployments:
            replica = as_ray_sees(cluster, grown)
            replicas = minimums + [replica] * (grown.max_replicas - grown.min_replicas)
            if len(replicas) <= 6:
                exhaustive += 1
                assert not some_order_strands(nodes, replicas)
            assert not this_order_strands(nodes, sorted(replicas), rng)  # small ones first
            for _ in range(3):
                assert not this_order_strands(nodes, rng.sample(replicas, len(replicas)), rng)
        for model in plan.models.values():
            if model.share.device == "cuda":
                hosts = [cluster.nodes[i] for i in as_ray_sees(cluster, model)[3]]
                smallest = min(node.gpu_memory_bytes for node in hosts if node.gpus)
                assert model.memory_bytes <= model.num_gpus * smallest
    assert accepted > 50
    assert exhaustive > 25
