"""The checks that every Runner must pass. Subclass RunnerSuite as a test class, with two fixtures:

- `runner`: a Runner with at least SLOTS slots and KV_TOKENS of budget. It may be shared by tests.
- `reference`: a function from token ids to the [tokens, vocab] logits of a plain forward pass.
"""

import random
import threading

import pytest
import torch

from deployments.engine.interfaces import Chunk
from deployments.engine.interrupt import Interrupt, Interrupted
from deployments.engine.scheduler import Scheduler
from deployments.engine.sequence import Sequence
from deployments.engine.slots import Fork

SLOTS = 8
KV_TOKENS = 256


class RunnerSuite:
    tolerance = 2e-4

    @pytest.fixture(autouse=True)
    def _empty_slots(self, runner):
        free_all(runner)

    def assert_close(self, logits, expected):
        assert logits.dtype == torch.float32
        torch.testing.assert_close(logits.cpu(), expected, atol=self.tolerance, rtol=0)

    def drive(
        self,
        runner,
        reference,
        texts,
        prompt_lengths,
        kv_tokens=KV_TOKENS,
        step_tokens=64,
        scheduler=None,
    ):
        """Run each text through the real scheduler: its prompt, then the rest token by token."""
        scheduler = scheduler or Scheduler.for_runner(runner, SLOTS, kv_tokens, step_tokens)
        scripts = {}
        for text, length in zip(texts, prompt_lengths, strict=True):
            sequence = Sequence(text[:length], logits_from=length - 1)
            scripts[sequence] = text, reference(text)
            scheduler.add(sequence)
        checked = 0
        while scheduler.running or scheduler.waiting:
            step = scheduler.schedule()
            logits = run_on(runner, step)
            scheduler.advance(step)
            due = [sequence for sequence, chunk in step.chunks.items() if chunk.num_logits]
            for sequence, row in zip(due, logits, strict=True):
                text, expected = scripts[sequence]
                self.assert_close(row, expected[sequence.computed - 1])
                checked += 1
                if sequence.computed == len(text):
                    scheduler.remove(sequence)
                else:
                    sequence.tokens.append(text[sequence.computed])
        assert checked == sum(map(len, texts)) - sum(prompt_lengths) + len(texts)
        return scheduler, list(scripts)

    def test_every_position_of_one_prompt(self, runner, reference):
        text = random_tokens(0, 30)
        self.assert_close(runner.forward([Chunk(0, 0, text, 30)]), reference(text))

    def test_an_interrupted_step_can_be_run_again(self, runner, reference):
        if not runner.interruptible:
            pytest.skip("its steps always finish")
        text, interruptions = random_tokens(0, 40), 0
        runner.forward([Chunk(0, 0, text[:10], 0)])
        for delay_s in (None, 0, 0.0003, 0.001):
            interrupt = Interrupt()
            if delay_s is None:
                interrupt.set()
            else:  # it may come before, during or after the step
                threading.Timer(delay_s, interrupt.set).start()
            try:
                with interrupt.offered():
                    logits = runner.forward([Chunk(0, 10, text[10:], 30)])
            except Interrupted:
                interruptions += 1
                runner.truncate(0, 10)
                logits = runner.forward([Chunk(0, 10, text[10:], 30)])
            self.assert_close(logits, reference(text)[10:])
        assert interruptions

    def test_batch_of_mixed_lengths(self, runner, reference):
        lengths = [1, 2, 3, 9, 17, 24, 40, 5]
        texts = [random_tokens(length, length + 6) for length in lengths]
        self.drive(runner, reference, texts, lengths)

    def test_chunked_prefill_beside_decoding(self, runner, reference):
        texts = [random_tokens(1, 20), random_tokens(2, 50), random_tokens(3, 33)]
        self.drive(runner, reference, texts, [2, 47, 30], step_tokens=11)

    def test_prefix_reuse_while_the_first_still_runs(self, runner, reference):
        texts = [random_tokens(4, 24) + random_tokens(5 + i, 10) for i in range(4)]
        _, sequences = self.drive(runner, reference, texts, [28] * 4, step_tokens=14)
        if runner.rewinds:
            assert all(sequence.reused >= 24 for sequence in sequences[1:])

    def test_second_turn_continues_the_first(self, runner, reference):
        text = random_tokens(6, 40)
        scheduler, _ = self.drive(runner, reference, [text[:20]], [15], kv_tokens=45)
        _, (second,) = self.drive(runner, reference, [text], [35], scheduler=scheduler)
        assert second.reused == 20

    def test_preemption(self, runner, reference):
        texts = [random_tokens(10 + i, 30) for i in range(4)]
        scheduler, _ = self.drive(runner, reference, texts, [10] * 4, kv_tokens=64)
        assert scheduler.preempted

    def test_writing_at_a_position_discards_the_rest(self, runner, reference):
        first = random_tokens(20, 30)
        start = 12 if runner.rewinds else 0
        second = first[:start] + random_tokens(21, 5)
        runner.forward([Chunk(0, 0, first, 0)])
        logits = runner.forward([Chunk(0, start, second[start:], 5)])
        self.assert_close(logits, reference(second)[-5:])

    def test_the_whole_budget_is_usable_again_and_again(self, runner, reference):
        for seed in range(2):
            texts = [random_tokens(30 + seed + i, KV_TOKENS // 2) for i in (0, 5)]
            self.drive(runner, reference, texts, [KV_TOKENS // 2 - 1] * 2, step_tokens=128)
            free_all(runner)


def free_all(runner):
    for slot in range(SLOTS + getattr(runner, "cache_slots", 0)):
        runner.free(slot)


def run_on(runner, step):
    for move in step.moves:
        if isinstance(move, Fork):
            runner.fork(move.source, move.target, move.length)
        else:
            runner.free(move.slot)
    return runner.forward(list(step.chunks.values()))


def random_tokens(seed, count):
    return random.Random(seed).choices(range(4, 100), k=count)
