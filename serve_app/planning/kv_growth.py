"""Raises the GPU fractions of large models, so that KV gets the memory that no replica could use.

A fraction grows while every model keeps room for the replicas that are of use to it. An eighth of a
GPU stays free, so that a small model can be added later without restarting a large one.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from deployments.protocol.budgets import USABLE_MEMORY
from deployments.sizing.shares import with_kv_tokens
from serve_app.planning.gpu_packing import FINEST_FRACTION, GpuNeed, Pool, gpu_need, is_safe
from serve_app.planning.model_needs import SizedModel
from serve_app.planning.placement import UNIT

_SMALL_FRACTION = UNIT // 8  # a model this small gains more from replicas than from KV
_SMALL_REPLICAS_PER_GPU = 2
_DIVISORS = (UNIT // 4, UNIT // 3, UNIT // 2, UNIT)


def with_spare_room_for_kv(pool: Pool, fleet: Sequence[SizedModel]) -> Pool:
    models = [model for model in fleet if model.name in pool.fractions]
    needs = [need for model in models if (need := gpu_need(model, pool, 0))]
    fractions = dict(pool.fractions)
    useful = {
        model.name: _useful_fraction(model, pool)
        for model, need in zip(models, needs, strict=True)
        if not need.is_fixed and _may_grow(model, pool)
    }
    if not useful:
        return pool
    # The fleets that must still fit: each model at its maximum, and the minimums plus a small one.
    fleets = [_at_max_replicas(model, needs, pool) for model in models]
    fleets.append([*needs, GpuNeed("", _SMALL_FRACTION, is_fixed=True, replicas=1)])
    # On several GPUs, only a fraction that divides one leaves no gaps.
    sizes = range(FINEST_FRACTION, UNIT + 1, FINEST_FRACTION) if pool.gpus == 1 else _DIVISORS
    for size in sizes:
        for name in useful:
            wider = fractions | {name: size}
            if fractions[name] < min(size, useful[name]) and all(
                _fits(pool, f, wider) for f in fleets
            ):
                fractions = wider
    return replace(pool, fractions=fractions)


def _is_large(model: SizedModel, pool: Pool) -> bool:
    """Whether it needs over an eighth of a GPU even with the least KV."""
    return (model.gpus_needed(pool.gpu_memory_bytes, 0) or 0) * UNIT > _SMALL_FRACTION


def _may_grow(model: SizedModel, pool: Pool) -> bool:
    has_kv = model.on_gpu and model.wanted[0].kv_tokens > 0 and not model.spec.memory
    return has_kv and (_is_large(model, pool) or bool(model.spec.replicas.max))


def _useful_fraction(model: SizedModel, pool: Pool) -> int:
    """The fraction, in UNITs, at which every concurrent request can fill the context."""
    share = model.wanted[0]
    tokens = share.max_context * share.max_concurrency
    memory_bytes = with_kv_tokens(model.spec, model.shape, share, tokens).memory_bytes
    return math.ceil(UNIT * memory_bytes / (pool.gpu_memory_bytes * USABLE_MEMORY))


def _at_max_replicas(model: SizedModel, needs: Sequence[GpuNeed], pool: Pool) -> list[GpuNeed]:
    """A second large replica on one GPU would only hold the same weights again."""
    fraction, bounds = pool.fractions[model.name], model.spec.replicas
    per_gpu = 1 if _is_large(model, pool) else _SMALL_REPLICAS_PER_GPU
    most = min(bounds.max or per_gpu * pool.gpus, pool.gpus * UNIT // fraction)
    for count in range(most, bounds.min, -1):
        fleet = [
            replace(n, replicas=count, held=(n.held[0], count)) if n.name == model.name else n
            for n in needs
        ]
        if _fits(pool, fleet, pool.fractions):
            return fleet
    return list(needs)


def _fits(pool: Pool, needs: Sequence[GpuNeed], fractions: Mapping[str, int]) -> bool:
    return is_safe(pool, needs, [fractions.get(need.name, need.size) for need in needs])
