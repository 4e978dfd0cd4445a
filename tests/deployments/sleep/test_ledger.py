"""The ledger's rules, and seeded runs of replicas that obey it, on a clock of the test's own."""

import random
from copy import deepcopy
from dataclasses import dataclass

import pytest

from deployments.sleep.ledger import OVERDUE_S, Holder, Ledger
from deployments.sleep.ledger_file import enter


def holder(size, state="awake", resident=0, **fields):
    fields.setdefault("wake_s", 1.0)
    return Holder({"ram": resident}, {"ram": size}, state=state, is_admitted=True, **fields)


def settled(now_s, capacity=10, **holders):
    Ledger({"ram": capacity}, holders).settle(now_s)
    return {name: each.state for name, each in holders.items()}


def test_free_memory_is_granted_at_once_and_nobody_sleeps():
    states = settled(1, idle=holder(5, idle_since_s=0), new=holder(5, "waiting"))
    assert states == {"idle": "awake", "new": "awake"}


def test_idle_replicas_sleep_before_busy_ones_of_a_lower_priority():
    idle, busy = holder(5, priority=9, idle_since_s=0), holder(5, priority=-9)
    states = settled(60, idle=idle, busy=busy, new=holder(5, "waiting", since_s=60))
    assert states == {"idle": "yielding", "busy": "awake", "new": "waiting"}


def test_of_busy_replicas_the_lowest_priority_sleeps():
    new = holder(5, "waiting", priority=2, since_s=3)
    states = settled(3, middle=holder(5, priority=1), low=holder(5), new=new)
    assert states == {"middle": "awake", "low": "yielding", "new": "waiting"}


@pytest.mark.parametrize(
    ("priority", "now_s", "state"),
    [(0, 9, "awake"), (0, 10, "yielding"), (1, 29, "awake"), (1, OVERDUE_S, "yielding")],
)
def test_a_busy_replica_has_its_turn_and_a_higher_priority_a_longer_one(priority, now_s, state):
    states = settled(now_s, busy=holder(10, priority=priority), new=holder(10, "waiting"))
    assert states["busy"] == state


def test_a_pause_between_requests_is_not_idleness():
    states = settled(5, steady=holder(10, idle_since_s=4.5), new=holder(10, "waiting"))
    assert states["steady"] == "awake"


def test_no_more_sleep_than_is_needed():
    small, large = holder(2, idle_since_s=0), holder(8, idle_since_s=1)
    states = settled(9, small=small, large=large, new=holder(8, "waiting"))
    assert states == {"small": "awake", "large": "yielding", "new": "waiting"}


def test_room_that_is_being_made_for_one_is_not_taken_by_another():
    first, second = holder(8, "waiting", since_s=1), holder(3, "waiting", since_s=2)
    states = settled(3, leaving=holder(6, "yielding"), first=first, second=second)
    assert states == {"leaving": "yielding", "first": "waiting", "second": "waiting"}


def test_one_that_can_never_fit_is_known_and_holds_nobody_up():
    pinned, large = holder(0, resident=6), holder(5, "waiting")
    assert not Ledger({"ram": 10}, {"pinned": pinned, "large": large}).can_ever_fit(large)
    states = settled(99, pinned=pinned, large=large, small=holder(4, "waiting", since_s=99))
    assert states == {"pinned": "awake", "large": "waiting", "small": "awake"}


@pytest.mark.parametrize(("idle_since_s", "has_room"), [(0, True), (None, False)])
def test_a_sleeper_has_room_unless_busy_replicas_hold_it(idle_since_s, has_room):
    other, sleeper = holder(6, idle_since_s=idle_since_s), holder(6, "asleep")
    assert Ledger({"ram": 10}, {"a": other, "b": sleeper}).has_room_for(sleeper, 5) == has_room


@pytest.mark.parametrize("seed", range(200, 203))
def test_a_waiter_with_only_background_work_changes_nothing_for_the_others(seed):
    rng = random.Random(seed)
    granted = 0
    for _ in range(300):
        others = {
            name: holder(
                rng.randint(1, 4),
                rng.choice(["asleep", "waiting", "awake", "yielding"]),
                priority=rng.randint(0, 1),
                since_s=rng.uniform(0, 60),
                idle_since_s=rng.choice([None, 0]),
            )
            for name in "abcd"
        }
        expected = settled(60, **deepcopy(others))
        batch = holder(rng.randint(1, 6), "waiting", priority=9, is_background=True)
        states = settled(60, **others, batch=batch)
        if states.pop("batch") == "awake":
            granted += 1
            assert "waiting" not in states.values()
            assert Ledger({"ram": 10}, others).free()["ram"] >= batch.releasable["ram"]
        assert states == expected
    assert granted > 30


def test_no_busy_replica_sleeps_while_one_wakes_for_background_work():
    batch = holder(5, is_waking=True, is_background=True, idle_since_s=0)
    holders = {"busy": holder(5), "batch": batch, "new": holder(5, "waiting")}
    assert settled(99, **holders) == {"busy": "awake", "batch": "awake", "new": "waiting"}
    enter(batch, "awake", 99, is_background=True)
    assert settled(99, **holders) == {"busy": "awake", "batch": "yielding", "new": "waiting"}


def test_a_long_wait_for_background_work_makes_no_live_request_overdue():
    waiter = holder(10, "waiting", is_background=True)
    enter(waiter, "waiting", 99)
    assert settled(99, busy=holder(10, priority=1), new=waiter)["busy"] == "awake"


@dataclass
class Simulated:
    """A replica whose wake, last request and sleep each take a while."""

    device: str
    size: int
    priority: int
    demand: float
    phase: str = "asleep"
    until_s: float = 0
    is_wanted: bool = False
    waiting_since_s: float = 0
    idle_since_s: float = 0
    is_leaving: bool = False
    wakes: int = 0

    def tick(self, ledger, name, now_s, rng):
        if self.is_wanted or self.phase in ("waiting", "waking"):
            self.idle_since_s = now_s
        if self.phase != "waiting" and rng.random() < 0.05:
            self.is_wanted = rng.random() < self.demand
        if self.phase == "waking" and now_s >= self.until_s:
            self.phase = "awake"
        elif self.is_leaving and now_s >= self.until_s:
            self.phase, self.is_leaving = "asleep", False
        elif self.phase == "asleep" and self.is_wanted:
            self.phase, self.waiting_since_s = "waiting", now_s
        new = Holder({self.device: 1}, {self.device: self.size}, self.priority, "asleep", wake_s=1)
        entry = ledger.holders.setdefault(name, new)
        entry.is_admitted |= self.wakes > 0
        entry.idle_since_s = None if self.idle_since_s == now_s else self.idle_since_s
        enter(entry, self.phase, now_s)
        return entry

    def obey(self, state, now_s, rng):
        if self.phase == "waiting" and state != "waiting":
            self.phase, self.until_s, self.wakes = "waking", now_s + 1, self.wakes + 1
        elif self.phase == "awake" and state == "yielding" and not self.is_leaving:
            self.is_leaving, self.until_s = True, now_s + rng.uniform(0, 3)


@pytest.mark.parametrize("seed", range(6))
def test_the_ledger_never_overcommits_deadlocks_starves_or_thrashes(seed):
    rng, devices = random.Random(seed), {"gpu:0": 100, "gpu:1": 60}

    def replica():
        device = rng.choice(list(devices))
        size = rng.randint(5, devices[device] - 8)
        return Simulated(device, size, rng.randint(0, 2), rng.choice([0.1, 0.5, 1]))

    replicas = {str(number): replica() for number in range(rng.randint(3, 8))}
    ledger, grants_from_s, wakes = Ledger(dict(devices)), 0, 0
    for now_s in (step / 2 for step in range(1000)):
        if rng.random() < 0.003:  # the ledger is lost
            ledger, grants_from_s = Ledger(dict(devices)), now_s + 1
        if rng.random() < 0.003:  # a replica dies, in any phase, and another takes its place
            name = rng.choice(list(replicas))
            ledger.holders.pop(name, None)
            wakes += replicas[name].wakes
            replicas[name] = replica()
        for name, each in rng.sample(list(replicas.items()), len(replicas)):
            entry = each.tick(ledger, name, now_s, rng)
            if now_s >= grants_from_s:
                ledger.settle(now_s)
            each.obey(entry.state, now_s, rng)
            if each.phase == "waiting":  # a turn, a wake and a drain for each of the others
                since_s = max(each.waiting_since_s, grants_from_s)
                assert now_s - since_s < OVERDUE_S + 16 * len(replicas)
        for device, capacity in devices.items():
            here = [each for each in replicas.values() if each.device == device]
            held = sum(each.size for each in here if each.phase in ("waking", "awake"))
            assert held + sum(each.wakes > 0 for each in here) <= capacity
    wakes += sum(each.wakes for each in replicas.values())
    assert 0 < wakes < 0.15 * 500 * len(replicas)  # a wake takes a second of these 500
