"""Runs an engine's steps: schedule, forward, sample, accept.

On a runner that `runs_ahead`, a step's forward pass is launched before the picks of the one before
it are read, and takes those tokens from the device. It is sampled only after they are accepted, so
grammars, penalties and stops see every token. A reply that stops has computed one token in vain.

    host     forward n+1 | wait, accept n | sample n+1 | schedule n+2 | forward n+2 | wait ...
    device   ... n       | forward n+1                                    | sample n+1 | n+2 ...
"""

import logging
import math
import time
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

from torch import Tensor

from deployments.engine.distribution import find_nucleus
from deployments.engine.drafts import DraftLimits
from deployments.engine.interfaces import Runner
from deployments.engine.interrupt import Interrupt, Interrupted
from deployments.engine.job_state import JobState
from deployments.engine.jobs import Jobs
from deployments.engine.pacer import Pacer
from deployments.engine.sampler import Picks, Row
from deployments.engine.scheduler import Step
from deployments.engine.slots import Fork
from deployments.engine.step_health import StepHealth
from deployments.errors import EngineFailure, FleetError

logger = logging.getLogger(__name__)

_DECODING_POLL_S = 0.005  # while there is nothing to do but wait for an image to be decoded
_LIVE_CACHE_S = 300.0  # after the last live request, background work spares the prefixes of those
_DRAFTING_DIVISOR = 4  # drafts stop a runner from running ahead, so this part must have one


@dataclass(slots=True)
class _Load:
    """A step, as the Pacer is told of it."""

    started_s: float
    live_rows: int | None
    background_tokens: int
    is_interruptible: bool


@dataclass(slots=True)
class _Unread:
    """A step that has been sampled, and not yet accepted."""

    picks: Picks
    rows: dict[JobState, list[Row]]
    due: set[JobState]  # those that have read their whole prompt
    load: _Load


class Stepper:
    def __init__(
        self, runner: Runner, jobs: Jobs, pacer: Pacer, health: StepHealth, drafts: DraftLimits
    ) -> None:
        self._runner, self._jobs, self._scheduler = runner, jobs, jobs.scheduler
        self._pacer, self._health, self._draft_limits = pacer, health, drafts
        self._unread: _Unread | None = None
        self._accepted_s = 0.0

    def step(self, interrupt: Interrupt) -> bool:
        """One step, and one slice of an image. False if all its jobs must wait."""
        started_s, scheduler = time.monotonic(), self._scheduler
        self._draft()
        self._append_unread()
        live_rows = scheduler.live_rows()
        allowance = self._pacer.allowance(live_rows)
        scheduler.spares_live_cache = self._pacer.live_quiet_s < _LIVE_CACHE_S
        step = scheduler.schedule(allowance)
        self._jobs.publish_activity(len(step.chunks))
        self._jobs.wake_readers()  # only now: they take the GIL, which the forward pass gives up
        is_busy = bool(step.chunks or self._unread)
        tokens = sum(len(chunk.tokens) for each, chunk in step.chunks.items() if each.background)
        load = _Load(started_s, live_rows, tokens, live_rows is None and self._runner.interruptible)
        # A live request that comes must not find two steps of background work before it.
        must_finish = live_rows is None and allowance < math.inf
        with self._failing(step):
            self._run(step, load, interrupt, must_finish)
        images = scheduler.images
        if images.live or (images and live_rows is None and allowance):
            self._encode(is_busy)
            return True
        return is_busy

    def forget_unread(self) -> None:
        """No job is left to accept it."""
        self._unread = None

    def empty_runner(self) -> None:
        self.forget_unread()
        self._scheduler.clear_cache()
        self._move(self._scheduler.schedule())

    def _draft(self) -> None:
        scheduler, limits = self._scheduler, self._draft_limits
        if not self._runner.rewinds:  # a wrong draft could not be taken back
            return
        drafters = [each for each in scheduler.running if not each.background]
        busy = len(drafters) + scheduler.waiting.live
        if scheduler.live_rows() is None and self._pacer.allowance(None) == math.inf:
            drafters, busy = scheduler.running, len(scheduler.running) + len(scheduler.waiting)
        spare_rows = max(0, limits.cheap_rows - busy) // max(1, len(drafters))
        spare = {
            self._jobs[each]: spare_rows if len(each.tokens) <= limits.cheap_context else 0
            for each in drafters
        }
        if self._runner.runs_ahead:
            # An unread token will use up the first of a draft.
            least = 2 if self._unread else 1
            hopeful = sum(len(state.propose(rows)[0]) >= least for state, rows in spare.items())
            if not hopeful or hopeful < len(spare) / _DRAFTING_DIVISOR:
                return
            self._jobs.wake_readers()
            with self._failing(Step()), self._health.step():
                self._accept()
        for state, rows in spare.items():
            if state.is_scheduled:
                state.draft(rows)

    def _append_unread(self) -> None:
        """Stand in for the tokens that are still on the device, or let go of the jobs they end."""
        if not (unread := self._unread):
            return
        end = 0
        for state, rows in unread.rows.items():
            end += len(rows)
            if state.is_scheduled and state in unread.due:
                if state.reply.length + 1 >= state.job.max_tokens or state.reply.finish_reason:
                    self._jobs.unschedule(state)
                else:
                    state.sequence.tokens.append(~(end - 1))

    @contextmanager
    def _failing(self, step: Step) -> Iterator[None]:
        """An error, such as running out of memory, fails only the sequences that it concerns."""
        try:
            yield
        except Exception as error:
            logger.exception("A step of %d sequences failed", len(step.chunks))
            failure = f"the model failed on this request ({type(error).__name__})"
            unread = [state.sequence for state in self._unread.rows] if self._unread else []
            self._unread = None
            for sequence in (*step.chunks, *unread):
                if sequence in self._jobs:
                    self._jobs.remove(self._jobs[sequence], EngineFailure(failure))
            self._scheduler.discard(step)

    def _run(self, step: Step, load: _Load, interrupt: Interrupt, must_finish: bool) -> None:
        is_drafted = any(sequence.draft for sequence in step.chunks)
        with self._health.step():
            try:
                with interrupt.offered() if load.is_interruptible else nullcontext():
                    logits = self._forward(step, load)
            finally:
                self._accept()
            if logits is not None:
                load.is_interruptible &= interrupt.is_heeded
                self._sample(step, logits, load)
            if is_drafted or must_finish or not self._runner.runs_ahead:
                self._accept()

    def _forward(self, step: Step, load: _Load) -> Tensor | None:
        self._move(step)
        if not step.chunks:  # all wait for their images, say
            return None
        for sequence in step.chunks:
            state = self._jobs[sequence]
            state.started_s = state.started_s or load.started_s
        chunks = list(step.chunks.values())
        if self._unread:  # one chunk is enough to carry them
            chunks[0] = replace(chunks[0], picks=self._unread.picks.tokens())
        try:
            logits = self._runner.forward(chunks)
        except Interrupted:
            for chunk in chunks:
                self._runner.truncate(chunk.slot, chunk.start)
            self._scheduler.retract(step)
            self._pacer.record_interrupted(load.background_tokens)
            return None
        self._scheduler.advance(step)
        return logits

    def _move(self, step: Step) -> None:
        for move in step.moves:
            if isinstance(move, Fork):
                self._runner.fork(move.source, move.target, move.length)
            else:
                self._runner.free(move.slot)

    def _sample(self, step: Step, logits: Tensor, load: _Load) -> None:
        rows: dict[JobState, list[Row]] = {}
        first = 0
        for sequence, chunk in step.chunks.items():
            if sequence in self._jobs:  # or the step before has just ended it
                state = self._jobs[sequence]
                try:
                    rows[state] = state.rows(first, chunk.num_logits)
                except FleetError as error:  # its grammar has hit a limit
                    self._jobs.remove(state, error)
            first += chunk.num_logits
        all_rows = [row for own in rows.values() for row in own]
        picks = Picks(logits, all_rows, self._runner.search_nucleus or find_nucleus)
        self._unread = _Unread(picks, rows, {s for s in rows if not s.sequence.pending}, load)

    def _accept(self) -> None:
        """The step's one wait for the device."""
        if not (unread := self._unread):
            return
        picks, first = unread.picks.read(), 0
        for state, rows in unread.rows.items():
            own, first = picks[first : first + len(rows)], first + len(rows)
            if state.sequence not in self._jobs:
                continue
            try:
                state.accept(rows, own)
            except FleetError as error:
                self._jobs.remove(state, error)
                continue
            if state in unread.due:
                self._send_delta(state)
        self._unread = None
        self._record(unread.load)

    def _send_delta(self, state: JobState) -> None:
        is_first = not state.first_token_s
        self._jobs.send(state, delta := state.take_delta())
        if is_first and not state.job.background:
            self._pacer.record_first_token(delta.compute_s)
        if delta.finish_reason:
            self._jobs.remove(state)

    def _record(self, load: _Load) -> None:
        began_s, self._accepted_s = max(load.started_s, self._accepted_s), time.monotonic()
        seconds, tokens = self._accepted_s - began_s, load.background_tokens
        if load.live_rows is None:
            self._pacer.record_alone(tokens, seconds, load.is_interruptible)
        else:
            self._pacer.record_live(load.live_rows, tokens, seconds)

    def _encode(self, is_stepping: bool) -> None:
        """A slice of a vision tower's work, which takes about as long as a chunk of a prompt."""
        self._jobs.wake_readers()
        images = self._scheduler.images
        try:
            with self._health.step():
                awaited = images.advance()
        except Exception as error:
            logger.exception("An image could not be encoded")
            failure = f"the model failed on an image of this request ({type(error).__name__})"
            for sequence in images.waiting_for_current():
                self._jobs.remove(self._jobs[sequence], EngineFailure(failure))
            return
        if awaited and not is_stepping:
            wait([awaited], _DECODING_POLL_S)
