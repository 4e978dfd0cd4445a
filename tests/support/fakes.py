"""A model with no weights, for tests of the engine's logic."""

import zlib

import torch


class ByteTokenizer:
    """Token n is byte n; 256 ends a reply."""

    eos_ids = frozenset({256})

    def decode(self, ids):
        return bytes(token for token in ids if token < 256).decode(errors="replace")

    def piece(self, token):
        return bytes([token]) if token < 256 else b"<eos>"


class LedgerRunner:
    """Holds the engine to the Runner contract. `predict(tokens)` gives each row of logits."""

    vocab_size = 257

    def __init__(self, predict, kv_tokens, rewinds=True):
        self.predict = predict
        self.kv_tokens = kv_tokens
        self.rewinds = rewinds
        self.slots = {}
        self.steps = []

    def forward(self, chunks):
        assert len({chunk.slot for chunk in chunks}) == len(chunks)
        self.steps.append(chunks)
        rows = [torch.empty(0, self.vocab_size)]
        for chunk in chunks:
            held = self.slots.get(chunk.slot, [])
            assert chunk.start <= len(held)
            assert self.rewinds or chunk.start in (0, len(held))
            held = self.slots[chunk.slot] = held[: chunk.start] + list(chunk.tokens)
            ends = range(len(held) - chunk.num_logits + 1, len(held) + 1)
            rows += [self.predict(held[:end])[None] for end in ends]
        assert sum(map(len, self.slots.values())) <= self.kv_tokens
        return torch.cat(rows)

    def fork(self, source, target, length):
        assert self.rewinds
        assert target not in self.slots
        assert length <= len(self.slots[source])
        self.slots[target] = self.slots[source][:length]

    def free(self, slot):
        self.slots.pop(slot, None)


def certain(token):
    return torch.zeros(257).index_fill_(0, torch.tensor(token), 50)


def hashed(tokens):
    """One of four letters, depending on every token so far: any wrong history shows."""
    return certain(97 + zlib.crc32(bytes(tokens)) % 4)
