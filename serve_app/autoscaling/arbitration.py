"""Shares a cluster among deployments. `decide` is a pure function; `policy` connects it to Serve.

Each deployment gets the replicas that its demand calls for while there is room. When there is
none, replicas are taken from others, in this order:

1. those that their owner has not needed lately, whatever its priority;
2. those of a lower priority;
3. those of the same priority, for a model that is far busier than their owner.

Nobody goes below its minimum, or loses its last replica while it has requests. A model with
requests and no replica may take from anyone; if only last replicas are left, they take turns.

All of that is about live requests. Background work gets replicas last, in the room that is then
free, and anew in each decision. So it takes from nobody, and whoever needs its room has it at once.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from serve_app.autoscaling.demand import (
    DemandHistory,
    LoadSample,
    ScalingLimits,
    Timing,
    needed,
    observe,
    observe_background,
    wanted,
)

# Moving a replica costs a start, and evening out an overload makes every model miss its target.
_FAR_BUSIER = 8
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Decision:
    replicas: int
    reason: str  # for a change from the sample's target


def decide(
    limits: Mapping[str, ScalingLimits],
    capacity: Mapping[str, float],
    samples: Mapping[str, LoadSample],
    histories: Mapping[str, DemandHistory],
    now: float,
    timing: Timing,
) -> tuple[dict[str, Decision], dict[str, DemandHistory]]:
    """A decision for every deployment, and the histories to pass to the next call."""
    histories = {n: observe(histories.get(n), limits[n], samples[n], now, timing) for n in samples}
    histories = {n: observe_background(each, limits[n], timing) for n, each in histories.items()}
    wants = {name: wanted(history, limits[name], timing) for name, history in histories.items()}
    ledger = _Ledger(limits, capacity, histories, timing)
    for name, sample in samples.items():
        kept = max(min(wants[name], sample.target), ledger.floor(name))
        ledger.book(name, kept, _reason(histories[name], limits[name], kept))

    for name in sorted(samples, key=ledger.urgency, reverse=True):
        if ledger.is_starving(name):
            ledger.make_room(name)
        history = histories[name]
        if any(samples[donor].draining for donor in history.donors & samples.keys()):
            histories[name] = replace(history, room_due_at=now)
        elif history.is_stranded(timing.settle_s) and ledger.squeeze(name):
            histories[name] = replace(history, unplaced_since=now, squeezed_at=now)

    growing = [name for name in samples if wants[name] > ledger.counts[name]]
    while growing := [n for n in growing if ledger.counts[n] < wants[n] and not ledger.gave(n)]:
        name = max(growing, key=ledger.urgency)
        if not ledger.grow(name):
            growing.remove(name)
    ledger.fill_with_background()
    for donor, taker in ledger.gifts:
        histories[taker] = replace(histories[taker], donors=histories[taker].donors | {donor})
    return {
        name: Decision(ledger.counts[name], ledger.reasons[name]) for name in samples
    }, histories


class _Ledger:
    """The replicas of one decision, and what they leave free."""

    def __init__(
        self,
        limits: Mapping[str, ScalingLimits],
        capacity: Mapping[str, float],
        histories: Mapping[str, DemandHistory],
        timing: Timing,
    ) -> None:
        self._limits, self._histories, self._timing = limits, histories, timing
        self._free = dict(capacity)
        self.counts = dict.fromkeys(histories, 0)
        self.reasons: dict[str, str] = {}
        self.gifts: set[tuple[str, str]] = set()  # donor and taker

    def book(self, name: str, count: int, reason: str) -> None:
        for resource, amount in self._limits[name].takes.items():
            self._free[resource] -= amount * (count - self.counts[name])
        self.counts[name], self.reasons[name] = count, reason

    def gave(self, name: str) -> bool:
        return any(donor == name for donor, _ in self.gifts)

    def floor(self, name: str) -> int:
        return max(self._limits[name].min_replicas, int(self._histories[name].sample.has_requests))

    def is_starving(self, name: str) -> bool:
        sample = self._histories[name].sample
        return sample.running == 0 and self.floor(name) > 0

    def urgency(self, name: str) -> tuple[int, float]:
        return self._limits[name].priority, self._histories[name].demand / max(self.counts[name], 1)

    def make_room(self, name: str) -> bool:
        """Take replicas until nothing that `name` uses is overbooked, or none can be taken."""
        while short := {r for r in self._limits[name].takes if self._free[r] < -_ROUNDING}:
            if not self._take(name, short, self.counts[name] - 1):
                return False
        return True

    def grow(self, name: str) -> bool:
        """Add one replica. If there is no room to be had, nothing changes."""
        if self._must_leave_gaps(name):
            return False
        before = dict(self._free), dict(self.counts), dict(self.reasons), set(self.gifts)
        count = self.counts[name] + 1
        self.book(name, count, _reason(self._histories[name], self._limits[name], count))
        if self.make_room(name):
            return True
        self._free, self.counts, self.reasons, self.gifts = before
        return False

    def squeeze(self, name: str) -> bool:
        """Free a replica's worth for one that fits on paper only: in gaps, or on a lost node.

        Or for the first replica of a new version, which starts beside the old ones.
        """
        takes, sample = self._limits[name].takes, self._histories[name].sample
        placed = sample.target - sample.unplaced
        if not takes or self.counts[name] <= placed:
            return False
        resource = next(iter(takes))  # the scarcest comes first
        before = self._free[resource]
        while self._free[resource] - before < takes[resource] - _ROUNDING:
            if not self._take(name, {resource}, placed):
                break
        is_replacement = sample.running >= sample.target
        if (
            is_replacement
            and self._free[resource] == before
            and self.counts[name] > self.floor(name)
        ):
            self.book(name, self.counts[name] - 1, "makes room for its new version")
        return self._free[resource] > before

    def fill_with_background(self) -> None:
        """Replicas that have started keep their room, before any new one gets some."""
        wants = {
            name: wanted(history.with_background, self._limits[name], self._timing)
            for name, history in self._histories.items()
            if history.with_background
        }
        awaited = {
            resource
            for name in self._histories
            if self._is_awaiting_room(name)
            for resource in self._limits[name].takes
        }
        names = sorted(wants, key=lambda name: -self._limits[name].priority)
        for name in names:
            target = self._histories[name].sample.target
            self._fill(name, min(wants[name], target), awaited)
            if self.counts[name] < min(wants[name], target) and not self.gave(name):
                self.reasons[name] = "its background work made way for live requests"
        for name in names:
            if not self.gave(name):
                self._fill(name, wants[name], awaited)

    def _is_awaiting_room(self, name: str) -> bool:
        """Whether a replica for live requests fits on paper, and Ray has long found no place."""
        history = self._histories[name]
        placed = history.sample.target - history.sample.unplaced
        is_replacement = history.sample.running >= history.sample.target
        is_late = history.lasted(history.unplaced_since, self._timing.settle_s / 2)
        return is_late and (self.counts[name] > placed or is_replacement)

    def _fill(self, name: str, count: int, awaited: set[str]) -> None:
        limits = self._limits[name]
        if limits.takes_turns:  # a load would send a live model to sleep, so it is done only once
            count = min(count, 1)
        reason = f"{self._histories[name].sample.background:.1f} background requests, in free room"
        while self.counts[name] < count and all(
            resource not in awaited and self._free[resource] > amount - _ROUNDING
            for resource, amount in limits.takes.items()
        ):
            self.book(name, self.counts[name] + 1, reason)

    def _must_leave_gaps(self, name: str) -> bool:
        """Room that was freed for a waiting replica is not for others to fill."""
        return any(
            history.sample.unplaced
            and not history.lasted(history.squeezed_at, 2 * self._timing.settle_s)
            and next(iter(self._limits[other].takes)) in self._limits[name].takes
            for other, history in self._histories.items()
        )

    def _take(self, taker: str, resources: set[str], taker_has: int) -> bool:
        offers = [
            (rank, donor)
            for donor, count in self.counts.items()
            if donor != taker
            and count > self._limits[donor].min_replicas
            and not resources.isdisjoint(self._limits[donor].takes)
            and (rank := self._rank(donor, taker, taker_has)) is not None
        ]
        if not offers:
            return False
        (tier, *_), donor = min(offers)
        why = (
            "it was spare",
            "that has priority",
            "that is far busier",
            "that had none",
            "its turn",
        )
        self.book(donor, self.counts[donor] - 1, f"gave a replica to {taker}: {why[tier]}")
        self.gifts.add((donor, taker))
        return True

    def _rank(self, donor: str, taker: str, taker_has: int) -> tuple[int, int, float] | None:
        """How readily `donor` gives `taker` a replica, lowest first; None if it does not."""
        history, timing = self._histories[donor], self._timing
        priority, left = self._limits[donor].priority, self.counts[donor] - 1
        pressure = history.peak(timing.settle_s) / left if left else math.inf
        if left >= needed(history, timing.settle_s, timing.settle_s):
            return 0, priority, pressure if left else history.active_at - history.seen_at
        if left >= self.floor(donor):
            if priority < self._limits[taker].priority:
                return 1, priority, pressure
            taker_pressure = self._histories[taker].demand / max(taker_has, 1)
            if priority == self._limits[taker].priority and pressure * _FAR_BUSIER < taker_pressure:
                return 2, priority, pressure
            return (3, priority, pressure) if self.is_starving(taker) else None
        waited = self._histories[taker].lasted(self._histories[taker].unplaced_since, timing.turn_s)
        had_turn = history.sample.running and history.lasted(history.running_since, timing.turn_s)
        if self.is_starving(taker) and waited and had_turn:
            return 4, priority, history.running_since
        return None


def _reason(history: DemandHistory, limits: ScalingLimits, count: int) -> str:
    sample = history.sample
    if not sample.has_requests:
        return "its minimum" if count > sample.target else "idle"
    if sample.running == 0:
        return "a request is waiting"
    load = f"{sample.ongoing:.1f} requests in flight, at {history.load:.3g} per replica"
    if limits.latency_target_ms and sample.latency_ms > limits.latency_target_ms:
        return f"latency {sample.latency_ms:.0f} ms is over {limits.latency_target_ms:g} ms; {load}"
    if history.demand > sample.ongoing / history.load:
        return f"the KV cache is {sample.kv_pressure:.0%} full; {load}"
    return load
