"""Translates one job into vLLM's sampling arguments, and vLLM's outputs into deltas.

A reply ends by the same rules as on the batching engine. Nothing here imports vLLM.
"""

from collections.abc import Mapping
from typing import Any

from deployments.engine.detokenizer import Detokenizer
from deployments.engine.grammar import Grammar
from deployments.engine.interfaces import Job, Tokenizer
from deployments.errors import EngineFailure
from deployments.protocol import Delta, FinishReason, TokenLogprob

_GREEDY_BELOW = 1e-5  # vLLM would raise a temperature this small to 0.01


def sampling_arguments(job: Job, tokenizer: Tokenizer, vocab_size: int) -> dict[str, Any]:
    sampling, resumed = job.sampling, len(job.resume_ids)
    return {
        "temperature": sampling.temperature if sampling.temperature >= _GREEDY_BELOW else 0.0,
        "top_k": min(sampling.top_k, vocab_size),
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "logit_bias": dict(sampling.logit_bias) or None,
        # To vLLM, -1 is no seed. A resumed reply must not repeat the draws of its start.
        "seed": None if sampling.seed is None else (sampling.seed + resumed) % 2**63,
        "max_tokens": max(1, job.max_tokens - resumed),  # vLLM cannot only read a prompt
        "ignore_eos": True,  # the job says which tokens end it
        "stop_token_ids": sorted(_ending_ids(job, tokenizer)),
        "logprobs": job.logprobs,
        "prompt_logprobs": (job.logprobs or 0) if job.prompt_logprobs else None,
        "detokenize": False,
    }


def _ending_ids(job: Job, tokenizer: Tokenizer) -> frozenset[int]:
    # A grammar that may go on, such as a number's, can end only by the tokenizer's own token.
    return job.eos_ids | tokenizer.eos_ids if job.grammar else job.eos_ids


class VllmReply:
    def __init__(self, job: Job, tokenizer: Tokenizer, grammar: Grammar | None) -> None:
        """`grammar` follows vLLM's copy, which on an error would just end the reply."""
        self._job = job
        self._tokenizer = tokenizer
        self._grammar = grammar
        self._ending_ids = _ending_ids(job, tokenizer)
        self._length = len(job.resume_ids)
        self._detokenizer = Detokenizer(tokenizer.decode, job.prompt_ids, job.stop)
        for token in job.resume_ids:
            self._detokenizer.push(token)

    def read(self, output: Any) -> Delta:
        """The delta for one RequestOutput. Tokens past the reply's end are dropped."""
        job, completion = self._job, output.outputs[0]
        text, tokens, ended = "", [], False
        for token in completion.token_ids[: job.max_tokens - self._length]:
            tokens.append(token)
            ended = token in self._ending_ids
            text += "" if ended else self._detokenizer.push(token)
            if self._grammar:
                self._grammar.accept(token)
                ended = ended or self._grammar.complete
            if ended or self._detokenizer.stopped:
                break
        self._length += len(tokens)

        reason: FinishReason | None = None
        if ended or self._detokenizer.stopped or self._length == job.max_tokens:
            text += self._detokenizer.flush()
            reason = "stop" if ended or self._detokenizer.stopped else "length"
        elif output.finished:
            raise EngineFailure(f"vLLM ended the reply early ({completion.finish_reason})")
        written = [token for token in tokens if token not in self._ending_ids]
        times = output.metrics
        return Delta(
            text=text,
            token_ids=tuple(tokens),
            logprobs=tuple(map(self._logprob, written, completion.logprobs or ())),
            prompt_logprobs=tuple(map(self._logprob, job.prompt_ids, output.prompt_logprobs or ())),
            prompt_tokens=len(job.prompt_ids),
            cached_tokens=min(output.num_cached_tokens or 0, len(job.prompt_ids)),
            completion_tokens=self._length,
            finish_reason=reason,
            compute_s=times.last_token_ts - times.scheduled_ts,
            decode_s=times.last_token_ts - times.first_token_ts,
        )

    def _logprob(self, token: int, entries: Mapping[int, Any] | None) -> TokenLogprob:
        """`entries` has the likeliest tokens and the chosen one; None for a prompt's first."""
        piece = self._tokenizer.piece
        if entries is None:
            return TokenLogprob(token, piece(token), None)
        best = sorted(entries, key=lambda other: -entries[other].logprob)[: self._job.logprobs or 0]
        top = tuple(TokenLogprob(other, piece(other), entries[other].logprob) for other in best)
        return TokenLogprob(token, piece(token), entries[token].logprob, top)
