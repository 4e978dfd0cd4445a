import asyncio
from types import SimpleNamespace

import pytest

from deployments.adapters.pool import HOT_S, PATIENCE_S, Pool


@pytest.fixture
def clock():
    return SimpleNamespace(now_s=100.0)


@pytest.fixture
def pool(clock):
    """Full, of a, b and c."""
    pool = Pool(3000, lambda: clock.now_s)
    for name in "abc":
        pool.add(name, name, 1000)
    return pool


def use(pool, clock, names):
    for name in names:
        clock.now_s += 0.1
        pool.release(pool.take(name))


async def waits(task):
    for _ in range(10):
        await asyncio.sleep(0)
    return not task.done()


async def test_the_least_recently_used_idle_ones_go(pool, clock):
    use(pool, clock, "bca")
    pool.take("b")
    await pool.make_room(1000)
    assert [*pool.entries] == ["a", "b"]
    await pool.make_room(1500)
    assert [*pool.entries] == ["b"]


async def test_a_flood_of_cold_ones_leaves_a_hot_one_in(pool, clock):
    use(pool, clock, "aa")
    busy = [pool.take("b"), pool.take("c")]
    making = asyncio.create_task(pool.make_room(1000))
    assert await waits(making)
    pool.release(busy[1])
    await making
    assert [*pool.entries] == ["a", "b"]
    clock.now_s += HOT_S
    await pool.make_room(2000)
    assert [*pool.entries] == ["b"]


async def test_busy_ones_do_not_keep_a_cold_one_out(pool, clock):
    held = {name: pool.take(name) for name in "abc"}
    making = asyncio.create_task(pool.make_room(1000))
    assert await waits(making)
    clock.now_s += PATIENCE_S + 1
    use(pool, clock, "c")
    assert await waits(making) and pool.take("a") is None and pool.take("b")
    pool.release(held["a"])
    await making
    assert [*pool.entries] == ["b", "c"]
