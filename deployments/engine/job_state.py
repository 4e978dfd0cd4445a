"""One job's progress: the engine thread writes its deltas and an asyncio task reads them."""

import asyncio
import math
import secrets
import time
from collections import deque
from contextlib import suppress

import torch
from torch import Tensor

from deployments.engine import sampler
from deployments.engine.detokenizer import Detokenizer
from deployments.engine.drafts import NgramLookup
from deployments.engine.grammar import Grammar
from deployments.engine.interfaces import Job, Tokenizer
from deployments.engine.scheduler import Sequence
from deployments.errors import FleetError
from deployments.protocol import Delta, FinishReason, TokenLogprob, merge

_MAX_FORCED = 16


class Outbox:
    """The writer never waits, and the reader takes all that has built up as one delta."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._ready = asyncio.Event()
        self._items: deque[Delta | FleetError] = deque()
        self._woken_s = -math.inf

    def put(self, item: Delta | FleetError, pause_s: float = 0) -> None:
        """A reader that was woken within `pause_s` sleeps on, until a later item."""
        self._items.append(item)
        if (now_s := time.monotonic()) - self._woken_s < pause_s:
            return
        self._woken_s = now_s
        with suppress(RuntimeError):  # the reader's loop has closed
            self._loop.call_soon_threadsafe(self._ready.set)

    async def take(self) -> Delta:
        while not self._items:
            await self._ready.wait()
            self._ready.clear()
        if isinstance(self._items[0], FleetError):
            raise self._items[0]
        deltas = []
        while self._items and isinstance(delta := self._items[0], Delta):
            deltas.append(delta)
            self._items.popleft()
        return merge(deltas)


class Reply:
    def __init__(
        self, job: Job, tokenizer: Tokenizer, grammar: Grammar | None, outbox: Outbox
    ) -> None:
        self.job = job
        self.outbox = outbox
        self.finished = False
        self._pause_s = 0.0  # the least time between two deltas that reach the reader
        tokens = [*job.prompt_ids, *job.resume_ids]
        logits_from = 0 if job.prompt_logprobs else len(tokens) - 1
        self.sequence = Sequence(tokens, logits_from, job.prefix_reuse)
        self._lookup = NgramLookup(tokens)
        self._guessed_at: int | None = None  # the length when the lookup last drafted
        self._tokenizer = tokenizer
        self._grammar = grammar
        self._detokenizer = Detokenizer(tokenizer.decode, job.prompt_ids, job.stop)
        self._seed = secrets.randbits(63) if job.sampling.seed is None else job.sampling.seed
        self._started_s = self._first_token_s = 0.0
        self._prompt_logprobs: list[TokenLogprob] = []
        if job.prompt_logprobs:
            self._prompt_logprobs.append(TokenLogprob(tokens[0], tokenizer.piece(tokens[0]), None))
        for token in job.resume_ids:
            self._detokenizer.push(token)
            if grammar:
                grammar.accept(token)

    @property
    def length(self) -> int:
        return len(self.sequence.tokens) - len(self.job.prompt_ids)

    def enter_step(self, pause_s: float) -> None:
        self._pause_s = pause_s
        self._started_s = self._started_s or time.monotonic()

    def draft(self, spare_rows: int) -> list[int]:
        """Tokens that the grammar forces, which always pay; else a guess of up to `spare_rows`."""
        if self._guessed_at is not None:
            self._lookup.record(accepted=max(0, self.length - self._guessed_at - 1))
            self._guessed_at = None
        room = self.job.max_tokens - self.length - 1
        if not self.job.speculation or not self.length or self.sequence.pending != 1:
            return []
        if self._grammar and (forced := self._grammar.forced()):
            return forced[: min(room, _MAX_FORCED)]
        guess = self._lookup.propose()[: min(room, spare_rows)] if spare_rows else []
        if guess:
            self._guessed_at = self.length
        return guess

    def read_prompt(self, logits: Tensor) -> None:
        """Record the logprobs of the prompt's next tokens, from the rows that predict them."""
        known = self.job.prompt_ids[len(self._prompt_logprobs) :]
        for token, row in zip(known, logits.log_softmax(dim=-1), strict=False):
            self._prompt_logprobs.append(self._logprob(token, row))

    def prepare(self, logits: Tensor) -> float:
        """Adjust this reply's row of logits in place, and return its random draw."""
        sampler.penalise(logits, self.job.sampling, self.sequence.tokens, len(self.job.prompt_ids))
        if self._grammar:
            banned = torch.from_numpy(self._grammar.banned()).to(logits.device)
            logits.masked_fill_(banned, -torch.inf)
        return sampler.draw(self._seed, self.length)

    def append(self, token: int, logprobs: Tensor | None) -> bool:
        """Add the sampled token and send its delta. `logprobs` are the model's own, unadjusted.

        Returns whether the token was drafted, so that the step's next row of logits is valid too.
        """
        if self.length == self.job.max_tokens:  # the job only reads its prompt
            self._send("", (), (), "length")
            return False
        drafted = self.sequence.append(token)
        ended = token in self.job.eos_ids
        text = "" if ended else self._detokenizer.push(token)
        entries = () if ended or logprobs is None else (self._logprob(token, logprobs),)
        if self._grammar and not ended:
            self._grammar.accept(token)
            ended = self._grammar.complete
        reason: FinishReason | None = None
        if ended or self._detokenizer.stopped or self.length == self.job.max_tokens:
            text += self._detokenizer.flush()
            reason = "stop" if ended or self._detokenizer.stopped else "length"
        self._send(text, (token,), entries, reason)
        return drafted and not self.finished

    def _send(
        self,
        text: str,
        token_ids: tuple[int, ...],
        logprobs: tuple[TokenLogprob, ...],
        reason: FinishReason | None,
    ) -> None:
        prompt_logprobs, self._prompt_logprobs = tuple(self._prompt_logprobs), []
        prompt_tokens = len(self.job.prompt_ids)
        self.finished = reason is not None
        now_s = time.monotonic()
        self._first_token_s = self._first_token_s or now_s
        self.outbox.put(
            Delta(
                text=text,
                token_ids=token_ids,
                logprobs=logprobs,
                prompt_logprobs=prompt_logprobs,
                prompt_tokens=prompt_tokens,
                cached_tokens=min(self.sequence.reused or 0, prompt_tokens),
                completion_tokens=self.length,
                finish_reason=reason,
                compute_s=now_s - self._started_s,
                decode_s=now_s - self._first_token_s,
            ),
            0 if self.finished else self._pause_s,
        )

    def _logprob(self, token: int, logprobs: Tensor) -> TokenLogprob:
        values, ids = logprobs.topk(min(self.job.logprobs or 0, len(logprobs)))
        piece = self._tokenizer.piece
        top = zip(ids.tolist(), values.tolist(), strict=True)
        alternatives = tuple(TokenLogprob(other, piece(other), value) for other, value in top)
        return TokenLogprob(token, piece(token), logprobs[token].item(), alternatives)
