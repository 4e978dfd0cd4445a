"""LongRoPE on llama.cpp, chosen by each sequence's length as in transformers.

A sequence of up to the model's original length takes the short factors. A longer one takes the
long factors, at all its positions. llama.cpp instead takes the long ones throughout if its context,
which is our whole pool, is over the original length. So that length is overridden with the pool's
size: a pool then has the short factors, and a slightly larger pool has the long ones.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from deployments.engine.interfaces import Chunk, Runner
from deployments.files.gguf_types import LONG_FACTORS, ORIGINAL_LENGTH, longrope_length
from deployments.files.sources import Source
from deployments.files.tensor_headers import read_header

_MOST_HEADER_BYTES = 32 * 2**20  # twice that of a vocabulary of 262,144 tokens


def read_longrope(paths: Sequence[Path], pool_tokens: int) -> tuple[int | None, dict[str, int]]:
    """The original length if the model has LongRoPE, and the metadata to override."""
    if not any(map(_names_long_factors, paths)):
        return None, {}
    headers = [read_header(Source(path.parent), path.name) for path in paths]
    metadata = headers[0].metadata
    length = longrope_length(metadata, [name for header in headers for name in header.tensors])
    key = f"{metadata['general.architecture']}.{ORIGINAL_LENGTH}"
    return length, {key: pool_tokens} if length else {}


def _names_long_factors(path: Path) -> bool:
    """Parsing a header, with its vocabulary, would slow the start of every other model."""
    with path.open("rb") as file:
        return LONG_FACTORS.encode() in file.read(_MOST_HEADER_BYTES)


class Pool(Runner, Protocol):
    def truncate(self, slot: int, length: int) -> None: ...


class LongRopeRunner:
    """Keeps each sequence in one of two pools, and computes it anew when it changes sides."""

    rewinds = True

    def __init__(self, short: Pool, long: Pool, short_tokens: int, step_tokens: int) -> None:
        self.vocab_size = short.vocab_size
        self._short, self._long = short, long
        self._short_tokens, self._step_tokens = short_tokens, step_tokens
        self._tokens: defaultdict[int, list[int]] = defaultdict(list)  # by slot
        self._pools: defaultdict[int, Pool] = defaultdict(lambda: short)

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        for chunk in chunks:  # first, since only then is there sure to be room
            if chunk.start < len(self._tokens[chunk.slot]):
                del self._tokens[chunk.slot][chunk.start :]
                self._pools[chunk.slot].truncate(chunk.slot, chunk.start)
        for chunk in chunks:
            if chunk.start + len(chunk.tokens) > self._short_tokens:
                self._move(chunk.slot, self._long)
            elif chunk.num_logits or not chunk.start:  # a long prompt's prefix may stay long
                self._move(chunk.slot, self._short)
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

    def _move(self, slot: int, pool: Pool) -> None:
        if self._pools[slot] is pool:
            return
        self._pools[slot].free(slot)
        self._pools[slot], tokens = pool, self._tokens[slot]
        for start in range(0, len(tokens), self._step_tokens):
            pool.forward([Chunk(slot, start, tokens[start : start + self._step_tokens], 0)])
