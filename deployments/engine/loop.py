"""The batching engine: one thread owns the runner, steps every sequence and waits for no client."""

import logging
import math
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future, wait
from functools import partial

import torch
from torch import Tensor

from deployments.engine.distribution import sort_nucleus
from deployments.engine.grammar_compiler import GrammarCompiler
from deployments.engine.interfaces import STEP_TOKENS, Job, Runner, Tokenizer
from deployments.engine.job_state import JobState
from deployments.engine.outbox import Outbox, wake_readers
from deployments.engine.sampler import Row, sample
from deployments.engine.scheduler import Fork, Scheduler, Sequence, Step
from deployments.engine.step_health import STALL_S, StepHealth
from deployments.errors import DeadlineExceeded, EngineFailure, FleetError, InvalidRequest
from deployments.protocol.messages import Activity, Delta
from deployments.protocol.specs import Share

logger = logging.getLogger(__name__)

# N-gram speculative decoding runs only while a step is bound by memory: up to this many rows, it
# takes little longer than a step of one.
_CHEAP_ROWS = {"cpu": 12, "cuda": 64}
_DECODING_POLL_S = 0.005  # while there is nothing to do but wait for an image to be decoded
_STOPPED = "the engine has stopped"


class BatchingEngine:
    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer,
        share: Share,
        step_tokens: int | None = None,
        cheap_rows: int | None = None,
        cheap_context: float = math.inf,
        image_cache_bytes: int = 0,
    ) -> None:
        """A sequence longer than `cheap_context` gets no guesses: its rows cost too much."""
        self._runner = runner
        self._vocab_size = runner.vocab_size
        self._search_nucleus = runner.search_nucleus or sort_nucleus
        self._takes_embeddings = runner.takes_embeddings
        self._grammars = GrammarCompiler(tokenizer, runner.vocab_size)
        self._scheduler = Scheduler.for_runner(
            runner, share.max_concurrency, share.kv_tokens, step_tokens or STEP_TOKENS[share.device]
        )
        self._scheduler.images.set_limits(image_cache_bytes, share.max_context)
        self._cheap_rows = cheap_rows or _CHEAP_ROWS[share.device]
        self._cheap_context = cheap_context
        self._jobs: dict[Sequence, JobState] = {}
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._written: list[Outbox] = []  # since their readers were last woken
        self._health = StepHealth(share.device)
        self._activity = Activity()
        self._aborted = 0
        self._asleep = self._closed = False
        self._lost: str | None = None  # in the latest wake
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    async def generate(self, job: Job) -> AsyncGenerator[Delta, None]:
        if len(job.prompt_ids) + job.max_tokens > self._scheduler.kv_tokens:
            raise InvalidRequest("the prompt and the reply together exceed the KV budget", "prompt")
        if job.sequence_input.embedded and not self._takes_embeddings:
            raise InvalidRequest("this model takes only text", "prompt")
        self._check_open()
        state = JobState(await self._grammars.start_reply(job), self._vocab_size)
        self._inbox.put(partial(self._add, state))
        delta = Delta(prompt_tokens=len(job.prompt_ids), completion_tokens=len(job.resume_ids))
        try:
            self._check_open()  # or the thread may never read its inbox again
            yield delta
            while not delta.finish_reason:
                yield (delta := await state.outbox.take())
        finally:
            if not delta.finish_reason:
                self._inbox.put(partial(self._abort, state))

    def activity(self) -> Activity:
        return self._activity

    def check_health(self) -> None:
        if not self._thread.is_alive():
            raise EngineFailure("the engine thread has died")
        self._health.check()

    def sleep(self) -> None:
        self._call_on_thread(self._sleep)

    def wake(self) -> str | None:
        self._call_on_thread(self._wake)
        return self._lost

    def close(self) -> None:
        self._closed = True
        self._inbox.put(lambda: None)
        self._thread.join(STALL_S)
        self._grammars.close()

    def _check_open(self) -> None:
        if self._closed:
            raise EngineFailure(_STOPPED)

    def _call_on_thread(self, action: Callable[[], None]) -> None:
        outcome: Future[None] = Future()

        def call() -> None:
            try:
                action()
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

        self._inbox.put(call)
        self._check_open()
        outcome.result()

    # Everything below runs on the engine thread.

    @torch.inference_mode()
    def _run(self) -> None:
        try:
            while not self._closed:
                if not self._jobs:
                    self._publish_activity(batch_size=0)
                    self._wake_readers()
                    self._inbox.get()()
                self._read_inbox()
                self._drop_expired()
                if self._jobs:
                    self._step()
                if self._scheduler.images:
                    self._encode()
        finally:
            self._closed = True
            self._read_inbox()
            for state in list(self._jobs.values()):
                self._report(state, EngineFailure(_STOPPED))
            self._wake_readers()
            del self._runner  # its memory goes now, whoever still holds the engine

    def _read_inbox(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()()

    def _add(self, state: JobState) -> None:
        if self._asleep:
            self._report(state, EngineFailure("the model is asleep"))
            return
        self._jobs[state.sequence] = state
        self._scheduler.add(state.sequence)

    def _abort(self, state: JobState) -> None:
        if state.sequence in self._jobs:
            self._aborted += 1
            self._remove(state)

    def _remove(self, state: JobState, error: FleetError | None = None) -> None:
        del self._jobs[state.sequence]
        self._scheduler.remove(state.sequence, keep_prefix=not isinstance(error, EngineFailure))
        if error:
            self._report(state, error)

    def _report(self, state: JobState, error: FleetError) -> None:
        state.outbox.items.append(error)
        self._written.append(state.outbox)

    def _wake_readers(self) -> None:
        wake_readers(self._written)
        self._written.clear()

    def _drop_expired(self) -> None:
        now = time.time()
        for state in list(self._jobs.values()):
            if state.job.deadline is not None and now > state.job.deadline:
                self._remove(state, DeadlineExceeded("the deadline passed before the reply ended"))

    def _sleep(self) -> None:
        if self._jobs:
            raise EngineFailure("the engine cannot sleep while it has requests")
        if not self._asleep:
            self._scheduler.clear_cache()
            self._move(self._scheduler.schedule())
            self._publish_activity(batch_size=0)
            self._asleep = True
            self._runner.release()

    def _wake(self) -> None:
        if self._asleep:
            self._lost = self._runner.restore()
            self._asleep = False

    def _draft(self) -> None:
        running = self._scheduler.running
        busy = len(running) + len(self._scheduler.waiting)
        spare_rows = max(0, self._cheap_rows - busy) // max(1, len(running))
        for sequence in running:
            is_cheap = len(sequence.tokens) <= self._cheap_context
            sequence.draft = self._jobs[sequence].draft(spare_rows if is_cheap else 0)

    def _step(self) -> None:
        if self._runner.rewinds:  # else a wrong draft could not be taken back
            self._draft()
        step = self._scheduler.schedule()
        self._publish_activity(len(step.chunks))
        self._wake_readers()  # only now: they take the GIL, which the forward pass gives up
        now_s = time.monotonic()
        for sequence in step.chunks:
            state = self._jobs[sequence]
            state.started_s = state.started_s or now_s
        try:
            with self._health.step():
                self._move(step)
                if step.chunks:  # or all wait for their images
                    logits = self._runner.forward(list(step.chunks.values()))
                    self._scheduler.advance(step)
                    self._sample(step, logits)
        except Exception as error:  # out of memory, say: sequences outside this step are unharmed
            logger.exception("A step of %d sequences failed", len(step.chunks))
            failure = f"the model failed on this request ({type(error).__name__})"
            for sequence in step.chunks.keys() & self._jobs.keys():
                self._remove(self._jobs[sequence], EngineFailure(failure))
            self._scheduler.discard(step)

    def _encode(self) -> None:
        """A slice of a vision tower's work, which takes about as long as a chunk of a prompt."""
        self._wake_readers()
        images = self._scheduler.images
        try:
            with self._health.step():
                awaited = images.advance()
        except Exception as error:
            logger.exception("An image could not be encoded")
            failure = f"the model failed on an image of this request ({type(error).__name__})"
            for sequence in images.waiting_for_current():
                self._remove(self._jobs[sequence], EngineFailure(failure))
            return
        if awaited and not self._scheduler.running:
            wait([awaited], _DECODING_POLL_S)

    def _move(self, step: Step) -> None:
        for move in step.moves:
            if isinstance(move, Fork):
                self._runner.fork(move.source, move.target, move.length)
            else:
                self._runner.free(move.slot)

    def _sample(self, step: Step, logits: Tensor) -> None:
        rows: dict[JobState, list[Row]] = {}
        first = 0
        for sequence, chunk in step.chunks.items():
            state = self._jobs[sequence]
            try:
                rows[state] = state.rows(first, chunk.num_logits)
            except FleetError as error:  # its grammar has hit a limit
                self._remove(state, error)
            first += chunk.num_logits
        all_rows = [row for own in rows.values() for row in own]
        picks, first = sample(logits, all_rows, self._search_nucleus), 0
        for state, own in rows.items():
            try:
                if state.accept(own, picks[first : first + len(own)]):
                    self._written.append(state.outbox)
                    if state.reply.finish_reason:
                        self._remove(state)
            except FleetError as error:
                self._remove(state, error)
            first += len(own)

    def _publish_activity(self, batch_size: int) -> None:
        scheduler = self._scheduler
        self._activity = Activity(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(scheduler.images),
            batch_size=batch_size,
            kv_used_tokens=scheduler.running_tokens,
            kv_cached_tokens=scheduler.cached_tokens,
            aborted=self._aborted,
            preempted=scheduler.preempted,
        )
