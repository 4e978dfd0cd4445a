"""Background jobs in the scheduler and the engine."""

import asyncio
import math
import random
import threading
from contextlib import closing

import pytest

from deployments.engine.interfaces import Job
from deployments.engine.interrupt import check_interrupt, current_interrupt
from deployments.engine.loop import BatchingEngine
from deployments.engine.sequence_input import Embedded, SequenceInput
from tests.deployments.engine.test_loop import GREEDY, alone, until, whole
from tests.deployments.engine.test_scheduler import (
    RUNNERS,
    new_sequence,
    prefill,
    run_step,
    setup,
    text,
)
from tests.support.fakes import ByteTokenizer, LedgerRunner, hashed
from tests.support.models import cpu_share
from tests.support.runner_suite import run_on


def live_steps(seed, kind, with_background):
    """What each step computes for a seeded stream of live requests, with all else checked."""
    live, other = random.Random(seed), random.Random(-seed - 1)
    slots, kv_tokens, step_tokens = live.randint(1, 6), live.randint(30, 150), live.randint(2, 24)
    scheduler, runner = setup(kind, slots, kv_tokens, step_tokens)
    opening, ends, names, record = text(seed, kv_tokens), {}, {}, []

    def arrive(rng, **fields):
        total = rng.choice([kv_tokens, rng.randint(2, kv_tokens), rng.randint(2, 12)])
        shared = rng.randint(0, length := rng.randint(1, total - 1))
        sequence = new_sequence(
            opening[:shared] + rng.choices(range(3), k=length - shared),
            client=rng.choice("ab"),
            **fields,
        )
        ends[sequence], names[sequence] = total, tick
        scheduler.add(sequence)

    for tick in range(20_000):
        if tick < 150 and live.random() < 0.06:
            arrive(live, prefix_reuse=False)  # which prefixes stay cached does depend on the rest
        if with_background and tick < 150 and other.random() < 0.15:
            arrive(other, background=True)
        background = [each for each in ends if each.background]
        if background and other.random() < 0.02:
            scheduler.remove(victim := other.choice(background))
            del ends[victim]
        is_alone = scheduler.live_rows() is None
        allowance = other.choice([0, 1, 3, math.inf] if is_alone else [0, 1, 3])
        for sequence in scheduler.running if allowance == math.inf and runner.rewinds else ():
            if sequence.pending == 1:
                sequence.draft = other.choices(range(3), k=other.randint(0, 3))

        step = scheduler.schedule(allowance)
        run_on(runner, step)

        sizes = {each: len(chunk.tokens) for each, chunk in step.chunks.items()}
        riders = [size for each, size in sizes.items() if each.background]
        assert sum(sizes.values()) <= step_tokens + slots
        assert sum(riders) <= allowance + len(riders) and sum(n - 1 for n in riders) <= allowance
        assert scheduler.running_tokens + scheduler.cached_tokens <= kv_tokens
        if live_sizes := {names[each]: n for each, n in sizes.items() if not each.background}:
            record.append((tick, live_sizes))
        elif runner.rewinds and other.random() < 0.1:
            for chunk in step.chunks.values():
                runner.truncate(chunk.slot, chunk.start)
            scheduler.retract(step)
            continue
        scheduler.advance(step)
        for sequence in step.chunks:
            held = sequence.tokens[: sequence.computed] + sequence.unconfirmed
            assert runner.slots[sequence.slot] == held
            drafted = sequence.pending == 0
            while drafted and len(sequence.tokens) < ends[sequence]:
                drafted = sequence.append(len(sequence.tokens) % 3)
            if len(sequence.tokens) == ends[sequence]:
                scheduler.remove(sequence)
                del ends[sequence]
        if tick >= 150 and not ends:
            break
    run_step(scheduler, runner)
    assert not (ends or scheduler.running or scheduler.waiting)
    assert (scheduler.running_tokens, scheduler.cached_tokens) == (0, runner.used_tokens)
    return record


@pytest.mark.parametrize("kind", RUNNERS)
@pytest.mark.parametrize("seed", range(5))
def test_live_requests_get_the_very_steps_they_would_alone_and_background_ones_finish(seed, kind):
    assert live_steps(seed, kind, with_background=True) == live_steps(seed, kind, False)


def test_a_preempted_background_sequence_goes_on_from_what_it_had_computed():
    scheduler, runner = setup("shares", 1, 1000, 64)
    scheduler.add(line := new_sequence(text(0, 60), background=True))
    run_step(scheduler, runner)
    line.append(1)
    prefill(scheduler, runner, new_sequence(text(1, 10)))
    assert run_step(scheduler, runner).chunks[line].tokens == [1]
    assert scheduler.preempted == 1


@pytest.mark.parametrize("kind", ["shares", "copies", "snapshots"])
def test_a_flood_of_background_work_leaves_a_live_conversation_its_prefix(kind):
    scheduler, runner = setup(kind, 6, 400, 64)
    prefill(scheduler, runner, new_sequence(text(0, 150)))
    lines = [new_sequence(text(seed, 70), background=True) for seed in range(1, 40)]
    prefill(scheduler, runner, *lines)
    [turn] = prefill(scheduler, runner, new_sequence(text(0, 170)))
    assert turn.reused == 150


def test_a_live_request_waits_neither_for_a_background_prefix_nor_for_its_image():
    def endless():
        while True:
            yield None

    def ready():
        yield None
        return hashed([])

    def with_picture(digest, encode, **fields):
        picture = Embedded([range(200, 260)], digest, encode)
        return new_sequence(text(0, 300), input=SequenceInput("", [picture]), **fields)

    scheduler, runner = setup("shares", 4, 2000, 64)
    scheduler.images.set_limits(0, held_tokens=60)
    scheduler.add(with_picture(b"slow", endless, background=True))
    scheduler.add(new_sequence(text(0, 300), background=True))
    run_step(scheduler, runner), scheduler.images.advance()
    scheduler.add(live := with_picture(b"quick", ready))
    for _ in range(8):
        run_on(runner, step := scheduler.schedule(0))
        scheduler.advance(step), scheduler.images.advance()
    assert live.pending == 0


def engine_on(predict):
    runner = LedgerRunner(predict, 4096, interruptible=True)
    return closing(BatchingEngine(runner, ByteTokenizer(), cpu_share(), step_tokens=32)), runner


async def test_a_live_request_interrupts_a_background_step_which_then_runs_again():
    is_stuck = threading.Event()

    def predict(tokens):
        if len(tokens) == 9 and tokens[0] == ord("b") and not is_stuck.is_set():
            is_stuck.set()
            while not current_interrupt().is_set:
                threading.Event().wait(0.001)
        check_interrupt()
        return hashed(tokens)

    opened, _ = engine_on(predict)
    with opened as engine:
        line = asyncio.create_task(whole(engine, Job(b"batch", 20, GREEDY, background=True)))
        await until(is_stuck.is_set)
        assert (await whole(engine, Job(b"live", 5, GREEDY))).text == alone(hashed, b"live", 5)
        assert (await line).text == alone(hashed, b"batch", 20)
        engine.check_health()


async def test_background_jobs_wait_while_a_neighbour_is_live_and_live_ones_do_not(monkeypatch):
    monkeypatch.setattr("deployments.engine.pacer._LEAST_HELD_S", 600)
    opened, runner = engine_on(hashed)
    with opened as engine:
        engine.hold_background(True)
        line = asyncio.create_task(whole(engine, Job(b"batch", 20, GREEDY, background=True)))
        await until(lambda: engine.activity().background_waiting)
        await whole(engine, Job(b"live", 1, GREEDY))
        assert (len(runner.steps), engine.activity().waiting) == (1, 0)
        engine.hold_background(False)
        assert (await line).text == alone(hashed, b"batch", 20)
