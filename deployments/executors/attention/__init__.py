"""Attention over the KV pool: one interface, with `plain`, `cpu` and `triton` implementations.

An implementation is constructed once for each step, which plans the batch. Its `attend` then runs
in every layer. Layers may differ in their options and in the number and size of their heads.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from deployments.executors.kv_pool import Cells


class BatchSequence(NamedTuple):
    """One chunk of a step."""

    slot: int
    start: int  # the position of its first token
    rows: slice  # its tokens, in the flat batch
    cells: Cells  # the cell table of the whole sequence, this chunk included
    both_ways: tuple[range, ...] = ()  # positions in this chunk that all see each other

    @property
    def num_tokens(self) -> int:
        return len(self.cells) - self.start

    def horizons(self) -> Cells:
        """The last position that each token sees, in causal attention."""
        last = np.arange(self.start, len(self.cells))
        for run in self.both_ways:
            last[run.start - self.start : run.stop - self.start] = run[-1]
        return last


@dataclass(frozen=True)
class AttentionOptions:
    """How one layer's attention differs from plain causal attention."""

    scale: float | None = None  # None is 1 / sqrt(head size)
    window: int | None = None  # a sliding window, which counts the token itself
    chunk: int | None = None  # a token sees only its own block of this many positions
    softcap: float | None = None  # scores become softcap * tanh(score / softcap)
    sinks: Tensor | None = None  # [heads]: a logit that joins each softmax and has no value
    causal: bool = True  # if not, the sequences are whole, and a window has two sides
    bias: Tensor | None = None  # [heads, 2 × reach]: added to scores, by the key's distance


class Attention(Protocol):
    def attend(
        self,
        query: Tensor,  # [tokens, heads, head size]
        keys: Tensor,  # [cells, kv heads, head size], which hold this step's keys already
        values: Tensor,  # [cells, kv heads, value size]
        options: AttentionOptions,
    ) -> Tensor:  # [tokens, heads, value size]
        ...
