"""Decides which replicas of a node hold its memory. Pure: it has no clock and does no I/O.

A replica that wants to wake is granted memory only if that is free. To make room, others are asked
to sleep: idle ones first, then busy ones of a lower priority, then busy ones whose turn is over.
One that is asked finishes its running requests first. Nobody waits for ever, whatever its priority.

Background work is apart from all that. A replica that has no other counts as idle, and one that is
to wake for it gets only memory that is free, and that no other replica waits for.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

RAM, GPU = "ram", "gpu"

Amounts = Mapping[str, int]
"""By device: bytes of RAM, or ten-thousandths of a GPU."""

State = Literal["asleep", "waiting", "awake", "yielding"]
"""A replica holds its memory while it is `awake`, and while it is `yielding`: asked to sleep."""

# In multiples of the time that a replica takes to wake, so that waking stays a small part of it.
_TURN_WAKES, _LEAST_TURN_S = 10, 5.0
_STAY_WAKES = 2  # before even a higher priority takes its place
OVERDUE_S = 30.0
"""After waiting this long, a replica goes before any priority."""


@dataclass(frozen=True)
class Claim:
    """What the plan lets a replica take of a node that is oversubscribed."""

    capacity: Amounts
    resident: Amounts
    releasable: Amounts


@dataclass
class Holder:
    resident: Amounts  # what it keeps while it sleeps
    releasable: Amounts  # what it gives back; nothing, if it never sleeps
    priority: int = 0
    state: State = "waiting"
    since_s: float = 0.0  # when it entered that state, or finished waking
    is_admitted: bool = False  # whether `resident` has been granted
    is_waking: bool = False
    idle_since_s: float | None = None  # None while it has live requests
    wake_s: float = 0.0  # what its latest wake took
    is_background: bool = False  # it wakes, or waits to, and not for a live request

    @property
    def held(self) -> Counter[str]:
        held = Counter(self.resident if self.is_admitted else {})
        return held + Counter(self.releasable) if self.state in ("awake", "yielding") else held

    @property
    def needed(self) -> Counter[str]:
        return Counter(self.releasable) + Counter({} if self.is_admitted else self.resident)


@dataclass
class Ledger:
    capacity: dict[str, int] = field(default_factory=dict)
    holders: dict[str, Holder] = field(default_factory=dict)

    def free(self) -> Counter[str]:
        free = Counter(self.capacity)
        for holder in self.holders.values():
            free.subtract(holder.held)
        return free

    def can_ever_fit(self, holder: Holder) -> bool:
        """Whether it could wake if every other replica that can sleep did."""
        holding = (h for h in self.holders.values() if h.state in ("awake", "yielding"))
        return not _short(holder.needed, _sum(self.free(), _releasable(holding)))

    def has_room_for(self, sleeper: Holder, now_s: float) -> bool:
        """Whether it could wake now, at the expense of idle replicas alone."""
        room = self.free()
        for holder in self.holders.values():
            if holder.state == "waiting" and not holder.is_background:
                room.subtract(holder.needed)
            elif holder.state == "awake" and _is_idle(holder, now_s):
                room.update(holder.releasable)
        return not _short(sleeper.needed, room)

    def settle(self, now_s: float) -> None:
        """Grant memory to those that wait, and ask others to sleep for the rest."""
        waiting = [holder for holder in self.holders.values() if holder.state == "waiting"]
        if not waiting:
            return
        free = self.free()
        coming = _releasable(h for h in self.holders.values() if _is_leaving(h))
        closed: set[str] = set()  # devices that are being cleared for an overdue replica
        wanted: set[str] = set()  # devices for which a live request goes on waiting
        for waiter in sorted(waiting, key=lambda holder: _rank(holder, now_s)):
            needed = waiter.needed
            is_open = closed.isdisjoint(needed)
            is_free = is_open and not _short(needed, free)
            if is_free and (not waiter.is_background or wanted.isdisjoint(needed)):
                waiter.state, waiter.since_s = "awake", now_s
                waiter.is_admitted = waiter.is_waking = True
                free.subtract(needed)
                continue
            if waiter.is_background:
                continue
            wanted.update(needed)
            if not is_open:
                continue
            victims = self._victims(waiter, _sum(free, coming), now_s)
            if victims is not None:
                for victim in victims:
                    victim.state = "yielding"
                coming.update(_releasable(victims))
                for device, amount in needed.items():  # set aside, so that no later waiter takes it
                    taken = min(amount, max(coming[device], 0))
                    coming[device] -= taken
                    free[device] -= amount - taken
            elif _is_overdue(waiter, now_s) and self.can_ever_fit(waiter):
                closed.update(needed)

    def _victims(self, waiter: Holder, room: Counter[str], now_s: float) -> list[Holder] | None:
        """Those whose sleep makes enough room, or None if there are too few as yet."""
        offers = [
            (rank, holder)
            for holder in self.holders.values()
            if holder.state == "awake" and (rank := _readiness(holder, waiter, now_s))
        ]
        victims: list[Holder] = []
        for _, holder in sorted(offers, key=lambda offer: offer[0]):
            if not _short(waiter.needed, room).isdisjoint(holder.releasable):
                victims.append(holder)
                room.update(holder.releasable)
        if _short(waiter.needed, room):
            return None
        for victim in victims[::-1]:  # a later, larger one may have made an earlier one needless
            room.subtract(victim.releasable)
            if _short(waiter.needed, room):
                room.update(victim.releasable)
            else:
                victims = [other for other in victims if other is not victim]
        return victims


def _rank(waiter: Holder, now_s: float) -> tuple[float, ...]:
    if waiter.is_background:
        return 2, -waiter.priority, waiter.since_s
    if _is_overdue(waiter, now_s):
        return 0, waiter.since_s
    return 1, -waiter.priority, waiter.since_s


def _is_overdue(waiter: Holder, now_s: float) -> bool:
    return now_s - waiter.since_s >= OVERDUE_S


def _is_leaving(holder: Holder) -> bool:
    """One that wakes for background work will be idle, so no busy one need sleep in its place."""
    is_waking = holder.state == "awake" and holder.is_waking
    return holder.state == "yielding" or (is_waking and holder.is_background)


def _is_idle(holder: Holder, now_s: float) -> bool:
    """A pause between two requests that is shorter than a wake is no reason to pay for one."""
    return holder.idle_since_s is not None and now_s - holder.idle_since_s >= holder.wake_s


def _readiness(holder: Holder, waiter: Holder, now_s: float) -> tuple[float, ...] | None:
    """How readily `holder` sleeps for `waiter`, lowest first. None if it does not."""
    if holder.is_waking:
        return None
    awake_s = now_s - holder.since_s
    if _is_idle(holder, now_s):
        return 0, holder.priority, holder.idle_since_s or 0
    if holder.priority < waiter.priority and awake_s >= _STAY_WAKES * holder.wake_s:
        return 1, holder.priority, holder.since_s
    had_turn = awake_s >= max(_LEAST_TURN_S, _TURN_WAKES * holder.wake_s)
    if had_turn and (holder.priority == waiter.priority or _is_overdue(waiter, now_s)):
        return 2, holder.priority, holder.since_s
    return None


def _releasable(holders: Iterable[Holder]) -> Counter[str]:
    return sum((Counter(holder.releasable) for holder in holders), Counter())


def _sum(first: Counter[str], second: Counter[str]) -> Counter[str]:
    """Unlike `+`, it keeps negative amounts."""
    total = first.copy()
    total.update(second)
    return total


def _short(needed: Counter[str], room: Counter[str]) -> set[str]:
    return {device for device, amount in needed.items() if amount > room[device]}
