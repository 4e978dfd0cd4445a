"""Translates one job into vLLM's sampling arguments, and vLLM's outputs into deltas.

Nothing here imports vLLM.
"""

from collections.abc import Mapping
from typing import Any

from deployments.engine.interfaces import Job, Tokenizer
from deployments.engine.reply import Reply, ending_ids
from deployments.engine.sampler import GREEDY_BELOW
from deployments.errors import EngineFailure, InvalidRequest
from deployments.protocol.messages import Delta, TokenLogprob

# The sizes of fixed tables in vLLM's GPU worker, which a longer list would end.
_MOST_BIASES = 1024
_MOST_BANNED_ENDINGS = 120  # of 128: vLLM adds the checkpoint's own


def sampling_arguments(job: Job, tokenizer: Tokenizer, vocab_size: int) -> dict[str, Any]:
    sampling, resumed = job.sampling, len(job.resume_ids)
    endings = sorted(token for token in ending_ids(job, tokenizer) if token < vocab_size)
    if len(sampling.logit_bias) > _MOST_BIASES:
        message = f"logit_bias may have at most {_MOST_BIASES} entries on this model"
        raise InvalidRequest(message, "logit_bias")
    if job.min_tokens and len(endings) > _MOST_BANNED_ENDINGS:
        message = f"with min_tokens, at most {_MOST_BANNED_ENDINGS} tokens may end a reply"
        raise InvalidRequest(message, "stop_token_ids")
    return {
        # vLLM would raise a temperature this small to 0.01.
        "temperature": sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0.0,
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
        "min_tokens": max(0, min(job.min_tokens, job.max_tokens) - resumed),
        "ignore_eos": True,  # the job says which tokens end it
        "stop_token_ids": endings,
        "logprobs": job.logprobs,
        "prompt_logprobs": (job.logprobs or 0) if job.prompt_logprobs else None,
        "detokenize": False,
    }


def read_output(reply: Reply, output: Any) -> Delta:
    """The delta for one RequestOutput. Tokens past the reply's end are dropped.

    The reply's grammar follows vLLM's copy, which on an error would just end the reply.
    """
    completion, times = output.outputs[0], output.metrics
    for token, entries in zip(reply.job.prompt_ids, output.prompt_logprobs or (), strict=False):
        reply.prompt_logprobs.append(_logprob(reply, token, entries))
    for i, token in enumerate(completion.token_ids):
        entries = completion.logprobs[i] if completion.logprobs else None
        reply.push(token, _logprob(reply, token, entries) if entries else None)
    if output.finished and not reply.finish_reason:
        raise EngineFailure(f"vLLM ended the reply early ({completion.finish_reason})")
    return reply.take_delta(
        cached_tokens=output.num_cached_tokens or 0,
        compute_s=times.last_token_ts - times.scheduled_ts,
        decode_s=times.last_token_ts - times.first_token_ts,
    )


def _logprob(reply: Reply, token: int, entries: Mapping[int, Any] | None) -> TokenLogprob:
    """`entries` has the likeliest tokens and the chosen one; None for a prompt's first."""
    piece = reply.tokenizer.piece
    if entries is None:
        return TokenLogprob(token, piece(token), None)
    best = sorted(entries, key=lambda other: -entries[other].logprob)[: reply.job.logprobs or 0]
    top = tuple(TokenLogprob(other, piece(other), entries[other].logprob) for other in best)
    return TokenLogprob(token, piece(token), entries[token].logprob, top)


class FairPriorities:
    """Start-time fair queueing between clients, as vLLM's priorities: the lowest runs first."""

    def __init__(self, first: int = 0) -> None:
        self._started = first  # the highest priority that has had a token
        self._latest: dict[str, int] = {}  # by client

    def assign(self, client: str) -> int:
        self._latest[client] = max(self._latest.get(client, 0), self._started) + 1
        return self._latest[client]

    def record_start(self, priority: int) -> None:
        self._started = max(self._started, priority)
