"""How many replicas one deployment could use, from its queue and its latency. Pure functions.

Demand is requests in flight over the load that one replica should carry. A missed latency target
lowers that load, and it recovers only slowly. So a replica that was added for latency is not
removed as soon as it has done its job.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from pydantic import Field

from deployments.settings import Settings

_LOAD_AFTER_MISS = 0.75  # of the load at which the latency target was missed
_LOAD_DOUBLES_S = 1800.0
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
    """How long a change takes to show in the readings, and a stopped replica to leave."""
    turn_s: float = Field(120, ge=0)
    """How long each runs when models with requests have to take turns."""


@dataclass(frozen=True)
class Terms:
    """What the plan grants a deployment."""

    min_replicas: int
    max_replicas: int
    target_load: float  # requests in flight on one replica
    priority: int = 0
    latency_target_ms: float | None = None
    takes: Mapping[str, float] = field(default_factory=dict)  # of each resource, per replica


@dataclass(frozen=True)
class Reading:
    """What Serve reports of a deployment."""

    target: int
    running: int
    ongoing: float = 0.0  # running and queued requests
    latency_ms: float = 0.0  # 0 when idle
    unplaced: int = 0  # replicas for which Ray has found no room
    draining: int = 0  # replicas that were stopped and are finishing their requests

    @property
    def has_requests(self) -> bool:
        # Requests in flight are sampled, which misses short ones. Latency counts them all.
        return self.ongoing > 0 or self.latency_ms > 0


@dataclass(frozen=True)
class Track:
    """What is remembered of a deployment. Times are in seconds."""

    reading: Reading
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

    @property
    def demand(self) -> float:
        """In replicas, not rounded."""
        return self.reading.ongoing / self.load

    def peak(self, window_s: float) -> float:
        return next(demand for at, demand in self.peaks if at >= self.seen_at - window_s)

    def lasted(self, since: float | None, duration_s: float) -> bool:
        return since is not None and self.seen_at - since >= duration_s

    def is_stranded(self, wait_s: float) -> bool:
        """Whether a replica has had no place for so long, even after its donors made way."""
        return self.lasted(self.unplaced_since, wait_s) and self.lasted(self.room_due_at, wait_s)


def observe(
    track: Track | None, terms: Terms, reading: Reading, now: float, timing: Timing
) -> Track:
    if track is None:  # nothing is known of the past, so assume that the replicas were needed
        track = Track(reading, now, terms.target_load, ((now, reading.target),), now, now)
    if reading.running != track.reading.running:
        track = replace(track, running_since=now)
    if reading.running > track.reading.running and track.starting_since is not None:
        track = replace(track, start_s=now - track.starting_since, starting_since=None)
    load = _load(track, terms, reading, now, timing)
    demand = reading.ongoing / load
    oldest = now - max(_LONGEST_HOLD_S, timing.downscale_delay_s, timing.settle_s)

    def since(start: float | None, holds: bool) -> float | None:
        return (now if start is None else start) if holds else None

    is_starting = reading.running + reading.unplaced < reading.target
    return replace(
        track,
        reading=reading,
        seen_at=now,
        load=load,
        peaks=(*(p for p in track.peaks if p[0] >= oldest and p[1] > demand), (now, demand)),
        active_at=now if reading.has_requests else track.active_at,
        short_since=since(track.short_since, demand > reading.target),
        starting_since=since(track.starting_since, is_starting),
        unplaced_since=since(track.unplaced_since, reading.unplaced > 0),
        donors=track.donors if reading.running < reading.target else frozenset(),
    )


def wanted(track: Track, terms: Terms, timing: Timing) -> int:
    """The replicas that it would have in a cluster with room for everyone."""
    reading = track.reading
    if track.lasted(track.short_since, timing.upscale_delay_s):
        count = max(reading.target, min(math.ceil(track.demand), _MOST_GROWTH * reading.running))
    else:
        hold_s = min(timing.hold_per_start * track.start_s, _LONGEST_HOLD_S)
        keep = needed(
            track,
            max(timing.downscale_delay_s, hold_s),
            max(timing.downscale_to_zero_delay_s, hold_s),
        )
        count = min(reading.target, keep)
    return min(max(count, terms.min_replicas, reading.has_requests), terms.max_replicas)


def needed(track: Track, window_s: float, idle_s: float) -> int:
    """Enough replicas for the window's peak with some to spare; 0 once it has been idle so long."""
    was_active = track.reading.has_requests or not track.lasted(track.active_at, idle_s)
    return max(math.ceil(track.peak(window_s) / _KEEP_ABOVE), 1) if was_active else 0


def _load(track: Track, terms: Terms, reading: Reading, now: float, timing: Timing) -> float:
    load = track.load * 2 ** min((now - track.seen_at) / _LOAD_DOUBLES_S, 16)
    if terms.latency_target_ms and reading.latency_ms and reading.running:
        carried = reading.ongoing / reading.running
        is_settled = (
            reading.running == reading.target and now - track.running_since >= timing.settle_s
        )
        if reading.latency_ms <= terms.latency_target_ms * _KEEP_ABOVE:
            load = max(load, carried)
        elif reading.latency_ms > terms.latency_target_ms and is_settled and carried > 1:
            # A request that is slow on a replica of its own is not helped by another replica.
            load = min(load, max(1, carried * _LOAD_AFTER_MISS))
    return min(load, terms.target_load)
