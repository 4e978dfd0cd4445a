"""Decides how each changed model is replaced: with a surge, if its old replicas can stay.

A version that cannot load leaves the old replicas for good. So a surge is granted only if every
replica that is yet to start finds a place beside them, wherever they are.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from serve_app.planning.placement import RAM_UNIT_BYTES, UNIT, Resources, may_strand, units
from serve_app.planning.plan import ModelPlan, Plan, Rollout


def choose_rollouts(plan: Plan, old: Mapping[str, ModelPlan]) -> Plan:
    replaced = [n for n, new in plan.models.items() if n in old and old[n].version != new.version]
    surging: list[str] = []
    for name in sorted(replaced, key=lambda n: (-plan.models[n].priority, old[n].memory_bytes)):
        # Replicas of two kinds cannot share one deployment's requests.
        if old[name].kind == plan.models[name].kind and _has_room(plan, old, [*surging, name]):
            surging.append(name)

    def rollout(name: str) -> Rollout:
        new = plan.models[name]
        if name in surging:
            return "surge"
        if name not in replaced:
            return new.rollout  # an earlier replacement may still be going on
        # A larger replica could wait for ever for the room of the old ones that remain.
        takes = [(m.kind, m.actor_options(), m.ram_bytes) for m in (new, old[name])]
        return "rolling" if takes[0] == takes[1] else "all_at_once"

    models = {n: m.model_copy(update={"rollout": rollout(n)}) for n, m in plan.models.items()}
    return plan.model_copy(update={"models": models})


def _has_room(plan: Plan, old: Mapping[str, ModelPlan], surging: Sequence[str]) -> bool:
    pools = {index: name for name, pool in plan.pools.items() for index in pool.nodes}
    nodes = [
        Resources(n.gpus * UNIT, units(n.cpus), n.ram_bytes // RAM_UNIT_BYTES, pools.get(index))
        for index, n in enumerate(plan.cluster.nodes)
    ]
    replicas = Counter({Resources(cpu=units(plan.ingress.num_cpus)): plan.ingress.min_replicas})
    arriving, ram_bytes = set(), 0
    for name, model in plan.models.items():
        count = max(model.min_replicas, name in surging)
        replicas[_resources(model)] += count
        ram_bytes += count * model.ram_bytes
        before = old.get(name)
        if not before or before.version != model.version or before.min_replicas < count:
            arriving |= {_resources(model)} if count else set()
    for name in surging:
        before, new = old[name], plan.models[name]
        # Ray adds one replica at a time, so equal sizes need one place more.
        is_equal = (before.actor_options(), before.ram_bytes) == (
            new.actor_options(),
            new.ram_bytes,
        )
        count = 1 if is_equal else max(before.min_replicas, new.min_replicas, 1)
        ram_bytes += count * before.ram_bytes
        reached = {
            pools.get(index)
            for index, node in enumerate(plan.cluster.nodes)
            if before.num_gpus and node.gpus and node.matches(before.label_selector)
        }
        for pool in reached or {None}:
            replicas[replace(_resources(before), pool=pool)] += count
    return ram_bytes <= plan.ram_bytes and not any(
        may_strand(nodes, each, +replicas - Counter([each]), from_empty=False) for each in arriving
    )


def _resources(model: ModelPlan) -> Resources:
    ram = -(-model.ram_bytes // RAM_UNIT_BYTES) if model.reserves_ram else 0
    return Resources(units(model.num_gpus), units(model.num_cpus), ram, model.pool)
