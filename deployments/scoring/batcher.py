"""A Scorer over any blocking `Forward`: one thread runs batches that all callers share.

A backend fetches a Checkpoint, writes a Forward (`pad` makes its inputs), and returns
`BatchingScorer(checkpoint.format, forward, limits, checkpoint.info(limits.pairs))`.
"""

import asyncio
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import numpy as np

from deployments.errors import DeadlineExceeded, EngineFailure
from deployments.model_info import RerankerInfo
from deployments.protocol import Activity, PairScore, ScoreRequest
from deployments.scoring.formats import PairFormat
from deployments.scoring.interfaces import EncodedPair, Forward
from deployments.scoring.schedule import BatchLimits, PairSchedule

logger = logging.getLogger(__name__)

STALL_S = 180.0
_LATE = "the deadline passed before every pair was scored"
_STOPPED = "the reranker has stopped"


def pad(pairs: Sequence[EncodedPair], pad_id: int) -> dict[str, np.ndarray]:
    """int64 [pairs, width] inputs under their transformers names, padded on the right."""
    lengths = np.array([[len(pair.ids)] for pair in pairs])
    columns = np.arange(lengths.max())
    mask = columns < lengths
    ids = np.full(mask.shape, pad_id, dtype=np.int64)
    ids[mask] = [token for pair in pairs for token in pair.ids]
    inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
    if pairs[0].second_segment is not None:
        starts = np.array([[pair.second_segment] for pair in pairs])
        inputs["token_type_ids"] = (mask & (columns >= starts)).astype(np.int64)
    return inputs


@asynccontextmanager
async def _until(deadline: float | None) -> AsyncIterator[None]:
    """Cancel the block at `deadline`, in seconds since the epoch, and raise DeadlineExceeded."""
    try:
        async with asyncio.timeout(None if deadline is None else deadline - time.time()):
            yield
    except TimeoutError:
        raise DeadlineExceeded(_LATE) from None


def _finite_scores(pairs: Sequence[EncodedPair], margins: Sequence[float]) -> list[PairScore]:
    if not all(math.isfinite(margin) for margin in margins):
        raise EngineFailure("the model gave a score that is not a number; its dtype may overflow")
    return [pair.scored(margin) for pair, margin in zip(pairs, margins, strict=True)]


@dataclass(eq=False)
class _Ticket:
    pairs: Sequence[EncodedPair]
    deadline: float
    margins: dict[int, float] = field(default_factory=dict)
    done: Future[None] = field(default_factory=Future)

    def finish(self, error: Exception | None = None) -> None:
        with suppress(InvalidStateError):  # the caller has left, or has been told already
            if error is None:
                self.done.set_result(None)
            else:
                self.done.set_exception(error)


@dataclass(eq=False)
class _Batch:
    places: list[tuple[_Ticket, int]]  # each pair's request, and its index there
    started_s: float = field(default_factory=time.monotonic)

    @property
    def tickets(self) -> set[_Ticket]:
        return {ticket for ticket, _ in self.places}


class BatchingScorer:
    def __init__(
        self,
        pair_format: PairFormat,
        forward: Forward,
        limits: BatchLimits,
        info: RerankerInfo,
        lanes: int = 1,
        stall_s: float = STALL_S,
    ) -> None:
        """`lanes` is how many batches run at once: more than 1 only if `forward` just waits."""
        self.info = info
        self._format = pair_format
        self._forward = forward
        self._stall_s = stall_s
        self._changed = threading.Condition()  # guards all that follows
        self._schedule = PairSchedule[_Ticket](limits)
        self._running: list[_Batch] = []
        self._aborted = 0
        self._stopped = False
        self._threads = [
            threading.Thread(target=self._run, name="scorer", daemon=True) for _ in range(lanes)
        ]
        for thread in self._threads:
            thread.start()

    async def score(self, request: ScoreRequest) -> list[PairScore]:
        if not request.pairs:
            return []
        async with _until(request.deadline):
            pairs = await self._format.encode(request)
            ticket = _Ticket(pairs, math.inf if request.deadline is None else request.deadline)
            with self._changed:
                if self._stopped:
                    raise EngineFailure(_STOPPED)
                self._schedule.add(ticket, [pair.tokens for pair in pairs])
                self._changed.notify_all()
            try:
                await asyncio.wrap_future(ticket.done)
            except asyncio.CancelledError:
                with self._changed:
                    self._aborted += self._schedule.drop(ticket)
                raise
        return _finite_scores(pairs, [ticket.margins[index] for index in range(len(pairs))])

    def activity(self) -> Activity:
        with self._changed:
            running = self._running_tickets()
            return Activity(
                running=len(running),
                waiting=len(set(self._schedule.requests()) - running),
                batch_size=len(self._running[-1].places) if self._running else 0,
                aborted=self._aborted,
            )

    def check_health(self) -> None:
        with self._changed:
            if self._stopped:
                raise EngineFailure(_STOPPED)
            if self._running and time.monotonic() - self._running[0].started_s > self._stall_s:
                raise EngineFailure(f"the reranker has spent over {self._stall_s:g} s on one batch")

    def close(self) -> None:
        self._stop()
        for thread in self._threads:
            thread.join(timeout=10)  # a stalled batch must not hold up the shutdown

    def _stop(self) -> None:
        with self._changed:
            self._stopped = True
            for ticket in [*self._schedule.requests(), *self._running_tickets()]:
                self._fail(ticket, EngineFailure(_STOPPED))
            self._changed.notify_all()

    def _running_tickets(self) -> set[_Ticket]:
        return {ticket for batch in self._running for ticket in batch.tickets}

    def _fail(self, ticket: _Ticket, error: Exception) -> None:
        self._schedule.drop(ticket)
        ticket.finish(error)

    def _run(self) -> None:
        try:
            while batch := self._take_batch():
                self._run_batch(batch)
        finally:
            self._stop()

    def _take_batch(self) -> _Batch | None:
        """Wait until there is a batch to run. Returns None once stopped."""
        with self._changed:
            while not self._stopped:
                # The caller has a timer too, but a busy event loop may be late to act on it.
                for ticket in self._schedule.requests():
                    if ticket.deadline <= time.time():
                        self._fail(ticket, DeadlineExceeded(_LATE))
                if self._schedule:
                    self._running.append(_Batch(self._schedule.next_batch()))
                    return self._running[-1]
                self._changed.wait()
            return None

    def _run_batch(self, batch: _Batch) -> None:
        failure = None
        try:
            margins = self._forward([ticket.pairs[index] for ticket, index in batch.places])
            for (ticket, index), margin in zip(batch.places, margins, strict=True):
                ticket.margins[index] = float(margin)
        except Exception as error:
            logger.exception("A batch of %d pairs failed", len(batch.places))
            failure = f"the reranker failed on a batch ({type(error).__name__})"
        with self._changed:
            self._running.remove(batch)
            for ticket in batch.tickets:
                if failure:
                    self._fail(ticket, EngineFailure(failure))
                elif len(ticket.margins) == len(ticket.pairs):
                    ticket.finish()
