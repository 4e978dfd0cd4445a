import asyncio
import random
import threading
import time
import weakref
from contextlib import aclosing
from dataclasses import replace

import pytest
import torch

from deployments.engine import loop, step_health
from deployments.engine.detokenizer import Detokenizer
from deployments.engine.interfaces import Job
from deployments.errors import DeadlineExceeded, EngineFailure, InvalidRequest
from deployments.protocol.messages import Sampling, merge
from tests.support.fakes import ByteTokenizer, LedgerRunner, certain, hashed
from tests.support.models import cpu_share

GREEDY = Sampling(temperature=0)


@pytest.fixture
def start():
    engines = []

    def start(predict=hashed, kv_tokens=4096, rewinds=True, slots=8, **traits):
        runner = LedgerRunner(predict, kv_tokens, rewinds, **traits)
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


async def test_guesses_stop_where_the_context_makes_rows_dear():
    runner = LedgerRunner(lambda tokens: certain(tokens[-7]), 4096, True)
    engine = loop.BatchingEngine(runner, ByteTokenizer(), cpu_share(), cheap_context=40)
    assert (await whole(engine, Job(b"abcdefg", 70, GREEDY))).text == "abcdefg" * 10
    engine.close()
    drafted_at = [chunk.start for [chunk] in runner.steps[1:] if len(chunk.tokens) > 1]
    assert drafted_at and max(drafted_at) < 40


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
    monkeypatch.setattr(step_health, "STALL_S", 0)
    monkeypatch.setattr(step_health, "_LONGEST_CPU_STEP_S", 0)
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


async def test_each_step_wakes_the_event_loop_once_and_holds_no_token_back(start, monkeypatch):
    go, running = threading.Semaphore(0), asyncio.get_running_loop()
    engine, runner = start()
    forward, wake, wakes = runner.forward, running.call_soon_threadsafe, []
    runner.forward = lambda chunks: go.acquire(timeout=60) and forward(chunks)
    monkeypatch.setattr(running, "call_soon_threadsafe", lambda *a: wakes.append(wake(*a)))
    jobs = [Job(bytes([65 + i]), 9, GREEDY, speculation=False) for i in range(6)]
    streams = [engine.generate(job) for job in jobs]
    await anext(streams[0])
    await until(lambda: engine.activity().running)
    for stream in streams[1:]:
        await anext(stream)
    go.release()
    await anext(streams[0])
    for step in range(2, 9):
        go.release()
        assert [len((await anext(stream)).token_ids) for stream in streams] == [1] * 6
        await until(lambda: len(wakes) == step)  # noqa: B023
    go.release(9)


async def test_a_fork_that_raises_fails_only_its_step(start):
    engine, runner = start(shares_cells=True)
    job = Job(b"a shared opening", 5, GREEDY)
    expected = await whole(engine, job)
    runner.fork = lambda *_: 1 / 0
    with pytest.raises(EngineFailure, match="ZeroDivisionError"):
        await whole(engine, job)
    del runner.fork
    again = await whole(engine, job)
    assert (again.text, again.cached_tokens) == (expected.text, 15)
    engine.check_health()


@pytest.mark.parametrize("traits", [{}, {"rewinds": False, "snapshots": True}])
async def test_random_failures_of_a_runner_never_give_a_wrong_reply(start, traits, caplog):
    caplog.set_level("CRITICAL")
    engine, runner = start(kv_tokens=200, shares_cells=True, **traits)
    rng, broken = random.Random(0), []

    def flaky(method):
        def call(*arguments):
            if rng.random() < 0.04:
                raise OSError
            try:
                return method(*arguments)
            except Exception as error:
                broken.append(error)
                raise

        return call

    runner.forward, runner.fork, runner.free = map(
        flaky, (runner.forward, runner.fork, runner.free)
    )
    prompts = [b"%d opens a long and shared opening %d" % (i % 3, i) for i in range(120)]
    replies = (whole(engine, Job(prompt, 4, GREEDY)) for prompt in prompts)
    outcomes = zip(prompts, await asyncio.gather(*replies, return_exceptions=True), strict=True)
    served = {prompt: each.text for prompt, each in outcomes if not isinstance(each, EngineFailure)}
    assert 30 < len(served) < 120 and not broken
    assert served == {prompt: alone(hashed, prompt, 4) for prompt in served}


async def test_a_runner_that_fails_every_step_fails_the_health_check(start):
    engine, _ = start(lambda tokens: 1 / 0)
    for _ in range(step_health.MOST_FAILED_STEPS):
        engine.check_health()
        with pytest.raises(EngineFailure):
            await whole(engine, Job(b"x", 1, GREEDY))
    with pytest.raises(EngineFailure, match="steps in a row"):
        engine.check_health()


async def test_sleep_empties_the_runner_and_wake_serves_again(start):
    engine, runner = start()
    calls = []
    runner.release = lambda: calls.append((threading.current_thread().name, dict(runner.slots)))
    runner.restore = lambda: calls.append("restored")
    job = Job(b"the same prompt", 3, GREEDY)
    before = await whole(engine, job)
    for _ in range(2):
        await asyncio.to_thread(engine.sleep)
    assert (calls, engine.activity().kv_cached_tokens) == ([("engine", {})], 0)
    with pytest.raises(EngineFailure, match="asleep"):
        await whole(engine, job)
    await asyncio.to_thread(engine.wake)
    after = await whole(engine, job)
    assert (calls[1:], after.text, after.cached_tokens) == (["restored"], before.text, 0)


async def test_a_closed_engine_lets_go_of_its_runner(start):
    engine, runner = start()
    await whole(engine, Job(b"x", 3, GREEDY))
    runner = weakref.ref(runner)
    engine.close()
    assert runner() is None


async def test_no_ending_token_comes_before_min_tokens(start):
    engine, _ = start(lambda tokens: certain(256) + certain(46) * 0.8 + certain(97) * 0.6)
    job = Job(b">", 20, GREEDY, frozenset({256}), min_tokens=7, stop_ids=frozenset({46}))
    reply = await whole(engine, job)
    assert (reply.text, reply.token_ids[-1], reply.finish_reason) == ("a" * 7, 256, "stop")
    forced = await whole(engine, replace(job, grammar='start: "a.b"'))
    assert (forced.text, forced.stop_reason) == ("a", 46)  # the grammar allowed nothing else


@pytest.mark.parametrize("grammar", [None, 'start: (/[a-d]{3}/ "-and-")+ "."'])
async def test_drafts_change_neither_tokens_nor_logprobs_under_penalties_or_a_grammar(
    start, grammar
):
    engine, runner = start(unsure if not grammar else lambda tokens: unsure(tokens[:-1]))
    sampling = Sampling(
        seed=3, repetition_penalty=1.02, frequency_penalty=0.01, logit_bias={46: -9}
    )
    job = Job(b"abcdabc" * 2, 80, sampling, grammar=grammar, logprobs=2, speculation=False)
    plain = await whole(engine, job)
    drafted = await whole(engine, replace(job, speculation=True))
    assert (drafted.token_ids, drafted.logprobs) == (plain.token_ids, plain.logprobs)
    assert len(plain.logprobs) == 80 and len(runner.steps) - 80 < 70


async def test_prompt_logprobs_span_prefill_chunks(start):
    engine, _ = start()
    prompt = bytes(range(32, 110))
    reply = await whole(engine, Job(prompt, 0, logprobs=1, prompt_logprobs=True))
    rows = [hashed(prompt[:end]).log_softmax(-1) for end in range(1, len(prompt))]
    expected = [(t, row[t].item(), row.argmax()) for t, row in zip(prompt[1:], rows, strict=True)]
    found = [(e.token_id, e.logprob, e.top[0].token_id) for e in reply.prompt_logprobs[1:]]
    assert (found, reply.token_ids, reply.finish_reason) == (expected, (), "length")


async def test_24_streams_share_a_system_prompt_that_the_budget_holds_only_once(start):
    engine, runner = start(kv_tokens=3000, slots=32, shares_cells=True)
    system = bytes(random.Random(0).choices(range(32, 127), k=2000))
    prompts = [system + bytes([65 + i]) + b" asks" for i in range(24)]
    jobs = [Job(prompt, 16, GREEDY, speculation=False) for prompt in prompts]
    replies = await asyncio.gather(*(whole(engine, job) for job in jobs))
    assert [reply.text for reply in replies] == [alone(hashed, p, 16) for p in prompts]
    assert [reply.cached_tokens for reply in replies] == [0] + [2000] * 23
    assert max(map(len, runner.steps)) == 24
    assert runner.computed_tokens == 2000 + 24 * (6 + 15)
