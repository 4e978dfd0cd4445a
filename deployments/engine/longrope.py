"""LongRoPE, chosen by each sequence's length as in transformers.

A sequence of up to the model's original length takes the short factors. A longer one takes the
long factors, at all its positions.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from deployments.engine.interfaces import Chunk, Runner


class LongRopeRunner(Runner):
    """Keeps each sequence in one of two pools, and computes it anew when it changes sides."""

    rewinds = True

    def __init__(self, short: Runner, long: Runner, short_tokens: int, step_tokens: int) -> None:
        self.vocab_size = short.vocab_size
        self._short, self._long = short, long
        self._short_tokens, self._step_tokens = short_tokens, step_tokens
        self._tokens: defaultdict[int, list[int]] = defaultdict(list)  # by slot
        self._pools: defaultdict[int, Runner] = defaultdict(lambda: short)

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        for chunk in chunks:  # first, since only then is there sure to be room
            if chunk.start < len(self._tokens[chunk.slot]):
                del self._tokens[chunk.slot][chunk.start :]
                self._pools[chunk.slot].truncate(chunk.slot, chunk.start)
        for chunk in chunks:
            if chunk.start + len(chunk.tokens) > self._short_tokens:
                self._move(chunk, self._long)
            elif chunk.num_logits or not chunk.start:  # a long prompt's prefix may stay long
                self._move(chunk, self._short)
        logits: dict[int, Tensor] = {}
        for pool in (self._short, self._long):
            if members := [chunk for chunk in chunks if self._pools[chunk.slot] is pool]:
                parts = pool.forward(members).split([chunk.num_logits for chunk in members])
                logits.update(zip((chunk.slot for chunk in members), parts, strict=True))
        for chunk in chunks:
            self._tokens[chunk.slot] += chunk.tokens
        return torch.cat([logits[chunk.slot] for chunk in chunks])

    def fork(self, source: int, target: int, length: int) -> None:
        self._tokens[target] = self._tokens[source][:length]
        self._pools[target] = self._pools[source]
        self._pools[source].fork(source, target, length)

    def free(self, slot: int) -> None:
        self._tokens.pop(slot, None)
        self._pools.pop(slot, self._short).free(slot)

    def release(self) -> None:
        self._short.release()
        self._long.release()

    def _move(self, chunk: Chunk, pool: Runner) -> None:
        if self._pools[slot := chunk.slot] is pool:
            return
        self._pools[slot].free(slot)
        self._pools[slot], tokens = pool, self._tokens[slot]
        for start in range(0, len(tokens), self._step_tokens):
            own = tokens[start : start + self._step_tokens]
            pool.forward([Chunk(slot, start, own, 0, chunk.input)])
