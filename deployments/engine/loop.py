"""The batching engine: one thread owns the runner, steps every sequence and waits for no client."""

import math
import queue
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import torch

from deployments.engine.drafts import CHEAP_ROWS, DraftLimits
from deployments.engine.grammar_compiler import GrammarCompiler
from deployments.engine.interfaces import Job, Runner, Tokenizer, prefill_tokens
from deployments.engine.job_state import JobState
from deployments.engine.jobs import Jobs
from deployments.engine.pacer import Pacer
from deployments.engine.scheduler import Scheduler
from deployments.engine.step_health import STALL_S, StepHealth
from deployments.engine.stepper import Stepper
from deployments.errors import EngineFailure, InvalidRequest
from deployments.protocol.messages import Activity, Delta
from deployments.protocol.specs import Share

_HELD_POLL_S = 0.1  # while its only jobs are background ones that must wait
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
        self._takes_embeddings = runner.takes_embeddings
        self._grammars = GrammarCompiler(tokenizer, runner.vocab_size)
        step_tokens = step_tokens or prefill_tokens(share)
        self._scheduler = Scheduler.for_runner(
            runner, share.max_concurrency, share.kv_tokens, step_tokens
        )
        self._scheduler.images.set_limits(image_cache_bytes, share.max_context)
        self._jobs = Jobs(self._scheduler)
        self._pacer = Pacer(step_tokens)
        self._health = StepHealth(share.device)
        drafts = DraftLimits(cheap_rows or CHEAP_ROWS[share.device], cheap_context)
        self._stepper = Stepper(runner, self._jobs, self._pacer, self._health, drafts)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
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
        if not job.background:
            self._pacer.live_arrived()
        delta = Delta(prompt_tokens=len(job.prompt_ids), completion_tokens=len(job.resume_ids))
        try:
            self._check_open()  # or the thread may never read its inbox again
            yield delta
            while not delta.finish_reason:
                yield (delta := await state.outbox.take())
        finally:
            if not delta.finish_reason:
                self._inbox.put(partial(self._jobs.abort, state))

    def activity(self) -> Activity:
        return self._jobs.activity

    def hold_background(self, is_held: bool) -> None:
        if self._pacer.hold(is_held):
            self._inbox.put(lambda: None)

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
        jobs, is_busy = self._jobs, False
        try:
            while not self._closed:
                if not (jobs and is_busy):
                    self._wait()
                interrupt = self._pacer.renew_interrupt()
                self._read_inbox()
                jobs.drop_expired()
                is_busy = bool(jobs) and self._stepper.step(interrupt)
        finally:
            self._closed = True
            self._read_inbox()
            for state in jobs:
                jobs.send(state, EngineFailure(_STOPPED))
            jobs.wake_readers()
            del self._runner, self._stepper  # their memory goes now, whoever holds the engine

    def _wait(self) -> None:
        if not self._jobs:
            self._stepper.forget_unread()
        self._jobs.publish_activity(batch_size=0)
        self._jobs.wake_readers()
        with suppress(queue.Empty):
            self._inbox.get(timeout=_HELD_POLL_S if self._jobs else None)()

    def _read_inbox(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()()

    def _add(self, state: JobState) -> None:
        if self._asleep:
            self._jobs.send(state, EngineFailure("the model is asleep"))
        else:
            self._jobs.add(state)

    def _sleep(self) -> None:
        if self._jobs:
            raise EngineFailure("the engine cannot sleep while it has requests")
        if not self._asleep:
            self._stepper.empty_runner()
            self._jobs.publish_activity(batch_size=0)
            self._asleep = True
            self._runner.release()

    def _wake(self) -> None:
        if self._asleep:
            self._lost = self._runner.restore()
            self._asleep = False
