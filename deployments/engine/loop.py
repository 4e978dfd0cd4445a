"""The batching engine: one thread owns the runner, steps every sequence and waits for no client."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable
from functools import cached_property, partial

import torch
from llguidance import LLTokenizer
from torch import Tensor

from deployments.engine import sampler
from deployments.engine.grammar import Grammar
from deployments.engine.interfaces import STEP_TOKENS, Job, Runner, Tokenizer
from deployments.engine.job_state import Outbox, Reply
from deployments.engine.scheduler import Fork, Scheduler, Sequence, Step
from deployments.errors import DeadlineExceeded, EngineFailure, FleetError, InvalidRequest
from deployments.protocol import Activity, Delta
from deployments.specs import Share

logger = logging.getLogger(__name__)

STALL_S = 300  # far above the slowest honest step: a large model's prefill chunk on a CPU
# A step of this many tokens is bound by reading the weights, so it takes little longer than a step
# of one. Guesses fill the spare rows, and stop when real sequences need them.
_CHEAP_ROWS = {"cpu": 12, "cuda": 64}
# Each delta that is sent costs the replica, the ingress and the proxy about 2 ms of CPU, which on a
# CPU node the model loses. So the more streams there are, the more tokens go in one.
_PAUSE_PER_STREAM_S = 0.02
_LONGEST_PAUSE_S = {"cpu": 0.25, "cuda": 0.05}


class BatchingEngine:
    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer,
        share: Share,
        step_tokens: int | None = None,
        cheap_rows: int | None = None,
    ) -> None:
        self._runner = runner
        self._tokenizer = tokenizer
        self._scheduler = Scheduler(
            share.max_concurrency,
            share.kv_tokens,
            step_tokens or STEP_TOKENS[share.device],
            runner.rewinds,
        )
        self._cheap_rows = cheap_rows or _CHEAP_ROWS[share.device]
        self._longest_pause_s = _LONGEST_PAUSE_S[share.device]
        self._replies: dict[Sequence, Reply] = {}
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._activity = Activity()
        self._aborted = 0
        self._step_started_s: float | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    async def generate(self, job: Job) -> AsyncGenerator[Delta, None]:
        if len(job.prompt_ids) + job.max_tokens > self._scheduler.kv_tokens:
            raise InvalidRequest("the prompt and the reply together exceed the KV budget", "prompt")
        outbox = Outbox()
        if job.grammar or job.resume_ids:  # compiling or replaying would block the event loop
            reply = await asyncio.to_thread(self._build_reply, job, outbox)
        else:
            reply = self._build_reply(job, outbox)
        self._inbox.put(partial(self._add, reply))
        delta = Delta(prompt_tokens=len(job.prompt_ids), completion_tokens=len(job.resume_ids))
        try:
            if self._closed:
                raise EngineFailure("the engine has stopped")
            yield delta
            while not delta.finish_reason:
                yield (delta := await outbox.take())
        finally:
            if not delta.finish_reason:
                self._inbox.put(partial(self._abort, reply))

    def activity(self) -> Activity:
        return self._activity

    def check_health(self) -> None:
        if not self._thread.is_alive():
            raise EngineFailure("the engine thread has died")
        started_s = self._step_started_s
        if started_s is not None and time.monotonic() - started_s > STALL_S:
            raise EngineFailure(f"the engine has been in one step for over {STALL_S} s")

    def close(self) -> None:
        self._closed = True
        self._inbox.put(lambda: None)
        self._thread.join(STALL_S)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        eos_ids = sorted(self._tokenizer.eos_ids)
        return self._tokenizer.grammar_vocabulary(self._runner.vocab_size, eos_ids)

    def _build_reply(self, job: Job, outbox: Outbox) -> Reply:
        grammar = Grammar(self._vocabulary, job.grammar) if job.grammar else None
        return Reply(job, self._tokenizer, grammar, outbox)

    # Everything below runs on the engine thread.

    @torch.inference_mode()
    def _run(self) -> None:
        try:
            while not self._closed:
                if not self._replies:
                    self._publish_activity(batch_size=0)
                    self._inbox.get()()
                self._read_inbox()
                self._drop_expired()
                self._step_started_s = time.monotonic()
                self._step()
                self._step_started_s = None
        finally:
            self._closed = True
            self._read_inbox()
            for reply in self._replies.values():
                reply.outbox.put(EngineFailure("the engine has stopped"))

    def _read_inbox(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()()

    def _add(self, reply: Reply) -> None:
        self._replies[reply.sequence] = reply
        self._scheduler.add(reply.sequence)

    def _abort(self, reply: Reply) -> None:
        if reply.sequence in self._replies:
            self._aborted += 1
            self._remove(reply)

    def _remove(self, reply: Reply, error: FleetError | None = None) -> None:
        del self._replies[reply.sequence]
        self._scheduler.remove(reply.sequence, keep_prefix=not isinstance(error, EngineFailure))
        if error:
            reply.outbox.put(error)

    def _drop_expired(self) -> None:
        now = time.time()
        for reply in list(self._replies.values()):
            if reply.job.deadline is not None and now > reply.job.deadline:
                self._remove(reply, DeadlineExceeded("the deadline passed before the reply ended"))

    def _draft(self) -> None:
        running = self._scheduler.running
        busy = len(running) + len(self._scheduler.waiting)
        spare_rows = max(0, self._cheap_rows - busy) // max(1, len(running))
        for sequence in running:
            sequence.draft = self._replies[sequence].draft(spare_rows)

    def _step(self) -> None:
        if self._runner.rewinds:  # else a wrong draft could not be taken back
            self._draft()
        step = self._scheduler.schedule()
        self._publish_activity(len(step.chunks))
        for move in step.moves:
            if isinstance(move, Fork):
                self._runner.fork(move.source, move.target, move.length)
            else:
                self._runner.free(move.slot)
        if not step.chunks:
            return
        pause_s = min(self._longest_pause_s, _PAUSE_PER_STREAM_S * len(step.chunks))
        for sequence in step.chunks:
            self._replies[sequence].enter_step(pause_s)
        try:
            logits = self._runner.forward(list(step.chunks.values()))
            self._scheduler.advance(step)
            due = self._read_prompts(step, logits)
            while due:
                due = self._sample(due, logits)
        except Exception as error:  # out of memory, say: sequences outside this step are unharmed
            logger.exception("A step of %d sequences failed", len(step.chunks))
            failure = f"the model failed on this request ({type(error).__name__})"
            for sequence in step.chunks.keys() & self._replies.keys():
                self._remove(self._replies[sequence], EngineFailure(failure))

    def _read_prompts(self, step: Step, logits: Tensor) -> dict[Reply, int]:
        """Hand out the rows that predict prompt tokens. Returns the row for each token now due."""
        due, end = {}, 0
        for sequence, chunk in step.chunks.items():
            reply = self._replies[sequence]
            start, end = end, end + chunk.num_logits
            prompt_end = end
            if sequence.pending == 0:
                due[reply] = prompt_end = end - 1 - len(sequence.unconfirmed)
            if prompt_end > start:
                reply.read_prompt(logits[start:prompt_end])
        return due

    def _sample(self, due: dict[Reply, int], logits: Tensor) -> dict[Reply, int]:
        """Give each reply a token. Returns the next row of those whose draft it confirmed."""
        rows = logits if len(due) == len(logits) else logits[list(due.values())]
        logprobs, draws = [], []
        for reply, row in zip(due, rows, strict=True):
            logprobs.append(None if reply.job.logprobs is None else row.log_softmax(dim=-1))
            try:
                draws.append(reply.prepare(row))
            except FleetError as error:  # its grammar has hit a limit
                draws.append(0.0)
                self._remove(reply, error)
        tokens = sampler.sample(rows, [reply.job.sampling for reply in due], draws)
        confirmed = {}
        for reply, token, row_logprobs in zip(due, tokens, logprobs, strict=True):
            if reply.sequence not in self._replies:
                continue
            try:
                if token < 0:
                    raise EngineFailure("the model's logits are not finite; try a wider dtype")
                if reply.append(token, row_logprobs):
                    confirmed[reply] = due[reply] + 1
            except FleetError as error:
                self._remove(reply, error)
            if reply.finished:
                self._remove(reply)
        return confirmed

    def _publish_activity(self, batch_size: int) -> None:
        scheduler = self._scheduler
        self._activity = Activity(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            batch_size=batch_size,
            kv_used_tokens=scheduler.running_tokens,
            kv_cached_tokens=scheduler.cached_tokens,
            aborted=self._aborted,
            preempted=scheduler.preempted,
        )
