"""How many replicas one deployment could use, from its queue and its latency. Pure functions.

Demand is requests in flight over the load that one replica should carry. A missed latency target
lowers that load, and it recovers only slowly. So a replica that was added for latency is not
removed as soon as it has done its job. Long prompts fill a replica's KV cache before its request
slots, so demand is also at least the KV budgets that are in use.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from pydantic import Field

from deployments.protocol.settings import Settings

_LOAD_AFTER_MISS = 0.75  # of the load at which the latency target was missed
_LOAD_DOUBLES_S = 1800.0
_KV_TARGET = 0.9  # the part of its KV budget that a replica should be using
_KEEP_ABOVE = 0.8  # a replica goes only if the others would be no more than this full
_MOST_GROWTH = 8  # times the running replicas: a backlog overstates the load that lasts
_LONGEST_HOLD_S = 600.0


class Timing(Settings):
    """The policy's `policy_kwargs`."""

    upscale_delay_s: float = Field(2, ge=0)
    """How long demand must exceed the replicas before more start."""
    downscale_delay_s: float = Field(60, ge=0)
    """How long a replica must be spare before it stops, if no other model wants its place."""
    downscale_to_zero_delay_s: float = Field(60, ge=0)
    """The same for the last replica of a model whose minimum is 0."""
    hold_per_start: float = Field(4, ge=0)
    """Both delays are at least this many times what the model takes to start, up to 10 minutes."""
    settle_s: float = Field(20, ge=0)
    """How long a change takes to show in the samples, and a stopped replica to leave."""
    turn_s: float = Field(120, ge=0)
    """How long each runs when models with requests have to take turns."""


@dataclass(frozen=True)
class ScalingLimits:
    """What the plan grants a deployment."""

    min_replicas: int
    max_replicas: int
    target_load: float  # requests in flight on one replica
    priority: int = 0
    latency_target_ms: float | None = None
    takes: Mapping[str, float] = field(default_factory=dict)  # of each resource, per replica
    takes_turns: bool = False  # its replicas use more memory than they reserve, and sleep in turn


@dataclass(frozen=True)
class LoadSample:
    """What Serve reports of a deployment."""

    target: int
    running: int
    ongoing: float = 0.0  # running and queued live requests
    latency_ms: float = 0.0  # 0 when idle
    unplaced: int = 0  # replicas for which Ray has found no room
    draining: int = 0  # replicas that were stopped and are finishing their requests
    kv_pressure: float = 0.0  # a replica's KV in use over its budget; 1 or more while requests wait
    is_waking: bool = False  # requests have lately waited for a sleeping replica
    background: float = 0.0  # requests that count in none of the above

    def demand(self, load: float) -> float:
        """In replicas, not rounded. More replicas than requests would help none of them."""
        by_kv = min(self.running * self.kv_pressure / _KV_TARGET, self.ongoing)
        return max(self.ongoing / load, by_kv)

    @property
    def has_requests(self) -> bool:
        # Requests in flight are sampled, which misses short ones. Latency counts them all.
        return self.ongoing > 0 or self.latency_ms > 0


@dataclass(frozen=True)
class DemandHistory:
    """What is remembered of a deployment. Times are in seconds."""

    sample: LoadSample
    seen_at: float
    load: float  # what one replica should carry
    peaks: tuple[tuple[float, float], ...]  # time and demand, each higher than all after it
    active_at: float
    running_since: float  # when the number of running replicas last changed
    short_since: float | None = None
    starting_since: float | None = None
    unplaced_since: float | None = None
    start_s: float = 0.0  # what its latest replicas took to start
    squeezed_at: float = -math.inf  # when others last made way for a replica that had no room
    donors: frozenset[str] = frozenset()  # those that gave up a replica for one yet to start
    room_due_at: float = -math.inf  # when one of theirs was last seen finishing its requests
    with_background: "DemandHistory | None" = None  # the same of all its requests, while it differs

    @property
    def demand(self) -> float:
        """In replicas, not rounded."""
        return self.sample.demand(self.load)

    def peak(self, window_s: float) -> float:
        return next(demand for at, demand in self.peaks if at >= self.seen_at - window_s)

    def lasted(self, since: float | None, duration_s: float) -> bool:
        return since is not None and self.seen_at - since >= duration_s

    def is_stranded(self, wait_s: float) -> bool:
        """Whether a replica has had no place for so long, even after its donors made way."""
        return self.lasted(self.unplaced_since, wait_s) and self.lasted(self.room_due_at, wait_s)


def observe(
    history: DemandHistory | None,
    limits: ScalingLimits,
    sample: LoadSample,
    now: float,
    timing: Timing,
) -> DemandHistory:
    if history is None:  # nothing is known of the past, so assume that the replicas were needed
        history = DemandHistory(sample, now, limits.target_load, ((now, sample.target),), now, now)
    if sample.running != history.sample.running:
        history = replace(history, running_since=now)
    if sample.running > history.sample.running and history.starting_since is not None:
        history = replace(history, start_s=now - history.starting_since, starting_since=None)
    load = _load(history, limits, sample, now, timing)
    demand = sample.demand(load)
    oldest = now - max(_LONGEST_HOLD_S, timing.downscale_delay_s, timing.settle_s)

    def since(start: float | None, holds: bool) -> float | None:
        return (now if start is None else start) if holds else None

    is_starting = sample.running + sample.unplaced < sample.target
    return replace(
        history,
        sample=sample,
        seen_at=now,
        load=load,
        peaks=(*(p for p in history.peaks if p[0] >= oldest and p[1] > demand), (now, demand)),
        active_at=now if sample.has_requests else history.active_at,
        # A new replica would wait for the same memory as the sleeper, and hold it for longer.
        short_since=since(history.short_since, demand > sample.target and not sample.is_waking),
        starting_since=since(history.starting_since, is_starting),
        unplaced_since=since(history.unplaced_since, sample.unplaced > 0),
        donors=history.donors if sample.running < sample.target else frozenset(),
    )


def observe_background(
    history: DemandHistory, limits: ScalingLimits, timing: Timing
) -> DemandHistory:
    """After `observe`: follow what the demand would be if background requests were live."""
    sample, before = history.sample, history.with_background
    if not (sample.background or before):
        return history
    whole = replace(sample, ongoing=sample.ongoing + sample.background, latency_ms=0.0)
    after = observe(before or history, limits, whole, history.seen_at, timing)
    differs = sample.background or wanted(after, limits, timing) > wanted(history, limits, timing)
    return replace(history, with_background=after if differs else None)


def wanted(history: DemandHistory, limits: ScalingLimits, timing: Timing) -> int:
    """The replicas that it would have in a cluster with room for everyone."""
    sample = history.sample
    if history.lasted(history.short_since, timing.upscale_delay_s):
        count = max(sample.target, min(math.ceil(history.demand), _MOST_GROWTH * sample.running))
    else:
        hold_s = min(timing.hold_per_start * history.start_s, _LONGEST_HOLD_S)
        keep = needed(
            history,
            max(timing.downscale_delay_s, hold_s),
            max(timing.downscale_to_zero_delay_s, hold_s),
        )
        count = min(sample.target, keep)
    return min(max(count, limits.min_replicas, sample.has_requests), limits.max_replicas)


def needed(history: DemandHistory, window_s: float, idle_s: float) -> int:
    """Enough replicas for the window's peak with some to spare; 0 once it has been idle so long."""
    was_active = history.sample.has_requests or not history.lasted(history.active_at, idle_s)
    return max(math.ceil(history.peak(window_s) / _KEEP_ABOVE), 1) if was_active else 0


def _load(
    history: DemandHistory, limits: ScalingLimits, sample: LoadSample, now: float, timing: Timing
) -> float:
    load = history.load * 2 ** min((now - history.seen_at) / _LOAD_DOUBLES_S, 16)
    if limits.latency_target_ms and sample.latency_ms and sample.running:
        carried = sample.ongoing / sample.running
        is_settled = (
            sample.running == sample.target and now - history.running_since >= timing.settle_s
        )
        if sample.latency_ms <= limits.latency_target_ms * _KEEP_ABOVE:
            load = max(load, carried)
        elif sample.latency_ms > limits.latency_target_ms and is_settled and carried > 1:
            # A request that is slow on a replica of its own is not helped by another replica.
            load = min(load, max(1, carried * _LOAD_AFTER_MISS))
    return min(load, limits.target_load)
