"""The KV cache and attention of the torch runners: one pool of token cells, shared by all slots.

A model sees a step as one flat run of tokens. It calls `Batch.attend` in each layer, which stores
the new keys and values and lets each token read its own sequence. Forks share cells, so a reused
prefix is never copied.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from deployments.engine.interfaces import Chunk
from deployments.kernels.cpu.attention import Layout
from deployments.kernels.cpu.build import load_kernels

Cells = NDArray[np.int64]
_NO_CELLS: Cells = np.empty(0, np.int64)
_PADDING_ALLOWANCE = 512  # cells: reading this many for nothing beats another attention call


class KvPool:
    def __init__(self, kv_tokens: int) -> None:
        self._users = np.zeros(kv_tokens, np.int32)
        self._cells: dict[int, Cells] = {}  # by slot: where each position is stored
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def used_tokens(self) -> int:
        return int(np.count_nonzero(self._users))

    @property
    def nbytes(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in self._layers.values())

    def layer(self, index: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's [cells, kv heads, head size] tensors, shaped after the first keys it stores."""
        if index not in self._layers:
            keys, values = (x.new_empty(len(self._users), *x.shape[1:]) for x in (key, value))
            self._layers[index] = keys, values
        return self._layers[index]

    def truncate(self, slot: int, length: int) -> None:
        cells = self._cells.get(slot, _NO_CELLS)
        self._users[cells[length:]] -= 1
        self._cells[slot] = cells[:length]

    def fork(self, source: int, target: int, length: int) -> None:
        self._cells[target] = self._cells[source][:length]
        self._users[self._cells[target]] += 1

    def write(self, chunks: Sequence[Chunk]) -> list[Cells]:
        """Make room for the chunks, and return all the cells of each one's sequence."""
        for chunk in chunks:
            self.truncate(chunk.slot, chunk.start)
        # Lowest first: a CPU commits memory only for cells that have been touched.
        free = np.flatnonzero(self._users == 0)
        if len(free) < sum(len(chunk.tokens) for chunk in chunks):
            raise MemoryError("the KV pool is full")
        for chunk in chunks:
            new, free = free[: len(chunk.tokens)], free[len(chunk.tokens) :]
            self._users[new] = 1
            self._cells[chunk.slot] = np.concatenate([self._cells[chunk.slot], new])
        return [self._cells[chunk.slot] for chunk in chunks]


@dataclass
class _Group:
    """Sequences that attend in one call: a prefill chunk, or decodes of similar lengths."""

    rows: Tensor  # [sequences * queries], into the flat batch
    positions: Tensor  # [sequences, queries]
    cells: Tensor  # [sequences * length], padded with a cell that is known to hold numbers
    _masks: dict[tuple[int | None, torch.device], Tensor] = field(default_factory=dict)

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        count, queries = self.positions.shape
        kv_heads, cells = keys.shape[1], self.cells.to(keys.device)
        repeats = query.shape[1] // kv_heads  # heads that share a key, which is never copied
        keys, values = (
            x.index_select(0, cells).unflatten(0, (count, -1)).transpose(1, 2)
            for x in (keys, values)
        )  # [sequences, kv heads, length, size]
        mask = self._mask(window, keys)
        query = query.unflatten(1, (kv_heads, repeats))
        if queries == 1:  # the repeats stand in as queries
            out = scaled_dot_product_attention(query, keys, values, mask, scale=scale)
            return out.flatten(1, 2)
        # One sequence: its kv heads stand in as the batch.
        keys, values = (x.transpose(0, 1).expand(-1, repeats, -1, -1) for x in (keys, values))
        query = query.permute(1, 2, 0, 3)
        out = scaled_dot_product_attention(query, keys, values, mask, scale=scale)
        return out.permute(2, 0, 1, 3).flatten(1, 2)

    def _mask(self, window: int | None, keys: Tensor) -> Tensor:
        """[sequences, 1, queries, length], to add to the scores."""
        if (key := (window, keys.device)) not in self._masks:
            positions = self.positions.to(keys.device)[:, None, :, None]
            age = positions - torch.arange(keys.shape[2], device=keys.device)
            hidden = (age < 0) | (age >= window) if window else age < 0
            self._masks[key] = keys.new_zeros(age.shape).masked_fill_(hidden, -torch.inf)
        return self._masks[key]


class Batch:
    """One step's chunks, laid end to end."""

    def __init__(self, pool: KvPool, chunks: Sequence[Chunk], device: torch.device) -> None:
        self.pool = pool
        self._device = device
        tables = pool.write(chunks)
        ends = np.cumsum([len(chunk.tokens) for chunk in chunks])
        spans = [np.arange(chunk.start, chunk.start + len(chunk.tokens)) for chunk in chunks]
        wanted = [np.arange(end - c.num_logits, end) for c, end in zip(chunks, ends, strict=True)]

        self.token_ids = self._tensor([np.asarray(chunk.tokens) for chunk in chunks])  # [tokens]
        self.positions = self._tensor(spans)  # [tokens]
        self.logit_rows = self._tensor(wanted)  # the tokens whose logits are wanted
        self.new_cells = self._tensor([t[c.start :] for c, t in zip(chunks, tables, strict=True)])
        self._sequences = [
            (int(end) - len(chunk.tokens), chunk, cells)
            for chunk, end, cells in zip(chunks, ends, tables, strict=True)
        ]

    def attend(
        self,
        layer: int,
        query: Tensor,  # [tokens, heads, head size]
        key: Tensor,  # [tokens, kv heads, head size]
        value: Tensor,  # [tokens, kv heads, value size]
        scale: float | None = None,
        window: int | None = None,
    ) -> Tensor:  # [tokens, heads, value size]
        keys, values = self.pool.layer(layer, key, value)
        new_cells = self.new_cells.to(key.device)  # a model may be spread over several GPUs
        keys.index_copy_(0, new_cells, key)
        values.index_copy_(0, new_cells, value)
        suits_kernel = all(x.is_cpu and x.dtype is torch.float32 for x in (query, key, value))
        if suits_kernel and key.shape == value.shape and (kernels := load_kernels()):
            return self.layout.attend(kernels, query, keys, values, scale, window)
        if len(self._groups) == 1:
            return self._groups[0].attend(query, keys, values, scale, window)
        out = query.new_empty(*query.shape[:2], value.shape[2])
        for group in self._groups:
            rows = group.rows.to(key.device)
            part = group.attend(query.index_select(0, rows), keys, values, scale, window)
            out.index_copy_(0, rows, part)
        return out

    @cached_property
    def layout(self) -> Layout:
        """For the CPU kernels."""
        return Layout(((len(c.tokens), cells) for _, c, cells in self._sequences), causal=True)

    @cached_property
    def _groups(self) -> list[_Group]:
        members = group_by_length([chunk for _, chunk, _ in self._sequences])
        return [self._group([self._sequences[i] for i in indexes]) for indexes in members]

    def _group(self, sequences: list[tuple[int, Chunk, Cells]]) -> _Group:
        padded = np.empty((len(sequences), max(len(cells) for *_, cells in sequences)), np.int64)
        for line, (*_, cells) in zip(padded, sequences, strict=True):
            line[: len(cells)], line[len(cells) :] = cells, cells[0]
        rows = self._tensor([row + np.arange(len(chunk.tokens)) for row, chunk, _ in sequences])
        positions = self.positions[rows].view(len(sequences), -1)
        return _Group(rows, positions, self._tensor([padded.ravel()]))

    def _tensor(self, parts: Sequence[Cells]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts)).to(self._device)


def group_by_length(chunks: Sequence[Chunk]) -> list[list[int]]:
    """Indexes of the chunks that attend together, so that one long sequence pads no short ones."""
    groups = [[i] for i, chunk in enumerate(chunks) if len(chunk.tokens) > 1]
    decodes = [(chunk.start + 1, i) for i, chunk in enumerate(chunks) if len(chunk.tokens) == 1]
    longest = allowance = 0
    for length, i in sorted(decodes, reverse=True):
        allowance += length // 4 - (longest - length)
        if not longest or allowance < 0:
            groups.append([])
            longest, allowance = length, _PADDING_ALLOWANCE
        groups[-1].append(i)
    return [sorted(group) for group in groups]


class PagedRunner:
    """A Runner over any function from a Batch to the logits of its `logit_rows`."""

    rewinds = True

    def __init__(
        self,
        model: Callable[[Batch], Tensor],
        vocab_size: int,
        kv_tokens: int,
        device: torch.device | str,
    ) -> None:
        self.vocab_size = vocab_size
        self.pool = KvPool(kv_tokens)
        self._model = model
        self._device = torch.device(device)

    @torch.inference_mode()
    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        return self._model(Batch(self.pool, chunks, self._device)).float()

    def fork(self, source: int, target: int, length: int) -> None:
        self.pool.fork(source, target, length)

    def free(self, slot: int) -> None:
        self.pool.truncate(slot, 0)
