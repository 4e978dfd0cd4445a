"""Over any sequence of edits, no replica is stranded and no model restarts without need."""

import random
from collections import Counter

import pytest

from deployments.sizing.model_shape import from_config
from deployments.sizing.shares import PlanError
from serve_app.deploying.digests import IN_PLACE_KEYS, digest
from serve_app.deploying.sticky_plan import plan_over
from serve_app.planning.model_needs import size_model
from serve_app.planning.nodes import described_cluster
from tests.support.planning import CONFIGS, GIB, as_ray_sees, random_cluster, spec

SHAPES = {name: from_config(CONFIGS[name]) for name in ("135m", "1b", "8b-awq", "8b")}


class SimulatedRay:
    """Replicas go to any node with room, and there to the GPU that they fit most tightly."""

    def __init__(self, cluster, rng):
        self.cluster, self.rng, self.replicas = cluster, rng, []

    def start(self, name, deployment):
        gpu, cpu, ram, allowed = as_ray_sees(self.cluster, deployment)
        places = []
        for index in allowed:
            node = self.cluster.nodes[index]
            here = [r for r in self.replicas if r["node"] == index]
            free = {i: 10_000 - sum(r["gpus"].get(i, 0) for r in here) for i in range(node.gpus)}
            part, count = min(gpu, 10_000), -(-gpu // 10_000)
            roomy = sorted((i for i in free if free[i] >= part), key=free.get)[:count]
            has_cpu = sum(r["cpu"] for r in here) + cpu <= node.cpus * 10_000
            has_ram = sum(r["ram"] for r in here) + ram <= node.ram_bytes
            if len(roomy) == count and has_cpu and has_ram:
                places.append({"node": index, "gpus": dict.fromkeys(roomy, part)})
        if places:
            version = getattr(deployment, "version", None)
            self.replicas.append(
                self.rng.choice(places) | {"name": name, "version": version, "cpu": cpu, "ram": ram}
            )
        return bool(places)

    def of(self, name, version=None):
        return [r for r in self.replicas if r["name"] == name and version in (None, r["version"])]

    def scale_down(self, name, count, version=None):
        while len(found := self.of(name, version)) > count:
            self.replicas.remove(self.rng.choice(found))

    def deploy(self, old, plan):
        """Replicas arrive in any order. The old ones of a surge stay until theirs have."""
        for name, model in old.items():
            new = plan.models.get(name)
            is_gone = new is None or (new.version != model.version and new.rollout != "surge")
            self.scale_down(name, 0 if is_gone else new.min_replicas)
        self.scale_down("ingress", 0)
        arrivals = [("ingress", plan.ingress)] + [
            (name, model)
            for name, model in plan.models.items()
            for _ in range(model.min_replicas - len(self.of(name, model.version)))
        ]
        for name, deployment in self.rng.sample(arrivals, len(arrivals)):
            assert self.start(name, deployment), f"{name} is stranded"
            if name in old and old[name].version != deployment.version:
                left = deployment.min_replicas - len(self.of(name, deployment.version))
                self.scale_down(name, left, old[name].version)

    def churn(self, plan):
        """Autoscaling leaves the minimums in other places than they first had."""
        for name, model in plan.models.items():
            for _ in range(min(3, model.max_replicas - model.min_replicas)):
                self.start(name, model)
        for name, model in plan.models.items():
            self.scale_down(name, model.min_replicas)


def random_model(rng):
    return {
        "source": rng.choice(["135m", "135m", "1b", "8b-awq", "8b"]),
        "replicas": {"min": rng.choice([0, 1, 1, 1, 2, 3])},
        "gpu_fraction": rng.choice([None] * 8 + [0, 0.25, 0.4, 0.5, 1]),
    }


def edit(models, rng):
    """The edited models, and whether the edit asks for no more room."""
    name = rng.choice([*models]) if models else None
    match rng.choice(["add", "add", "remove", "settings", "bounds", "source"]) if name else "add":
        case "add":
            return models | {f"m{rng.getrandbits(24)}": random_model(rng)}, False
        case "remove":
            return {key: model for key, model in models.items() if key != name}, True
        case "settings":
            change = {"priority": rng.randint(0, 3), "sampling": {"temperature": rng.random()}}
            return models | {name: models[name] | change}, True
        case "bounds":
            return models | {name: models[name] | {"replicas": {"min": rng.randint(0, 3)}}}, False
        case "source":
            change = rng.choice([{"revision": str(rng.random())}, random_model(rng)])
            return models | {name: models[name] | change}, False


def plan_for(models, cluster, running):
    specs = {name: spec(**model) for name, model in models.items()}
    sized = [size_model(name, s, SHAPES[s.source], cluster) for name, s in specs.items()]
    digests = {n: digest(s.model_dump(exclude=set(IN_PLACE_KEYS))) for n, s in specs.items()}
    return plan_over(running, sized, cluster, digests, {}), sized


def fits_one_gpu(plan, sized, old, kept, memory_bytes):
    """Plain arithmetic, which is exact on one node with one GPU."""

    def total(amount):
        pairs = [(amount(model), model.spec.replicas.min) for model in sized]
        waking = max((each for each, least in pairs if not least), default=0)
        return waking + sum(each * least for each, least in pairs)

    def gpus(model):
        if model.name in kept:
            return old[model.name].num_gpus
        return plan.models[model.name].num_gpus and model.gpus_needed(memory_bytes, 0) + 0.001

    ram_bytes = total(lambda m: old[m.name].ram_bytes if m.name in kept else m.ram_bytes(0))
    return total(gpus) < 1 and ram_bytes <= plan.ram_bytes


@pytest.mark.slow
def test_no_sequence_of_edits_strands_a_replica_or_restarts_one_needlessly():
    rng, seen = random.Random(16), Counter()
    for round_number in range(18):
        one_gpu = round_number % 3 == 0
        size = rng.choice([24, 80]) * GIB
        cluster = described_cluster(1, size) if one_gpu else random_cluster(rng)
        ray, models, running = SimulatedRay(cluster, rng), {}, None
        for _ in range(9):
            edited, needs_no_room = edit(models, rng)
            try:
                plan, sized = plan_for(edited, cluster, running)
            except PlanError:
                assert not needs_no_room
                continue
            old = running.models if running else {}
            both = [name for name in plan.models if name in old]
            unchanged = {n for n in both if plan.models[n].load_digest == old[n].load_digest}
            kept = {n for n in both if plan.models[n].version == old[n].version}
            assert kept <= unchanged
            for name in kept:
                assert plan.models[name].actor_options() == old[name].actor_options()
                assert plan.models[name].share == old[name].share
            for name in unchanged - kept:
                assert not needs_no_room
                assert not (one_gpu and fits_one_gpu(plan, sized, old, {*kept, name}, size))
            assert not running or plan.ingress.num_cpus == running.ingress.num_cpus
            ray.deploy(old, plan)
            ray.churn(plan)
            seen.update(plan.models[name].rollout for name in both if name not in kept)
            seen.update(kept=len(kept), moved=len(unchanged - kept))
            models, running = edited, plan
    assert seen["kept"] > 100 and min(seen["moved"], seen["surge"], seen["all_at_once"]) > 1, seen
