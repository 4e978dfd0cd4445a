import random

import pytest
import torch

from deployments.engine.scheduler import Scheduler
from deployments.engine.sequence import Sequence
from deployments.engine.sequence_input import Embedded, SequenceInput
from tests.support.fakes import LedgerRunner, hashed
from tests.support.runner_suite import run_on


def run_step(scheduler, runner):
    step = scheduler.schedule()
    run_on(runner, step)
    scheduler.advance(step)
    return step


def new_sequence(tokens, **fields):
    return Sequence(list(tokens), logits_from=len(tokens) - 1, **fields)


RUNNERS = {
    "copies": {},
    "shares": {"shares_cells": True, "cache_slots": 5},
    "shares, no spare slot": {"shares_cells": True},
    "recurrent": {"rewinds": False},
    "snapshots": {"rewinds": False, "snapshots": True, "shares_cells": True, "cache_slots": 3},
    "copied snapshots": {"rewinds": False, "snapshots": True},
}


def setup(kind, slots, kv_tokens, step_tokens):
    row = torch.zeros(LedgerRunner.vocab_size)
    runner = LedgerRunner(lambda tokens: row, kv_tokens, **RUNNERS[kind])
    return Scheduler.for_runner(runner, slots, kv_tokens, step_tokens), runner


def prefill(scheduler, runner, *sequences):
    """Run the sequences to their first tokens, and end each there. Returns them in that order."""
    for sequence in sequences:
        scheduler.add(sequence)
    ended = []
    while len(ended) < len(sequences):
        for sequence in run_step(scheduler, runner).chunks:
            if sequence in sequences and not sequence.pending:
                scheduler.remove(sequence)
                ended.append(sequence)
    return ended


def text(seed, length):
    return random.Random(seed).choices(range(200), k=length)


@pytest.mark.parametrize(
    ("seed", "kind"),
    [
        (seed, kind)
        for kind in RUNNERS
        for seed in range(30 if kind in ("copies", "recurrent") else 10)
    ],
)
def test_random_arrivals_and_aborts_leak_nothing_and_starve_nobody(seed, kind):
    rng = random.Random(seed)
    slots, kv_tokens, step_tokens = rng.randint(1, 6), rng.randint(20, 90), rng.randint(2, 24)
    kv_tokens *= rng.choice([1, 2])
    scheduler, runner = setup(kind, slots, kv_tokens, step_tokens)
    openings = [rng.choices(range(3), k=kv_tokens) for _ in range(rng.randint(1, 3))]
    clients = "ab" if seed % 3 == 0 else "a"
    live, finished = {}, 0  # by age: the length at which each ends
    for tick in range(20_000):
        if tick < 200 and rng.random() < 0.25:
            total = rng.choice([kv_tokens, rng.randint(2, kv_tokens), rng.randint(2, 12)])
            length = rng.randint(1, total - 1)
            shared = rng.randint(0, length)
            prompt = rng.choice(openings)[:shared] + rng.choices(range(3), k=length - shared)
            fields = {"client": rng.choice(clients), "prefix_reuse": rng.random() < 0.9}
            live[sequence := new_sequence(prompt, **fields)] = total
            scheduler.add(sequence)
        if live and tick < 200 and rng.random() < 0.05:
            scheduler.remove(victim := rng.choice(list(live)), keep_prefix=rng.random() < 0.8)
            del live[victim]
        for sequence in scheduler.running:
            if runner.rewinds and sequence.pending == 1:
                sequence.draft = rng.choices(range(3), k=rng.randint(0, 3))

        step = run_step(scheduler, runner)

        assert sum(len(chunk.tokens) for chunk in step.chunks.values()) <= step_tokens + slots
        if live:
            oldest = next(iter(live)) if len(clients) == 1 else scheduler.running[0]
            assert oldest in step.chunks, "the oldest sequence must always advance"
        assert len(scheduler.running) <= slots
        assert scheduler.running_tokens + scheduler.cached_tokens <= kv_tokens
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
    assert runner.slots.keys() == scheduler.cache.idle.keys()
    assert (scheduler.running_tokens, scheduler.cached_tokens) == (0, runner.used_tokens)
    every_slot = list(range(slots + scheduler.cache_slots))
    assert sorted([*scheduler.cache.idle, *scheduler.slots.empty]) == every_slot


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
    assert (scheduler.cached_tokens, scheduler.preempted) == (0, 0)


def test_a_short_shared_opening_does_not_cost_another_conversation_its_prefix():
    scheduler, runner = Scheduler(4, 200, 64, True), LedgerRunner(hashed, 200)
    reused = []
    for prompt in ([1] * 5 + [2] * 30, [1] * 5 + [3] * 30, [1] * 5 + [2] * 40):
        scheduler.add(sequence := new_sequence(prompt))
        run_step(scheduler, runner)
        scheduler.remove(sequence)
        reused.append(sequence.reused)
    assert reused == [0, 5, 35]


@pytest.mark.parametrize("kind", ["shares", "snapshots"])
def test_24_clients_with_one_long_system_prompt_all_run_and_compute_it_once(kind):
    scheduler, runner = setup(kind, 32, 4096, 256)
    sequences = [new_sequence([*text(0, 2000), 200 + i, *text(i + 1, 9)]) for i in range(24)]
    for sequence in sequences:
        scheduler.add(sequence)
    decoded = 0
    while len(step := run_step(scheduler, runner).chunks) < 24:
        for sequence in step:
            if not sequence.pending:
                sequence.append(0)
                decoded += 1
    assert len(runner.steps) <= 10
    assert [sequence.reused for sequence in sequences] == [0] + [2000] * 23
    assert runner.computed_tokens <= 2000 + 24 * 10 + decoded
    assert scheduler.running_tokens == 2000 + 24 * 10 + decoded


def test_when_the_one_that_computes_a_shared_prefix_is_aborted_another_goes_on_from_there():
    scheduler, runner = setup("shares", 8, 1000, 100)
    leader, *others = (new_sequence([*text(0, 500), 200 + i]) for i in range(4))
    for sequence in (leader, *others):
        scheduler.add(sequence)
    run_step(scheduler, runner)
    scheduler.remove(leader)
    while others[-1].pending:
        for sequence in run_step(scheduler, runner).chunks:
            if not sequence.pending:
                scheduler.remove(sequence)
    assert runner.computed_tokens == 500 + 3


@pytest.mark.parametrize("opening", [0, 30])
def test_a_short_request_gets_its_first_token_before_long_prompts_that_came_earlier(opening):
    scheduler, runner = setup("shares", 8, 8192, 256)
    longs = new_sequence(text(1, 2000)), new_sequence(text(0, opening) + text(2, 2500))
    short = new_sequence(text(0, opening) + text(3, 40))  # it may wait for that shared opening
    for sequence in longs:
        scheduler.add(sequence)
    prefill(scheduler, runner, short)
    assert len(runner.steps) == (2 if opening else 1)


def test_a_long_prompt_is_not_starved_by_a_flood_of_short_ones():
    scheduler, runner = setup("shares", 8, 8192, 64)
    scheduler.add(long := new_sequence(text(0, 640)))
    for tick in range(40):
        for i in range(4):
            scheduler.add(new_sequence(text(f"{tick} {i}", 30)))
        for sequence in run_step(scheduler, runner).chunks:
            if not sequence.pending:
                scheduler.remove(sequence)
    assert long.pending == 0


def test_cached_prefixes_need_no_running_slot():
    scheduler, runner = setup("shares", 1, 1000, 64)
    for turn in (30, 50):
        sequences = [new_sequence(text(seed, turn)) for seed in range(6)]
        prefill(scheduler, runner, *sequences)
    assert [sequence.reused for sequence in sequences] == [30] * 6


def test_equal_tokens_share_a_prefix_only_as_far_as_their_embedded_vectors_agree():
    def with_picture(digest, client):
        picture = Embedded([range(40, 48)], digest, encode=None)
        return new_sequence(
            text(0, 100), client=client, input=SequenceInput("", [picture], {digest: None})
        )

    scheduler, runner = setup("shares", 4, 1000, 64)
    later = [with_picture(b"cat", "another"), with_picture(b"dog", "a"), new_sequence(text(0, 100))]
    for sequence in (with_picture(b"cat", "a"), *later):
        prefill(scheduler, runner, sequence)
    assert [sequence.reused for sequence in later] == [99, 40, 40]


def test_namespaces_share_no_prefix_whether_cached_or_being_computed():
    scheduler, runner = setup("shares", 4, 1000, 64)
    first = [new_sequence(text(0, 100), input=SequenceInput(name)) for name in "ab"]
    later = [new_sequence(text(0, 100), input=SequenceInput(name)) for name in "ac"]
    prefill(scheduler, runner, *first)
    prefill(scheduler, runner, *later)
    assert [sequence.reused for sequence in first + later] == [0, 0, 99, 0]


def test_a_light_client_does_not_queue_behind_a_flood():
    scheduler, runner = setup("shares", 2, 1000, 64)
    flood = [new_sequence(text(seed, 5), client="flood") for seed in range(20)]
    light = [new_sequence(text(seed, 5), client="light") for seed in range(3)]
    ended = prefill(scheduler, runner, *flood, *light)
    assert [sequence.client for sequence in ended[:6]] == ["flood", "light"] * 3


@pytest.mark.parametrize("kind", ["snapshots", "copied snapshots"])
def test_a_recurrent_model_reuses_a_turn_whose_ending_is_rendered_differently(kind):
    scheduler, runner = setup(kind, 4, 1000, 64)
    [first] = prefill(scheduler, runner, new_sequence([*text(0, 100), 250, 251, 252]))
    [second] = prefill(scheduler, runner, new_sequence(text(0, 160)))
    [retry] = prefill(scheduler, runner, new_sequence(text(0, 160)))
    assert (first.reused, second.reused, retry.reused) == (0, 103 - 16, 160 - 16)


def test_a_recurrent_model_keeps_the_state_at_which_prompts_branch():
    scheduler, runner = setup("snapshots", 4, 1000, 64)
    sequences = [new_sequence([*text(0, 100), 200 + i, *text(i + 1, 60)]) for i in range(3)]
    for sequence in sequences:
        prefill(scheduler, runner, sequence)
    assert [sequence.reused for sequence in sequences] == [0, 0, 100]


def test_conversations_that_take_turns_on_a_recurrent_model_keep_their_snapshots():
    scheduler, runner = setup("snapshots", 4, 10_000, 64)
    for length in (100, 200, 300, 400):
        turns = [new_sequence([*text(seed, length), 250, 251]) for seed in range(3)]
        for sequence in turns:
            prefill(scheduler, runner, sequence)
        assert [sequence.reused for sequence in turns] == [max(0, length - 100 + 2 - 16)] * 3


def test_prompt_logprobs_take_a_bounded_number_of_rows_in_a_step():
    scheduler, runner = setup("shares", 4, 1000, 64)
    prefill(scheduler, runner, *(Sequence(text(seed, 100), logits_from=0) for seed in range(3)))
    rows = [sum(chunk.num_logits for chunk in step) for step in runner.steps]
    assert max(rows) <= 64 // 4 + 1 and sum(rows) == 300
