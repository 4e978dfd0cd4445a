"""Turns a job's tokens into deltas, and decides when its reply ends. Every engine uses this.

A reply ends with `stop` on an ending token, a stop string or a complete grammar, and otherwise
with `length` at `max_tokens`. The engine keeps ending tokens out of the first `min_tokens`.
"""

from functools import partial

from deployments.engine.detokenizer import Detokenizer
from deployments.engine.grammar import Grammar
from deployments.engine.interfaces import Job, Tokenizer
from deployments.protocol.messages import Delta, FinishReason, TokenLogprob


def ending_ids(job: Job, tokenizer: Tokenizer) -> frozenset[int]:
    # A grammar that may go on, such as a number's, can end only by the tokenizer's own token.
    return job.eos_ids | job.stop_ids | (tokenizer.eos_ids if job.grammar else frozenset())


class Reply:
    def __init__(self, job: Job, tokenizer: Tokenizer, grammar: Grammar | None) -> None:
        """Replays the job's `resume_ids`, which can take a while."""
        self.job = job
        self.tokenizer = tokenizer
        self.grammar = grammar
        self.ending_ids = ending_ids(job, tokenizer)
        self.length = 0
        self.finish_reason: FinishReason | None = None if job.max_tokens else "length"
        self.prompt_logprobs: list[TokenLogprob] = []  # for the next delta
        self._stop_reason: str | int | None = None
        decode = partial(tokenizer.decode, shown=job.shown_ids) if job.shown_ids else None
        self._detokenizer = Detokenizer(
            decode or tokenizer.decode, job.prompt_ids, job.stop, job.include_stop_text
        )
        self._text = ""
        self._token_ids: list[int] = []
        self._logprobs: list[TokenLogprob] = []
        for token in job.resume_ids:
            self.push(token)
        self._text, self._token_ids = "", []

    def push(self, token: int, logprob: TokenLogprob | None = None) -> None:
        """Add a token, unless the reply has ended. Raises if the grammar cannot take it."""
        if self.finish_reason:
            return
        job, detokenizer = self.job, self._detokenizer
        self.length += 1
        self._token_ids.append(token)
        may_stop = self.length > job.min_tokens
        ended = token in self.ending_ids
        if not ended or (job.include_stop_text and token in job.stop_ids):
            self._text += detokenizer.push(token, may_stop)
            if logprob:
                self._logprobs.append(logprob)
        if self.grammar:
            self.grammar.accept(token)
            ended = ended or self.grammar.complete
        if ended or detokenizer.stopped or self.length == job.max_tokens:
            self._text += detokenizer.flush(may_stop)
            self.finish_reason = "stop" if ended or detokenizer.stopped else "length"
            self._stop_reason = token if token in job.stop_ids else detokenizer.stopped

    def take_delta(self, cached_tokens: int, compute_s: float, decode_s: float) -> Delta:
        """All that has been added since the last delta."""
        prompt_tokens = len(self.job.prompt_ids)
        delta = Delta(
            text=self._text,
            token_ids=tuple(self._token_ids),
            logprobs=tuple(self._logprobs),
            prompt_logprobs=tuple(self.prompt_logprobs),
            prompt_tokens=prompt_tokens,
            cached_tokens=min(cached_tokens, prompt_tokens),
            completion_tokens=self.length,
            finish_reason=self.finish_reason,
            compute_s=compute_s,
            decode_s=decode_s,
            stop_reason=self._stop_reason,
        )
        self._text, self._token_ids, self._logprobs, self.prompt_logprobs = "", [], [], []
        return delta
