"""Replicas' cycles over a real ledger file. Their memory is a count that the test watches."""

import asyncio
import subprocess
import sys

import pytest

from deployments.errors import Unavailable, Yielded
from deployments.sleep import ledger, ledger_file
from deployments.sleep.cycle import SleepCycle
from deployments.sleep.ledger import Claim
from deployments.sleep.ledger_file import LedgerFile

ONE_OF_TWO = Claim({"ram": 2}, {}, {"ram": 1})


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger_file, "_RECOVERY_S", 0)
    monkeypatch.setattr(ledger, "_LEAST_TURN_S", 0.1)
    return tmp_path / "ledger.json"


class Sleeper:
    def __init__(self, awake, file=None, sleep_after_s=60):
        self.awake, self.wakes = awake, 0
        self.cycle = SleepCycle(self.sleep, self.wake, file)
        self.cycle.configure(sleep_after_s, 0)

    async def started(self):
        await self.cycle.start(self.wake)
        return self

    async def wake(self):
        self.awake.add(self)
        self.wakes += 1
        assert len(self.awake) <= 2
        await asyncio.sleep(0.005)

    async def sleep(self):
        await asyncio.sleep(0.005)
        self.awake.remove(self)

    async def request(self):
        async with self.cycle.awake():
            for _ in range(3):
                assert self in self.awake
                await asyncio.sleep(0.005)


async def until(check):
    async with asyncio.timeout(60):
        while not check():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


async def test_an_idle_replica_sleeps_and_requests_share_one_wake():
    one = await Sleeper(set(), sleep_after_s=0).started()
    await until(lambda: one.cycle.phase == "asleep")
    assert not one.awake
    await asyncio.gather(*(one.request() for _ in range(5)))
    assert one.wakes == 2
    assert one.cycle.wake_s > 0


async def test_a_request_that_is_cancelled_while_it_waits_does_not_keep_the_replica_awake():
    one = await Sleeper(set(), sleep_after_s=0).started()
    for phase in ("asleep", "waking", "awake"):
        await until(lambda: one.cycle.phase == "asleep")
        request = asyncio.create_task(one.request())
        await asyncio.sleep(0)
        while one.cycle.phase != phase:  # noqa: ASYNC110
            await asyncio.sleep(0)
        request.cancel()
        await asyncio.wait([request])
    await until(lambda: one.cycle.phase == "asleep" and not one.cycle.waiting)


async def test_a_failed_wake_fails_the_health_check():
    one = await Sleeper(set(), sleep_after_s=0).started()
    await until(lambda: one.cycle.phase == "asleep")
    one.awake |= {"another", "and another"}
    request = asyncio.create_task(one.request())
    await until(one.cycle._task.done)
    with pytest.raises(AssertionError):
        one.cycle.check_health()
    request.cancel()


async def test_five_busy_replicas_take_turns_in_room_for_two_and_lose_no_request(path):
    awake = set()
    files = [LedgerFile(path, ONE_OF_TWO, str(number)) for number in range(5)]
    sleepers = await asyncio.gather(*(Sleeper(awake, file).started() for file in files))

    async def client(sleeper):
        while min(each.wakes for each in sleepers) < 3:
            await sleeper.request()

    async with asyncio.timeout(120):
        await asyncio.gather(*(client(each) for each in sleepers for _ in range(2)))
    for each in sleepers:
        each.cycle.check_health()


def post(file, phase):
    return file.post(phase, 0, None, 1000.0)


def test_a_dead_replica_s_memory_is_free_again(path):
    code = (
        "import sys, pathlib; from deployments.sleep import ledger, ledger_file as f;"
        "claim = ledger.Claim({'ram': 2}, {}, {'ram': 2});"
        "print(f.LedgerFile(pathlib.Path(sys.argv[1]), claim, 'x').post('waking', 0, None, 0));"
        "sys.stdout.flush(); input()"
    )
    ours = LedgerFile(path, ONE_OF_TWO, "ours")
    post(ours, "asleep")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, path], **pipes) as other:
        assert other.stdout.readline() == b"awake\n"
        assert post(ours, "waiting") == "waiting"
        other.kill()
    assert post(ours, "waiting") == "awake"


@pytest.mark.parametrize("damage", [b"", b'{"ledger": 1', None])
def test_a_lost_ledger_grants_nothing_until_the_holders_have_posted_again(
    path, monkeypatch, damage
):
    first, second, third = (LedgerFile(path, ONE_OF_TWO, name) for name in "abc")
    assert [post(each, "waiting") for each in (first, second)] == ["awake", "awake"]
    path.unlink() if damage is None else path.write_bytes(damage)
    monkeypatch.setattr(ledger_file, "_RECOVERY_S", 100)
    assert post(third, "waiting") == "waiting"
    assert [post(each, "awake") for each in (first, second)] == ["awake", "awake"]
    later_s = ledger_file.time.monotonic() + 101
    monkeypatch.setattr(ledger_file.time, "monotonic", lambda: later_s)
    assert post(third, "waiting") == "waiting"
    post(first, "asleep")
    assert post(third, "waiting") == "awake"


def test_a_replica_that_can_never_fit_is_told_so(path):
    post(LedgerFile(path, Claim({"ram": 2}, {"ram": 2}, {}), "pinned"), "waiting")
    with pytest.raises(Unavailable, match="never sleep, leaves this one no room"):
        post(LedgerFile(path, ONE_OF_TWO, "sleeper"), "waiting")


def test_only_memory_that_was_measured_as_freed_is_handed_out(path):
    kept = {"ram": 2}
    leaky = LedgerFile(path, Claim({"ram": 4}, {}, {"ram": 3}), "leaky", kept.copy)
    large, small = (LedgerFile(path, Claim({}, {}, {"ram": n}), str(n)) for n in (3, 2))

    def wake_and_sleep():
        states = [post(leaky, phase) for phase in ("waiting", "waking", "awake", "asleep")]
        assert states == ["awake", "awake", "awake", "asleep"]

    wake_and_sleep()
    with pytest.raises(Unavailable, match="no room"):
        post(large, "waiting")
    assert post(small, "waiting") == "awake"
    post(small, "asleep")
    kept.clear()
    wake_and_sleep()
    assert post(large, "waiting") == "awake"


async def in_background(sleeper, started, places=2):
    async with sleeper.cycle.background(places), sleeper.cycle.awake():
        started.append(sleeper)
        await asyncio.Event().wait()


async def test_background_calls_wake_a_replica_only_in_free_room_and_hand_it_back(
    path, monkeypatch
):
    monkeypatch.setattr("deployments.sleep.cycle._BACKGROUND_WAIT_S", 600)
    awake, started = set(), []
    files = [LedgerFile(path, ONE_OF_TWO, name) for name in "abc"]
    batch = await Sleeper(awake, files[0], sleep_after_s=0).started()
    await until(lambda: batch.cycle.phase == "asleep")
    busy, idle = [await Sleeper(awake, file).started() for file in files[1:]]
    async with busy.cycle.awake():
        call = asyncio.create_task(in_background(batch, started))
        await asyncio.sleep(0.3)
        assert (awake, started, batch.cycle.waiting) == ({busy, idle}, [], 0)
        idle.cycle.configure(0, 0)
        await until(lambda: started)
        await asyncio.wait_for(idle.request(), 60)
        with pytest.raises(Yielded):
            await call


async def test_a_replica_refuses_background_calls_beyond_their_places_and_no_live_one():
    one, started = await Sleeper(set()).started(), []
    calls = [asyncio.create_task(in_background(one, started)) for _ in range(3)]
    with pytest.raises(Yielded):
        await calls.pop()
    await one.request()
    assert len(started) == 2
    for call in calls:
        call.cancel()
