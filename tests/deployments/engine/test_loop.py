import asyncio
import threading
import time
from contextlib import aclosing
from dataclasses import replace

import pytest
import torch

from deployments.engine import loop
from deployments.engine.detokenizer import Detokenizer
from deployments.engine.interfaces import Job
from deployments.engine.job_state import Outbox
from deployments.errors import DeadlineExceeded, EngineFailure, InvalidRequest
from deployments.protocol import Delta, Sampling, merge
from tests.support.fakes import ByteTokenizer, LedgerRunner, certain, hashed
from tests.support.models import cpu_share

GREEDY = Sampling(temperature=0)


@pytest.fixture
def start():
    engines = []

    def start(predict=hashed, kv_tokens=4096, rewinds=True, slots=8):
        runner = LedgerRunner(predict, kv_tokens, rewinds)
        share = cpu_share(kv_tokens=kv_tokens, max_concurrency=slots)
        engines.append(loop.BatchingEngine(runner, ByteTokenizer(), share, step_tokens=32))
        return engines[-1], runner

    yield start
    for engine in engines:
        engine.close()


async def whole(engine, job):
    return merge([delta async for delta in engine.generate(job)])


async def until(check):
    for _ in range(6000):
        if check():
            return
        await asyncio.sleep(0.01)
    raise AssertionError("waited in vain")


def alone(predict, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(predict(tokens).argmax()))
    return bytes(tokens[len(prompt) :]).decode()


def unsure(tokens):
    """Mostly repeats the text of seven tokens ago, so drafts are often, but not always, right."""
    return hashed(tokens) * 0.2 + certain(tokens[-7]) * 0.23


@pytest.mark.parametrize("rewinds", [True, False])
async def test_a_crowd_under_a_tight_budget_gets_what_each_would_alone(start, rewinds):
    engine, _ = start(kv_tokens=120, rewinds=rewinds)
    prompts = [b"shared opening " + b"x" * i for i in range(20)]
    replies = await asyncio.gather(*(whole(engine, Job(p, 40, GREEDY)) for p in prompts))
    assert [reply.text for reply in replies] == [alone(hashed, p, 40) for p in prompts]
    assert engine.activity().preempted
    assert any(reply.cached_tokens for reply in replies) == rewinds


async def test_a_seeded_reply_survives_batching_drafting_and_resuming(start):
    engine, runner = start(unsure)
    job = Job(b"abcdabc" * 2, 80, Sampling(seed=7, presence_penalty=0.1), speculation=False)
    first = await whole(engine, job)
    assert len(runner.steps) == 80

    drafted = await whole(engine, replace(job, speculation=True))
    assert drafted.token_ids == first.token_ids
    assert len(runner.steps) - 80 < 70

    others = [replace(job, sampling=Sampling(seed=seed)) for seed in range(5)]
    again, *rest = await asyncio.gather(*(whole(engine, each) for each in [job, *others]))
    assert again.token_ids == first.token_ids
    assert len({reply.token_ids for reply in rest}) == 5

    resumed = await whole(engine, replace(job, resume_ids=first.token_ids[:33]))
    assert (resumed.token_ids, resumed.completion_tokens) == (first.token_ids[33:], 80)


async def test_resuming_at_any_token_restores_held_text_and_split_characters(start):
    script = "a€ DEFG 🙂 DEFGHIJ never".encode()
    engine, _ = start(lambda tokens: certain(script[min(len(tokens), len(script)) - 1]))
    job = Job(b">", 100, GREEDY, stop=["DEFGHIJ"])
    for cut in range(1, script.index(b"J") + 1):
        head = await whole(engine, replace(job, max_tokens=cut, stop=()))
        sent = Detokenizer(ByteTokenizer().decode, b">", job.stop)
        before = "".join(map(sent.push, head.token_ids))
        after = await whole(engine, replace(job, resume_ids=head.token_ids))
        assert (before + after.text, after.finish_reason) == ("a€ DEFG 🙂 ", "stop")


async def test_wrong_guesses_stop_being_made(start):
    engine, runner = start()
    await whole(engine, Job(b"abcd", 600, GREEDY))
    drafting = [step for step in runner.steps[1:] if len(step[0].tokens) > 1]
    assert 0 < len(drafting) < 60


async def test_prefix_reuse_can_be_turned_off(start):
    engine, _ = start()
    job = Job(b"the same prompt", 2, GREEDY)
    await whole(engine, job)
    assert (await whole(engine, job)).cached_tokens == 14
    assert (await whole(engine, replace(job, prefix_reuse=False))).cached_tokens == 0


async def test_closing_the_stream_frees_the_sequence(start):
    engine, _ = start(lambda tokens: time.sleep(0.005) or hashed(tokens))
    async with aclosing(engine.generate(Job(b"go", 4000, GREEDY))) as deltas:
        async for delta in deltas:
            if delta.text:
                break
    await until(lambda: engine.activity().aborted == 1 and not engine.activity().running)
    assert engine.activity().kv_used_tokens == 0


async def test_a_reader_that_never_reads_blocks_nobody_and_then_gets_one_merged_delta(start):
    engine, _ = start(slots=1)
    ignored = engine.generate(Job(b"slow", 50, GREEDY))
    await anext(ignored)
    assert (await whole(engine, Job(b"next", 5, GREEDY))).finish_reason == "length"
    assert [delta.text async for delta in ignored] == [alone(hashed, b"slow", 50)]


async def test_a_failed_step_fails_only_the_requests_in_it(start):
    def predict(tokens):
        if tokens[0] == ord("!"):
            raise torch.OutOfMemoryError("/secret/path")
        return hashed(tokens)

    engine, _ = start(predict, slots=1)
    jobs = [Job(b"!boom", 5, GREEDY), Job(b"fine", 5, GREEDY)]
    failed, fine = await asyncio.gather(*(whole(engine, j) for j in jobs), return_exceptions=True)
    assert isinstance(failed, EngineFailure)
    assert "OutOfMemoryError" in str(failed) and "secret" not in str(failed)
    assert fine.text == alone(hashed, b"fine", 5)
    engine.check_health()


async def test_expired_work_never_runs(start):
    engine, runner = start()
    with pytest.raises(DeadlineExceeded):
        await whole(engine, Job(b"late", 5, GREEDY, deadline=time.time() - 1))
    assert not runner.steps


async def test_a_request_that_fills_the_budget_runs_and_a_larger_one_is_refused(start):
    engine, _ = start(kv_tokens=64)
    assert (await whole(engine, Job(b"x" * 60, 4, GREEDY))).completion_tokens == 4
    with pytest.raises(InvalidRequest, match="KV budget"):
        await whole(engine, Job(b"x" * 60, 5, GREEDY))


async def test_a_stalled_thread_fails_the_health_check(start, monkeypatch):
    release = threading.Event()
    engine, runner = start(lambda tokens: release.wait() and hashed(tokens))
    reply = asyncio.create_task(whole(engine, Job(b"x", 1, GREEDY)))
    await until(lambda: runner.steps)
    monkeypatch.setattr(loop, "STALL_S", 0)
    with pytest.raises(EngineFailure, match="one step"):
        engine.check_health()
    release.set()
    await reply


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
async def test_a_dead_thread_fails_its_requests_and_the_health_check(start):
    def predict(_):
        raise SystemExit

    engine, _ = start(predict)
    for _ in range(2):
        with pytest.raises(EngineFailure, match="stopped"):
            await whole(engine, Job(b"x", 1, GREEDY))
    engine.close()
    with pytest.raises(EngineFailure, match="died"):
        engine.check_health()


async def test_an_outbox_holds_tokens_for_its_pause_but_never_the_first_or_the_last():
    outbox = Outbox()
    reader = asyncio.create_task(outbox.take())
    await asyncio.sleep(0)
    outbox.put(Delta("a"), pause_s=3600)
    assert (await reader).text == "a"
    reader = asyncio.create_task(outbox.take())
    await asyncio.sleep(0)
    outbox.put(Delta("b"), pause_s=3600)
    assert not (await asyncio.wait([reader], timeout=0.05))[0]
    outbox.put(Delta("c", finish_reason="stop"))
    assert (await reader).text == "bc"
