"""Sleeping replicas in the simulated cluster, with the real ledger on each GPU.

Requests fill a model's awake replicas in turn, and the rest wake another. Moving weights between
pinned RAM and a GPU is assumed to run at 20 GB/s, and a wake to take half a second more.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks.simulated_cluster import FULL_SERVICE_S, STEP_S, Floats, Replica, Replicas
from deployments.sleep.ledger import GPU, Holder, Ledger
from deployments.sleep.ledger_file import enter
from serve_app.planning.placement import UNIT
from serve_app.planning.plan import Plan

SLEEP_AFTER_S = 10.0
BUS_BYTES_PER_S = 20e9
CAPTURE_S = 0.5  # of the CUDA graphs
_ORDER = {"awake": 0, "waiting": 1, "asleep": 2, "yielding": 3}


@dataclass
class _Sleeper:
    holder: Holder
    ledger: Ledger
    copy_s: float
    awake_at: float = math.inf
    asleep_at: float = math.inf  # once it has begun to make way


class SleepingReplicas(Replicas):
    def __init__(
        self, plan: Plan, start_s: Mapping[str, float], weights_bytes: Mapping[str, int]
    ) -> None:
        super().__init__(plan, start_s)
        self._plan, self._weights_bytes = plan, weights_bytes
        self._ledgers: dict[tuple[int, int], Ledger] = {}
        self._sleepers: dict[Replica, _Sleeper] = {}

    def serving(self, now: float, wanted: Floats) -> list[int]:
        """Those awake by the end of the step. `wanted` is each model's load, in replicas."""
        ready = [[self._sleeper(r) for r in each if r.ready_at <= now] for each in self.of.values()]
        for sleepers, count in zip(ready, wanted, strict=True):
            sleepers.sort(key=lambda each: _ORDER[each.holder.state])
            if count > sum(each.holder.state in ("awake", "waiting") for each in sleepers):
                sleepers.sort(key=lambda each: _preference(each, now))
            for rank, sleeper in enumerate(sleepers):
                _post(sleeper, rank < count, now)
        for ledger in self._ledgers.values():
            self._settle(ledger, now)
        return [
            sum(s.awake_at <= now + STEP_S and s.asleep_at == math.inf for s in sleepers)
            for sleepers in ready
        ]

    def is_waking(self, name: str) -> bool:
        sleepers = filter(None, map(self._sleepers.get, self.of[name]))
        return any(each.holder.state == "waiting" for each in sleepers)

    def gpus_in_use(self) -> float:
        return sum(UNIT - ledger.free()[GPU] for ledger in self._ledgers.values()) / UNIT

    def _sleeper(self, replica: Replica) -> _Sleeper:
        if replica not in self._sleepers:
            claim = self._plan.models[replica.model].claim
            assert claim, "the fleet is not oversubscribed"
            copy_s = self._weights_bytes[replica.model] / BUS_BYTES_PER_S
            holder = Holder(claim.resident, claim.releasable, wake_s=copy_s + CAPTURE_S)
            holder.state, holder.is_admitted = "asleep", True
            ledger = self._ledgers.setdefault((replica.node, *replica.gpus), Ledger({GPU: UNIT}))
            ledger.holders[replica] = holder
            self._sleepers[replica] = _Sleeper(holder, ledger, copy_s)
        return self._sleepers[replica]

    def _book(self, replica: Replica, sign: int) -> None:
        super()._book(replica, sign)
        if sign < 0 and self._sleepers.pop(replica, None):
            del self._ledgers[replica.node, *replica.gpus].holders[replica]

    def _settle(self, ledger: Ledger, at: float) -> None:
        """At the start of the step, and again whenever a replica falls asleep within it."""
        sleepers, end = [self._sleepers[replica] for replica in ledger.holders], at + STEP_S
        while at < end:
            for each in sleepers:
                if each.asleep_at <= at:
                    each.holder.state, each.awake_at, each.asleep_at = "asleep", math.inf, math.inf
            ledger.settle(at)
            for each in sleepers:
                if each.holder.state == "awake" and each.awake_at == math.inf:
                    each.awake_at = at + each.holder.wake_s
                if each.holder.state == "yielding" and each.asleep_at == math.inf:
                    is_busy = each.holder.idle_since_s is None
                    each.asleep_at = at + each.copy_s + FULL_SERVICE_S * is_busy
            at = min((each.asleep_at for each in sleepers), default=end)


def _preference(sleeper: _Sleeper, now: float) -> tuple[int, bool]:
    holder = sleeper.holder
    has_room = holder.state == "asleep" and sleeper.ledger.has_room_for(holder, now)
    return _ORDER[holder.state], not has_room


def _post(sleeper: _Sleeper, has_requests: bool, now: float) -> None:
    holder = sleeper.holder
    if has_requests:
        holder.idle_since_s = None
    elif holder.idle_since_s is None:
        holder.idle_since_s = now
    if holder.state == "asleep":
        enter(holder, "waiting" if has_requests else "asleep", now)
    elif holder.state == "awake" and sleeper.awake_at <= now:
        enter(holder, "awake", now)
        if holder.idle_since_s is not None and now - holder.idle_since_s >= SLEEP_AFTER_S:
            holder.state = "yielding"
