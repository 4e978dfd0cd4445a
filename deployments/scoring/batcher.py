"""Dynamic batching over any blocking forward pass: one thread runs batches that callers share.

Background inputs have batches of their own, which run only while no live input waits or runs. A
live request interrupts one, and where the forward pass takes no notice, they are kept short.
"""

import asyncio
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from deployments.engine.interrupt import Interrupt, Interrupted
from deployments.engine.pacer import Pacer
from deployments.engine.step_health import StepHealth
from deployments.errors import DeadlineExceeded, EngineFailure
from deployments.protocol.messages import Activity
from deployments.protocol.stopwatch import current_stopwatch
from deployments.scoring.inputs import Encoded
from deployments.scoring.schedule import BatchLimits, FairSchedule

logger = logging.getLogger(__name__)

Input = TypeVar("Input", bound=Encoded)
Result = TypeVar("Result")

_LATE = "the deadline passed before every input had run"
_STOPPED = "the model has stopped"
_HELD_POLL_S = 0.1


@asynccontextmanager
async def _until(deadline: float | None) -> AsyncIterator[None]:
    """Cancel the block at `deadline`, in seconds since the epoch, and raise DeadlineExceeded."""
    try:
        async with asyncio.timeout(None if deadline is None else deadline - time.time()):
            yield
    except TimeoutError:
        raise DeadlineExceeded(_LATE) from None


async def count_tokens(
    encoders: Iterable[Callable[[], Sequence[Encoded]]], deadline: float | None, most: int
) -> int:
    """Tokenise as `Batcher.submit` does, but only until there are more than `most` tokens."""
    tokens = 0
    async with _until(deadline):
        for encode in encoders:
            tokens += sum(each.tokens for each in await asyncio.to_thread(encode))
            if tokens > most:
                break
    return tokens


@dataclass(eq=False)
class _Ticket:
    inputs: Sequence[Any]
    deadline: float
    client: str
    background: bool
    added_s: float = field(default_factory=time.monotonic)
    run_s: float = 0.0  # in the batches that held its inputs
    results: dict[int, Any] = field(default_factory=dict)
    done: Future[None] = field(default_factory=Future)

    def finish(self, error: Exception | None = None) -> None:
        with suppress(InvalidStateError):  # the caller has left, or has been told already
            if error is None:
                self.done.set_result(None)
            else:
                self.done.set_exception(error)


@dataclass(eq=False)
class _Batch:
    places: list[tuple[_Ticket, int]]  # each row's request, and its index there
    interrupt: Interrupt | None = None  # only a batch of background inputs has one

    @property
    def inputs(self) -> list[Any]:
        return [ticket.inputs[index] for ticket, index in self.places]

    @property
    def tickets(self) -> set[_Ticket]:
        return {ticket for ticket, _ in self.places}


class Batcher(Generic[Input, Result]):
    def __init__(
        self,
        forward: Callable[[Sequence[Input]], Iterable[Result]],
        limits: BatchLimits,
        health: StepHealth,
        lanes: int = 1,
    ) -> None:
        """`forward` runs one batch, and blocks until it has a result for each row.

        `lanes` is how many batches run at once, each on a thread of its own.
        """
        self.limits = limits
        self._forward = forward
        self._health = health
        self._changed = threading.Condition()  # guards all that follows
        self._live, self._background = FairSchedule[_Ticket](limits), FairSchedule[_Ticket](limits)
        self._pacer = Pacer(limits.tokens)
        self._running: list[_Batch] = []
        self._aborted = 0
        self._stopped = False
        self._threads = [
            threading.Thread(target=self._run, name="batcher", daemon=True) for _ in range(lanes)
        ]
        for thread in self._threads:
            thread.start()

    async def submit(
        self,
        encoders: Iterable[Callable[[], Sequence[Input]]],
        deadline: float | None,
        client: str,
        background: bool = False,
    ) -> list[tuple[Input, Result]]:
        """Each input with its result, in order. Cancelling drops the inputs that have not run.

        Each of `encoders` tokenises a slice of the request. They run off the event loop, one at a
        time, so that a large request does not hold up a small one.
        """
        inputs: list[Input] = []
        async with _until(deadline):
            for encode in encoders:
                inputs += await asyncio.to_thread(encode)
            if not inputs:
                return []
            ticket = _Ticket(inputs, math.inf if deadline is None else deadline, client, background)
            with self._changed:
                if self._stopped:
                    raise EngineFailure(_STOPPED)
                self._schedule_of(ticket).add(ticket, [each.tokens for each in inputs], client)
                if not background:
                    self._pacer.live_arrived()
                self._changed.notify_all()
            try:
                await asyncio.wrap_future(ticket.done)
            except asyncio.CancelledError:
                with self._changed:
                    self._aborted += self._schedule_of(ticket).drop(ticket)
                raise
        current_stopwatch().queue_s += max(0, time.monotonic() - ticket.added_s - ticket.run_s)
        return [(each, ticket.results[index]) for index, each in enumerate(inputs)]

    def activity(self) -> Activity:
        with self._changed:
            running = self._running_tickets()
            return Activity(
                running=len(running),
                waiting=len(set(self._live.requests()) - running),
                batch_size=len(self._running[-1].places) if self._running else 0,
                aborted=self._aborted,
                background_waiting=len(set(self._background.requests()) - running),
            )

    def hold_background(self, is_held: bool) -> None:
        with self._changed:
            if self._pacer.hold(is_held):
                self._changed.notify_all()

    def has_one_batch(self) -> bool:
        """Whether one batch is running, and no other could run beside it."""
        with self._changed:
            if self._live or (self._background and not self._runs_live()):
                return False
            return sum(not (b.interrupt and b.interrupt.is_set) for b in self._running) == 1

    def check_health(self) -> None:
        if self._stopped:
            raise EngineFailure(_STOPPED)
        self._health.check()

    def close(self) -> None:
        self._stop()
        for thread in self._threads:
            thread.join(timeout=10)  # a stalled batch must not hold up the shutdown

    def _stop(self) -> None:
        with self._changed:
            self._stopped = True
            for ticket in [*self._waiting_tickets(), *self._running_tickets()]:
                self._fail(ticket, EngineFailure(_STOPPED))
            self._changed.notify_all()

    def _running_tickets(self) -> set[_Ticket]:
        return {ticket for batch in self._running for ticket in batch.tickets}

    def _waiting_tickets(self) -> list[_Ticket]:
        return [*self._live.requests(), *self._background.requests()]

    def _runs_live(self) -> bool:
        return any(batch.interrupt is None for batch in self._running)

    def _schedule_of(self, ticket: _Ticket) -> FairSchedule[_Ticket]:
        return self._background if ticket.background else self._live

    def _fail(self, ticket: _Ticket, error: Exception) -> None:
        self._schedule_of(ticket).drop(ticket)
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
                for ticket in self._waiting_tickets():
                    if ticket.deadline <= time.time():
                        self._fail(ticket, DeadlineExceeded(_LATE))
                if batch := self._next_batch():
                    self._running.append(batch)
                    return batch
                self._changed.wait(_HELD_POLL_S if self._background else None)
            return None

    def _next_batch(self) -> _Batch | None:
        if self._live:
            return _Batch(self._live.next_batch())
        if self._background and not self._runs_live() and (tokens := self._pacer.allowance(None)):
            return _Batch(self._background.next_batch(tokens), self._pacer.renew_interrupt())
        return None

    def _run_batch(self, batch: _Batch) -> None:
        started_s, failure, results = time.monotonic(), None, None
        try:
            offer = batch.interrupt.offered() if batch.interrupt else nullcontext()
            with self._health.step(), suppress(Interrupted), offer:
                results = list(zip(batch.places, self._forward(batch.inputs), strict=True))
        except Exception as error:
            logger.exception("A batch of %d inputs failed", len(batch.places))
            failure = f"the model failed on a batch ({type(error).__name__})"
        with self._changed:
            self._running.remove(batch)
            if failure:
                for ticket in batch.tickets:
                    self._fail(ticket, EngineFailure(failure))
            elif results is None:
                self._put_back(batch)
            else:
                for (ticket, index), result in results:
                    ticket.results[index] = result
                self._finish(batch, time.monotonic() - started_s)
            if self._background:  # another lane may have waited for this batch to end
                self._changed.notify_all()

    def _finish(self, batch: _Batch, seconds: float) -> None:
        if batch.interrupt:
            tokens = sum(each.tokens for each in batch.inputs)
            self._pacer.record_alone(tokens, seconds, batch.interrupt.is_heeded)
        else:
            self._pacer.record_first_token(seconds)
        for ticket in batch.tickets:
            ticket.run_s += seconds
            if len(ticket.results) == len(ticket.inputs):
                ticket.finish()

    def _put_back(self, batch: _Batch) -> None:
        self._pacer.record_interrupted(sum(each.tokens for each in batch.inputs))
        for ticket, index in batch.places:
            if not ticket.done.done():
                self._background.put_back(ticket, index, ticket.inputs[index].tokens, ticket.client)


class Batched(Generic[Input, Result]):
    """The base of the models that run on a batcher, whose activity and health are its."""

    def __init__(self, batcher: Batcher[Input, Result]) -> None:
        self._batcher = batcher
        self.held: Callable[[], Iterable[object]] = tuple

    def activity(self) -> Activity:
        return self._batcher.activity()

    def hold_background(self, is_held: bool) -> None:
        self._batcher.hold_background(is_held)

    def check_health(self) -> None:
        self._batcher.check_health()

    def close(self) -> None:
        self._batcher.close()
