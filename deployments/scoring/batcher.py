"""Dynamic batching over any blocking forward pass: one thread runs batches that callers share."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from deployments.engine.step_health import StepHealth
from deployments.errors import DeadlineExceeded, EngineFailure
from deployments.protocol.messages import Activity
from deployments.scoring.inputs import Encoded
from deployments.scoring.schedule import BatchLimits, FairSchedule

logger = logging.getLogger(__name__)

Input = TypeVar("Input", bound=Encoded)
Result = TypeVar("Result")

_LATE = "the deadline passed before every input had run"
_STOPPED = "the model has stopped"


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
        self._schedule = FairSchedule[_Ticket](limits)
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
            ticket = _Ticket(inputs, math.inf if deadline is None else deadline)
            with self._changed:
                if self._stopped:
                    raise EngineFailure(_STOPPED)
                self._schedule.add(ticket, [each.tokens for each in inputs], client)
                self._changed.notify_all()
            try:
                await asyncio.wrap_future(ticket.done)
            except asyncio.CancelledError:
                with self._changed:
                    self._aborted += self._schedule.drop(ticket)
                raise
        return [(each, ticket.results[index]) for index, each in enumerate(inputs)]

    def activity(self) -> Activity:
        with self._changed:
            running = self._running_tickets()
            return Activity(
                running=len(running),
                waiting=len(set(self._schedule.requests()) - running),
                batch_size=len(self._running[-1].places) if self._running else 0,
                aborted=self._aborted,
            )

    def has_one_batch(self) -> bool:
        """Whether one batch is running, and nothing waits."""
        with self._changed:
            return len(self._running) == 1 and not self._schedule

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
            with self._health.step():
                results = self._forward([ticket.inputs[index] for ticket, index in batch.places])
                for (ticket, index), result in zip(batch.places, results, strict=True):
                    ticket.results[index] = result
        except Exception as error:
            logger.exception("A batch of %d inputs failed", len(batch.places))
            failure = f"the model failed on a batch ({type(error).__name__})"
        with self._changed:
            self._running.remove(batch)
            for ticket in batch.tickets:
                if failure:
                    self._fail(ticket, EngineFailure(failure))
                elif len(ticket.results) == len(ticket.inputs):
                    ticket.finish()


class Batched(Generic[Input, Result]):
    """The base of the models that run on a batcher, whose activity and health are its."""

    def __init__(self, batcher: Batcher[Input, Result]) -> None:
        self._batcher = batcher
        self.held: Callable[[], Iterable[object]] = tuple

    def activity(self) -> Activity:
        return self._batcher.activity()

    def check_health(self) -> None:
        self._batcher.check_health()

    def close(self) -> None:
        self._batcher.close()
