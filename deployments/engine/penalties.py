"""Works out how a job's penalties, biases and `min_tokens` change a row of logits.

The result is a few arrays, which the sampler applies to all rows at once. What does not depend on
the reply is built once, so a large `logit_bias` costs no Python in a step.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from deployments.engine.interfaces import Job

Ids = NDArray[np.int64]
_NONE: Ids = np.empty(0, np.int64)
_BAN = -1e9  # finite, so that the token is still picked if a grammar allows no other


@dataclass(frozen=True, slots=True)
class Adjustment:
    repeated: Ids  # the repetition penalty scales these, once each however often they are listed
    shifted: Ids
    shifts: NDArray[np.float32]  # then added to those


class Penalties:
    def __init__(self, job: Job, ending_ids: Ids) -> None:
        self._job = job
        self._ending_ids = ending_ids
        bias = job.sampling.logit_bias
        self._biased = np.fromiter(bias, np.int64, len(bias))
        self._biases = np.fromiter(bias.values(), np.float32, len(bias))
        self._repeats = job.sampling.repetition_penalty != 1
        self._counts = bool(job.sampling.presence_penalty or job.sampling.frequency_penalty)
        self._prompt = np.unique(np.fromiter(job.prompt_ids, np.int64)) if self._repeats else _NONE
        self._reply = _NONE

    @classmethod
    def of(cls, job: Job, ending_ids: Ids) -> Self | None:
        """None if the job leaves the logits alone."""
        self = cls(job, ending_ids)
        wanted = self._repeats or self._counts or len(self._biased) or job.min_tokens
        return self if wanted else None

    def at(self, tokens: list[int], draft: list[int]) -> Adjustment:
        """For the token that follows the prompt and the reply so far, `tokens`, and the draft."""
        job, sampling = self._job, self._job.sampling
        new = tokens[len(job.prompt_ids) + len(self._reply) :]
        self._reply = np.concatenate([self._reply, np.array(new, np.int64)])
        reply = np.concatenate([self._reply, draft]) if draft else self._reply
        shifted, shifts = [self._biased], [self._biases]
        if self._counts:
            written, counts = np.unique(reply, return_counts=True)
            shifted.append(written)
            costs = sampling.presence_penalty + sampling.frequency_penalty * counts
            shifts.append(-costs.astype(np.float32))
        if len(reply) < job.min_tokens:
            shifted.append(self._ending_ids)
            shifts.append(np.full(len(self._ending_ids), _BAN, np.float32))
        repeated = np.concatenate([self._prompt, reply]) if self._repeats else _NONE
        return Adjustment(repeated, np.concatenate(shifted), np.concatenate(shifts))
