"""The batcher, over a stand-in model that runs a batch only when the test lets it."""

import asyncio
import math
import threading
import time

import pytest

from deployments.engine import step_health
from deployments.engine.interrupt import check_interrupt
from deployments.errors import DeadlineExceeded, EngineFailure
from deployments.protocol.messages import Activity, ScoreRequest
from deployments.scoring.batcher import Batcher
from deployments.scoring.formats import PairFormat
from deployments.scoring.inputs import EncodedPair
from deployments.scoring.schedule import BatchLimits
from deployments.scoring.scorer import BatchingScorer

FAILS, KILLS, NOT_A_NUMBER = -1, -2, -3


class NumberFormat(PairFormat):
    """A document is a number, and its pair is that number ten times over."""

    def __init__(self):
        self.max_length = self.document_max_length = 10
        self.encoded = 0
        self.text = self

    def encode_all(self, documents, limit, field):
        return [([int(document)] * limit, False) for document in documents]

    def _head(self, query, instruction):
        return [], False

    def _pair(self, head, query_cut, body, cut):
        self.encoded += 1
        return EncodedPair(body)


class GatedModel:
    """A pair's margin is its number."""

    def __init__(self):
        self.batches, self.is_interruptible = [], False
        self.gate = threading.Semaphore(0)

    def open(self):
        self.gate.release(10**4)

    def __call__(self, pairs):
        numbers = [pair.ids[0] for pair in pairs]
        self.batches.append(sorted(numbers))
        assert self.gate.acquire(timeout=60)
        if self.is_interruptible:
            check_interrupt()
        if FAILS in numbers:
            raise MemoryError("/secret/path")
        if KILLS in numbers:
            raise SystemExit
        return [math.nan if number == NOT_A_NUMBER else number for number in numbers]


@pytest.fixture
def model():
    return GatedModel()


@pytest.fixture
def layout():
    return NumberFormat()


@pytest.fixture
def scorer(request, model, layout):
    options = getattr(request, "param", {})
    health = step_health.StepHealth("cuda")  # so that only the wall clock decides on a stall
    scorer = BatchingScorer(layout, Batcher(model, BatchLimits(40, 32, 0), health, **options), {})
    yield scorer
    model.open()
    scorer.close()


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110 - another thread sets it
            await asyncio.sleep(0.002)


def start(scorer, numbers, **options):
    async def margins():
        scores = await scorer.score(ScoreRequest([("q", str(n)) for n in numbers], **options))
        return [score.margin for score in scores]

    return asyncio.create_task(margins())


async def enqueue(scorer, numbers, **options):
    """Start a request, and wait until the batcher has it."""

    def held():
        return scorer.activity().running + scorer.activity().waiting

    before = held()
    task = start(scorer, numbers, **options)
    await eventually(lambda: held() > before and scorer.activity().running)
    return task


async def test_callers_share_a_batch_and_each_gets_its_own_scores(scorer, model):
    tasks = [await enqueue(scorer, numbers) for numbers in ([0], [2, 1], [3], [4])]
    assert scorer.activity() == Activity(running=1, waiting=3, batch_size=1)
    model.open()
    assert await asyncio.gather(*tasks) == [[0], [2, 1], [3], [4]]
    assert model.batches == [[0], [1, 2, 3, 4]]
    assert scorer.activity() == Activity()
    assert await start(scorer, []) == []


async def test_a_small_request_waits_for_one_batch_of_a_large_one(scorer, model):
    large = await enqueue(scorer, range(400))
    small = await enqueue(scorer, [999])
    model.gate.release(2)
    assert await small == [999]
    assert not large.done()
    model.open()
    assert await large == list(range(400))


@pytest.mark.parametrize("is_interruptible", [True, False])
async def test_live_inputs_go_before_background_ones_and_share_no_batch_with_them(
    scorer, model, is_interruptible
):
    model.is_interruptible = is_interruptible
    lines = await enqueue(scorer, range(12), background=True)
    live = await enqueue(scorer, [999])
    model.open()
    assert (await live, await lines) == ([999], list(range(12)))
    assert model.batches[:2] == [[8, 9, 10, 11], [999]]
    assert len(model.batches[2]) < 4  # since another live request may follow
    assert sum(map(len, model.batches)) == 13 + 4 * is_interruptible


async def test_a_small_request_does_not_wait_for_a_large_one_to_be_tokenised(scorer, model, layout):
    model.open()
    large = start(scorer, range(300_000))
    await eventually(lambda: layout.encoded)
    assert await start(scorer, [7]) == [7]
    large.cancel()
    await asyncio.wait([large])
    assert layout.encoded < 300_000


async def test_cancelling_drops_the_pairs_that_have_not_run(scorer, model):
    task = await enqueue(scorer, range(100))
    task.cancel()
    await asyncio.wait([task])
    model.open()
    assert await start(scorer, [999]) == [999]
    assert len(model.batches) == 2
    assert scorer.activity() == Activity(aborted=1)


async def test_a_deadline_ends_the_wait_and_drops_the_pairs(scorer, model):
    busy = await enqueue(scorer, [0])
    for deadline in (time.time() - 1, time.time() + 0.1):
        with pytest.raises(DeadlineExceeded):
            await start(scorer, [1], deadline=deadline)
    model.open()
    assert await busy == [0]
    assert await start(scorer, [2], deadline=time.time() + 60) == [2]
    assert model.batches == [[0], [2]]


async def test_expired_pairs_do_not_run_even_before_the_callers_timer(scorer, model, monkeypatch):
    await enqueue(scorer, [0])
    later = time.time() + 600
    late = await enqueue(scorer, [1], deadline=later)
    monkeypatch.setattr(time, "time", lambda: later)
    model.open()
    with pytest.raises(DeadlineExceeded):
        await late
    assert model.batches == [[0]]


async def test_a_failed_batch_fails_only_the_requests_in_it(scorer, model):
    requests = ([0], [FAILS], [1, 2, 3, 4, 5], range(10, 20))
    before, culprit, mate, after = [await enqueue(scorer, numbers) for numbers in requests]
    model.open()
    for task in (culprit, mate):
        with pytest.raises(EngineFailure, match=r"^the model failed on a batch \(MemoryError\)$"):
            await task
    assert (await before, await after) == ([0], list(range(10, 20)))
    assert not any(1 in batch for batch in model.batches)  # the rest of a failed request
    scorer.check_health()


async def test_a_margin_that_is_not_a_number_fails_its_own_request(scorer, model):
    _, broken, mate = [await enqueue(scorer, numbers) for numbers in ([0], [NOT_A_NUMBER], [1])]
    model.open()
    with pytest.raises(EngineFailure, match="not a number"):
        await broken
    assert await mate == [1]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
async def test_a_dead_thread_fails_every_request_and_the_health_check(scorer, model):
    tasks = [await enqueue(scorer, numbers) for numbers in ([KILLS], [1])]
    model.open()
    for task in tasks:
        with pytest.raises(EngineFailure, match="stopped"):
            await task
    with pytest.raises(EngineFailure, match="stopped"):
        await start(scorer, [2])
    with pytest.raises(EngineFailure, match="stopped"):
        scorer.check_health()


async def test_batches_that_keep_failing_fail_the_health_check(scorer, model):
    model.open()
    for _ in range(step_health.MOST_FAILED_STEPS):
        scorer.check_health()
        with pytest.raises(EngineFailure):
            await start(scorer, [FAILS])
    with pytest.raises(EngineFailure, match="in a row"):
        scorer.check_health()


async def test_a_client_does_not_wait_behind_the_small_requests_of_another(scorer, model):
    flood = [await enqueue(scorer, range(4), client="flood") for _ in range(10)]
    light = await enqueue(scorer, range(8), client="light")
    model.gate.release(4)
    assert await light == list(range(8))
    model.open()
    await asyncio.gather(*flood)


async def test_a_stalled_batch_fails_the_health_check_but_idleness_does_not(
    scorer, model, monkeypatch
):
    monkeypatch.setattr(step_health, "STALL_S", 0.02)
    task = await enqueue(scorer, [0])
    await asyncio.sleep(0.05)
    with pytest.raises(EngineFailure, match="in one step"):
        scorer.check_health()
    model.open()
    await task
    await asyncio.sleep(0.05)
    scorer.check_health()


@pytest.mark.parametrize("scorer", [{"lanes": 2}], indirect=True)
async def test_two_lanes_keep_two_batches_in_flight(scorer, model):
    task = start(scorer, range(20))
    await eventually(lambda: len(model.batches) == 2)
    model.open()
    assert await task == list(range(20))
