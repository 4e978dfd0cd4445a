"""Plans a fleet over the one that runs. A model that needs no load keeps its share and its
replicas, unless the new fleet fits no other way.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from deployments.files.pins import Pin
from deployments.sizing.backend_descriptor import descriptor_of
from deployments.sizing.memory_estimate import estimate
from deployments.sizing.torch_memory import TorchBackend
from serve_app.deploying.digests import model_version, settings_digest
from serve_app.deploying.rollout import choose_rollouts
from serve_app.planning.model_needs import KeptModel, SizedModel
from serve_app.planning.nodes import Cluster
from serve_app.planning.plan import ModelPlan, Plan
from serve_app.planning.planner import fit_devices, fits, plan_sized


def plan_over(
    running: Plan | None,
    models: Sequence[SizedModel],
    cluster: Cluster,
    load_digests: Mapping[str, str],
    failed_versions: Mapping[str, str],
    pins: Mapping[str, Pin] | None = None,
) -> Plan:
    """A model in `failed_versions` gets another version than that, so that Ray tries it again."""
    old = running.models if running else {}
    models = [replace(model, running=old.get(model.name)) for model in models]
    unchanged = [m for m in models if m.running and m.running.load_digest == load_digests[m.name]]
    keepable = list(filter(None, map(_with_adapter_pool, unchanged)))
    ingress_cpus = running.ingress.num_cpus if running else None
    fleet, ingress_cpus = _keep_most(models, keepable, cluster, ingress_cpus)
    # An unchanged model that cannot be kept must restart to free its place, even on an equal plan.
    salts = {m.name: old[m.name].version for m in unchanged} | dict(failed_versions)

    def stamped(model: SizedModel, plan: ModelPlan) -> ModelPlan:
        plan = plan.model_copy(
            update={
                "load_digest": load_digests[model.name],
                "pin": (pins or {}).get(model.name),
                "settings_digest": settings_digest(model.spec),
            }
        )
        if isinstance(model, KeptModel):
            return plan
        return plan.model_copy(update={"version": model_version(plan, salts.get(model.name))})

    def attempt(is_frugal: bool) -> Plan:
        plan = plan_sized(fleet, cluster, ingress_cpus, is_frugal)
        entries = {model.name: stamped(model, plan.models[model.name]) for model in fleet}
        return choose_rollouts(plan.model_copy(update={"models": entries}), old)

    plan = attempt(is_frugal=False)
    if outages := _count_outages(plan, old):
        frugal = attempt(is_frugal=True)
        return frugal if _count_outages(frugal, old) < outages else plan
    return plan


def _with_adapter_pool(model: SizedModel) -> SizedModel | None:
    """A running model that gets its first adapters. None if only a restart can give it the pool.

    Our executors need nothing but the memory, and only a GPU's or a node's own is reserved.
    """
    assert model.running
    running, share = model.running, model.running.share
    if model.spec.adapters is None or running.adapter_bytes:
        return model
    is_reserved = running.num_gpus or running.reserves_ram or running.claim
    is_ours = isinstance(descriptor_of(share.backend), TorchBackend)
    if is_reserved or not is_ours or share.backend != model.wanted[0].backend:
        return None
    pool_bytes = estimate(model.spec, model.shape, share).adapter_bytes
    added = 0 if model.spec.memory else pool_bytes
    grown = {name: getattr(running, name) + added for name in ("memory_bytes", "ram_bytes")}
    return replace(model, running=running.model_copy(update=grown | {"adapter_bytes": pool_bytes}))


def _keep_most(
    models: Sequence[SizedModel],
    unchanged: Sequence[SizedModel],
    cluster: Cluster,
    ingress_cpus: float | None,
) -> tuple[list[SizedModel], float | None]:
    """The fleet with as many `KeptModel`s as fit, and the CPUs that the ingress keeps, if any."""
    kept = {model.name: KeptModel(**vars(model)) for model in unchanged}

    def keeping(names: Sequence[str]) -> list[SizedModel]:
        return [kept[model.name] if model.name in names else model for model in models]

    def can_keep(names: Sequence[str]) -> bool:
        return fits(keeping(names), cluster, ingress_cpus)

    if not can_keep([*kept]):
        models = fit_devices(models, cluster)
    if can_keep([*kept]):
        return keeping([*kept]), ingress_cpus
    if not can_keep([]):
        ingress_cpus = None
    # The highest priority first; then the smallest, which keeps the most.
    order = sorted(kept, key=lambda n: (-kept[n].spec.priority, kept[n].running.memory_bytes))
    names: list[str] = []
    while name := next((n for n in order if n not in names and can_keep([*names, n])), None):
        names.append(name)
    return keeping(names), ingress_cpus


def _count_outages(plan: Plan, old: Mapping[str, ModelPlan]) -> int:
    return sum(
        name in old and model.version != old[name].version and model.rollout != "surge"
        for name, model in plan.models.items()
    )
