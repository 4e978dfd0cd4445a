"""Steps that are launched before the last one's tokens are read give what plain steps give."""

import asyncio
import random
from contextlib import aclosing, closing
from dataclasses import replace

import pytest
import torch

from deployments.engine import sampler
from deployments.engine.interfaces import Job
from deployments.engine.loop import BatchingEngine
from deployments.errors import EngineFailure
from deployments.executors.runner import PagedRunner
from deployments.protocol.messages import Sampling, merge
from tests.deployments.engine.test_loop import GREEDY, alone, unsure, until, whole
from tests.deployments.engine.test_scheduler import RUNNERS
from tests.support.fakes import ByteTokenizer, LedgerRunner, hashed
from tests.support.models import cpu_share
from tests.support.tiny_gpt import VOCAB_SIZE, tiny_gpt

GRAMMAR = 'start: (/[a-d]{3}/ "-and-")+ "."'


def engine_on(runner, kv_tokens=4096, slots=6):
    share = cpu_share(kv_tokens=kv_tokens, max_concurrency=slots)
    return closing(BatchingEngine(runner, ByteTokenizer(), share, step_tokens=16))


def random_job(rng, grammars, vocab_size=LedgerRunner.vocab_size):
    sampling = Sampling(
        temperature=rng.choice([0, 1, 4]),
        top_p=rng.choice([1, 0.8]),
        repetition_penalty=rng.choice([1, 1.1]),
        frequency_penalty=rng.choice([0, 0.3]),
        logit_bias={} if vocab_size <= 256 else {256: -100},  # `hashed` takes bytes
        seed=rng.randrange(99),
    )
    return Job(
        b"abcdabc" * rng.randint(1, 5) + bytes(rng.choices(b"abcd", k=rng.randrange(4))),
        max_tokens=rng.choice([0, 1, 2, rng.randint(3, 30), 30]),
        sampling=sampling,
        eos_ids=frozenset(rng.sample(range(97, 105), rng.randrange(2))),
        stop=rng.choice([(), ("ab", "dd")]),
        grammar=rng.choice(grammars),
        logprobs=rng.choice([None, 2]),
        prompt_logprobs=rng.random() < 0.15,
        min_tokens=rng.choice([0, 4]),
        background=rng.random() < 0.3,
    )


async def replies(engine, jobs, rng):
    """Beside others that are abandoned after a few tokens."""

    async def abandon(job, deltas_read):
        async with aclosing(engine.generate(job)) as deltas:
            async for _ in deltas:
                if not (deltas_read := deltas_read - 1):
                    break

    async def later(job, delay_s):
        await asyncio.sleep(delay_s)
        return merge([delta async for delta in engine.generate(job)])

    abandoned = [abandon(replace(job, max_tokens=30), rng.randint(1, 5)) for job in jobs[::3]]
    done = await asyncio.gather(*(later(job, rng.random() / 50) for job in jobs), *abandoned)
    await until(lambda: not engine.activity().running)
    return [replace(each, cached_tokens=0, compute_s=0, decode_s=0) for each in done[: len(jobs)]]


def count_ahead(steps):
    return sum(any(chunk.tokens[-1] < 0 for chunk in step) for step in steps)


@pytest.mark.parametrize(("seed", "kind"), list(enumerate([*RUNNERS, "shares", "copies"])))
async def test_overlapped_and_plain_steps_give_the_same_replies(seed, kind):
    rng = random.Random(seed)
    grammars = [None, GRAMMAR] if kind in ("shares", "snapshots") else [None]
    jobs, kv_tokens = [random_job(rng, grammars) for _ in range(24)], rng.choice([75, 120, 999])
    outcomes = []
    for runs_ahead in (False, True):
        runner = LedgerRunner(unsure_from_the_start, kv_tokens, **RUNNERS[kind])
        runner.runs_ahead = runs_ahead
        with engine_on(runner, kv_tokens) as engine:
            outcomes.append(await replies(engine, jobs, rng))
        assert bool(count_ahead(runner.steps)) == runs_ahead
    assert outcomes[0] == outcomes[1]


def unsure_from_the_start(tokens):
    return unsure(tokens) if len(tokens) >= 7 else hashed(tokens)


async def test_they_give_the_same_tokens_on_a_real_model():
    rng = random.Random(0)
    jobs, outcomes = [random_job(rng, [None], VOCAB_SIZE) for _ in range(12)], []
    for runs_ahead in (False, True):
        runner = PagedRunner(tiny_gpt(), VOCAB_SIZE, 120, "cpu")
        runner.runs_ahead = runs_ahead
        with engine_on(runner, 120) as engine:
            outcomes.append([each.token_ids for each in await replies(engine, jobs, rng)])
    assert outcomes[0] == outcomes[1] and sum(map(len, outcomes[0])) > 50


async def test_a_step_waits_for_the_device_once_and_only_with_the_next_one_queued(monkeypatch):
    events = []

    def start_download(result):
        return lambda: events.append("wait") or result

    monkeypatch.setattr(sampler, "start_download", start_download)
    runner = LedgerRunner(hashed, 4096, runs_ahead=True)
    forward = runner.forward
    runner.forward = lambda chunks: events.append("forward") or forward(chunks)
    sampling = Sampling(top_p=0.9, frequency_penalty=0.1)
    job = Job(b"go", 20, sampling, grammar="start: /[a-d]+/", logprobs=1, speculation=False)
    with engine_on(runner) as engine:
        await whole(engine, job)
    assert events == ["forward", *["forward", "wait"] * 19, "wait"]


async def test_a_reply_that_repeats_itself_is_still_drafted():
    runner = LedgerRunner(unsure, 4096, runs_ahead=True)
    with engine_on(runner) as engine:
        reply = await whole(engine, Job(b"abcdabc" * 2, 80, GREEDY))
    assert reply.text == alone(unsure, b"abcdabc" * 2, 80) and len(runner.steps) < 40


async def test_broken_logits_and_failed_steps_end_only_their_own_requests(caplog):
    caplog.set_level("CRITICAL")

    def predict(tokens):
        if tokens[0] == ord("!") and len(tokens) == 6:
            raise torch.OutOfMemoryError
        return hashed(tokens) * (torch.nan if tokens[0] == ord("?") and len(tokens) == 6 else 1)

    with engine_on(LedgerRunner(predict, 4096, runs_ahead=True), slots=2) as engine:
        for broken, cause in ((b"?", "not finite"), (b"!", "OutOfMemory")):
            bad = asyncio.create_task(whole(engine, Job(broken, 9, GREEDY, speculation=False)))
            if broken == b"?":
                assert (await whole(engine, Job(b"a", 9, GREEDY))).text == alone(hashed, b"a", 9)
            with pytest.raises(EngineFailure, match=cause):
                await bad
        assert (await whole(engine, Job(b"b", 9, GREEDY))).text == alone(hashed, b"b", 9)
