import random

import pytest

from deployments.engine.scheduler import Fork, Scheduler, Sequence
from tests.support.fakes import LedgerRunner, hashed


def run_step(scheduler, runner):
    step = scheduler.schedule()
    for move in step.moves:
        if isinstance(move, Fork):
            runner.fork(move.source, move.target, move.length)
        else:
            runner.free(move.slot)
    runner.forward(list(step.chunks.values()))
    scheduler.advance(step)
    return step


def new_sequence(tokens):
    return Sequence(list(tokens), logits_from=len(tokens) - 1)


@pytest.mark.parametrize("rewinds", [True, False])
@pytest.mark.parametrize("seed", range(30))
def test_random_arrivals_and_aborts_leak_nothing_and_starve_nobody(seed, rewinds):
    rng = random.Random(seed)
    slots, kv_tokens, step_tokens = rng.randint(1, 6), rng.randint(20, 90), rng.randint(2, 24)
    scheduler = Scheduler(slots, kv_tokens, step_tokens, rewinds)
    runner = LedgerRunner(hashed, kv_tokens, rewinds)
    openings = [rng.choices(range(3), k=kv_tokens) for _ in range(3)]
    live, finished = {}, 0  # by age: the length at which each ends
    for tick in range(20_000):
        if tick < 200 and rng.random() < 0.25:
            total = rng.choice([kv_tokens, rng.randint(2, kv_tokens), rng.randint(2, 12)])
            length = rng.randint(1, total - 1)
            shared = rng.randint(0, length)
            prompt = rng.choice(openings)[:shared] + rng.choices(range(3), k=length - shared)
            live[sequence := new_sequence(prompt)] = total
            scheduler.add(sequence)
        if live and tick < 200 and rng.random() < 0.05:
            scheduler.remove(victim := rng.choice(list(live)), keep_prefix=rng.random() < 0.8)
            del live[victim]
        for sequence in scheduler.running:
            if rewinds and sequence.pending == 1:
                sequence.draft = rng.choices(range(3), k=rng.randint(0, 3))

        step = run_step(scheduler, runner)

        assert sum(len(chunk.tokens) for chunk in step.chunks.values()) <= step_tokens + slots
        if live and step_tokens // 2:
            assert next(iter(live)) in step.chunks, "the oldest sequence must always advance"
        for sequence in step.chunks:
            held = sequence.tokens[: sequence.computed] + sequence.unconfirmed
            assert runner.slots[sequence.slot] == held
            drafted = sequence.pending == 0
            while drafted and len(sequence.tokens) < live[sequence]:
                drafted = sequence.append(rng.randrange(3))
            if len(sequence.tokens) == live[sequence]:
                scheduler.remove(sequence)
                del live[sequence]
                finished += 1
        if tick >= 200 and not live:
            break

    run_step(scheduler, runner)
    assert finished > 20
    assert not (live or scheduler.running or scheduler.waiting)
    assert runner.slots == scheduler.cached
    assert sorted([*scheduler.cached, *scheduler._empty]) == list(range(slots))


def test_a_long_prompt_does_not_stall_a_running_stream():
    scheduler, runner = Scheduler(4, 1000, 16, True), LedgerRunner(hashed, 1000)
    scheduler.add(stream := new_sequence([1]))
    run_step(scheduler, runner)
    scheduler.add(long := new_sequence([2] * 200))
    while long.pending:
        stream.append(1)
        step = run_step(scheduler, runner)
        assert stream in step.chunks
        assert len(step.chunks[long].tokens) <= 8


def test_cached_prefixes_are_evicted_before_anyone_is_preempted():
    scheduler, runner = Scheduler(4, 30, 64, True), LedgerRunner(hashed, 30)
    scheduler.add(done := new_sequence([1] * 15))
    run_step(scheduler, runner)
    scheduler.remove(done)
    scheduler.add(growing := new_sequence([2] * 10))
    for _ in range(15):
        run_step(scheduler, runner)
        growing.append(2)
    assert (scheduler.cached, scheduler.preempted) == ({}, 0)


def test_a_short_shared_opening_does_not_cost_another_conversation_its_prefix():
    scheduler, runner = Scheduler(4, 200, 64, True), LedgerRunner(hashed, 200)
    reused = []
    for prompt in ([1] * 5 + [2] * 30, [1] * 5 + [3] * 30, [1] * 5 + [2] * 40):
        scheduler.add(sequence := new_sequence(prompt))
        run_step(scheduler, runner)
        scheduler.remove(sequence)
        reused.append(sequence.reused)
    assert reused == [0, 5, 35]
