import random

import pytest

from deployments.scoring.schedule import BatchLimits, FairSchedule

LIMITS = BatchLimits(tokens=400, rows=8, padding_tokens=30)


def test_callers_share_batches_of_like_lengths():
    schedule = FairSchedule(LIMITS)
    schedule.add("a", [20, 100])
    schedule.add("b", [98, 19, 21, 95])
    assert schedule.next_batch() == [("a", 1), ("b", 0), ("b", 3)]
    assert schedule.next_batch() == [("a", 0), ("b", 1)]
    assert schedule.next_batch() == [("b", 2)]
    assert not schedule


def test_requests_of_one_size_finish_in_order_of_arrival():
    schedule = FairSchedule(LIMITS)
    served = []
    for name in "abc":
        schedule.add(name, [100] * 12)
        served += schedule.next_batch()
    while schedule:
        served += schedule.next_batch()
    assert "".join(name for name, _ in served) == "a" * 12 + "b" * 12 + "c" * 12


def test_small_requests_overtake_a_large_one_from_its_start_to_near_its_end():
    schedule = FairSchedule(LIMITS)
    schedule.add("large", [400] * 300)
    for small in range(98):
        schedule.add(small, [399])
        assert schedule.next_batch() == [(small, 0)]
        assert [schedule.next_batch()[0][0] for _ in range(3)] == ["large"] * 3


def test_a_stream_of_small_requests_that_fills_the_model_does_not_starve_a_large_one():
    schedule = FairSchedule(LIMITS)
    schedule.add("large", [400] * 10)
    for small in range(200):
        schedule.add(small, [399])
        schedule.next_batch()
    assert "large" not in schedule.requests()


def test_without_padding_any_lengths_fill_a_batch():
    schedule = FairSchedule(LIMITS.unpadded())
    schedule.add("a", [10, 300])
    schedule.add("b", [500, 80, 20])
    assert schedule.next_batch() == [("a", 1), ("a", 0), ("b", 1)]
    assert schedule.next_batch() == [("b", 0)]


def test_a_client_gets_its_half_however_many_requests_another_sends():
    schedule = FairSchedule(LIMITS)
    for number in range(100):
        schedule.add(number, [400], "flood")
    for _ in range(20):
        schedule.next_batch()
    schedule.add("light", [400] * 10, "light")
    served = [schedule.next_batch()[0][0] for _ in range(20)]
    assert served[0] == "light"
    assert served.count("light") == 10
    assert served[:10].count("light") <= 6  # its idle time earned it nothing


def test_clients_that_come_back_at_once_do_not_starve_one_that_waits():
    schedule = FairSchedule(LIMITS)
    schedule.add("large", [400] * 10, "patient")
    for number in range(40):
        schedule.add(number, [400], f"eager {number % 2}")
        schedule.next_batch()
    assert "large" not in schedule.requests()


@pytest.mark.parametrize("seed", range(20))
def test_every_pair_runs_once_within_the_limits_unless_dropped(seed):
    rng, schedule = random.Random(seed), FairSchedule(LIMITS)
    lengths, unrun = {}, set()
    for step in range(100_000):
        if step < 200 and rng.random() < 0.3:
            lengths[step] = [rng.randint(3, 500) for _ in range(rng.choice([1, 3, 40]))]
            schedule.add(step, lengths[step])
            unrun |= {(step, index) for index in range(len(lengths[step]))}
        if schedule and rng.random() < 0.02:
            dropped = rng.choice(schedule.requests())
            assert schedule.drop(dropped)
            unrun = {place for place in unrun if place[0] != dropped}
        if schedule:
            batch = schedule.next_batch()
            sizes = [lengths[request][index] for request, index in batch]
            assert 1 <= len(batch) <= LIMITS.rows
            assert len(batch) == 1 or len(batch) * max(sizes) <= LIMITS.tokens
            assert len(batch) * max(sizes) - sum(sizes) <= LIMITS.padding_tokens
            for place in batch:
                unrun.remove(place)
        elif step >= 200:
            break
    assert not unrun
