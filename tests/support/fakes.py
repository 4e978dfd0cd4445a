"""A model with no weights, for tests of the engine's logic."""

import itertools
import zlib

import torch

from deployments.engine.interfaces import Runner
from tests.support.byte_tokenizer import ByteTokenizer

__all__ = ["ByteTokenizer", "LedgerRunner", "certain", "hashed"]


class LedgerRunner(Runner):
    """Holds the engine to the Runner contract. `predict(tokens)` gives each row of logits."""

    vocab_size = 257
    shares_cells = snapshots = False

    def __init__(self, predict, kv_tokens, rewinds=True, **traits):
        vars(self).update(traits)
        self.predict = predict
        self.kv_tokens = kv_tokens
        self.rewinds = rewinds
        self.slots = {}
        self.cells = {}  # by slot: a number for the memory of each token
        self.steps = []
        self._new_cells = itertools.count()

    @property
    def used_tokens(self):
        return len(set().union(*self.cells.values()))

    @property
    def computed_tokens(self):
        return sum(len(chunk.tokens) for step in self.steps for chunk in step)

    def forward(self, chunks):
        assert len({chunk.slot for chunk in chunks}) == len(chunks)
        self.steps.append(chunks)
        picks = next((chunk.picks.tolist() for chunk in chunks if chunk.picks is not None), None)
        rows = [torch.empty(0, self.vocab_size)]
        for chunk in chunks:
            held = self.slots.get(chunk.slot, [])
            assert chunk.start <= len(held)
            assert self.rewinds or chunk.start in (0, len(held))
            tokens = [token if token >= 0 else picks[~token] for token in chunk.tokens]
            held = self.slots[chunk.slot] = held[: chunk.start] + tokens
            new = itertools.islice(self._new_cells, len(chunk.tokens))
            self.cells[chunk.slot] = [*self.cells.get(chunk.slot, [])[: chunk.start], *new]
            ends = range(len(held) - chunk.num_logits + 1, len(held) + 1)
            rows += [self.predict(held[:end])[None] for end in ends]
        assert self.used_tokens <= self.kv_tokens
        return torch.cat(rows)

    def fork(self, source, target, length):
        assert self.rewinds or (self.snapshots and length == len(self.slots[source]))
        assert target not in self.slots
        assert length <= len(self.slots[source])
        self.slots[target] = self.slots[source][:length]
        cells = self.cells[source] if self.shares_cells else self._new_cells
        self.cells[target] = list(itertools.islice(cells, length))

    def truncate(self, slot, length):
        assert self.rewinds
        del self.slots[slot][length:], self.cells[slot][length:]

    def free(self, slot):
        self.slots.pop(slot, None)
        self.cells.pop(slot, None)


def certain(token):
    return torch.zeros(257).index_fill_(0, torch.tensor(token), 50)


def hashed(tokens):
    """One of four letters, depending on every token so far: any wrong history shows."""
    return certain(97 + zlib.crc32(bytes(tokens)) % 4)
