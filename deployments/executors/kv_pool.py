"""The KV cache of the torch runners: one pool of one-token cells, shared by all slots.

This is paged attention with a page size of one. Each slot has a cell table, which says where each
of its positions is stored. Cells are reference-counted, so a fork shares its prefix.

In memory a layer is [kv heads, cells, head size] on every device, so a head's reads are in order.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from deployments.engine.interfaces import Chunk

Cells = NDArray[np.int64]
_NO_CELLS: Cells = np.empty(0, np.int64)


def new_layer(cells: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Room for keys and values like these, which are [tokens, kv heads, size]."""
    keys, values = (x.new_empty(x.shape[1], cells, x.shape[2]) for x in (key, value))
    return keys.transpose(0, 1), values.transpose(0, 1)


class KvPool:
    def __init__(self, kv_tokens: int) -> None:
        self.kv_tokens = kv_tokens
        self.release()

    def release(self) -> None:
        """Empty every slot and drop the tensors. The next step allocates them again."""
        self._users = np.zeros(self.kv_tokens, np.int32)
        # A stack, so that used cells are reused first: a CPU commits only memory that is touched.
        self._free: Cells = np.arange(self.kv_tokens, dtype=np.int64)[::-1].copy()
        self._free_count = self.kv_tokens
        self._tables: dict[int, Cells] = {}  # by slot, with room to grow
        self._lengths: dict[int, int] = {}
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def used_tokens(self) -> int:
        return self.kv_tokens - self._free_count

    @property
    def nbytes(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in self._layers.values())

    def layer(self, index: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's [cells, kv heads, head size] tensors, shaped after the first keys it stores."""
        if index not in self._layers:
            self._layers[index] = new_layer(self.kv_tokens, key, value)
        return self._layers[index]

    def stored(self, index: int) -> tuple[Tensor, Tensor]:
        """The same for a layer that has been written."""
        return self._layers[index]

    def cells(self, slot: int) -> Cells:
        """The slot's cell table. It is a view, valid until the slot is next written."""
        return self._tables.get(slot, _NO_CELLS)[: self._lengths.get(slot, 0)]

    def truncate(self, slot: int, length: int) -> None:
        dropped = self.cells(slot)[length:]
        if not len(dropped):
            return
        self._users[dropped] -= 1
        freed = dropped[self._users[dropped] == 0]
        self._free[self._free_count : self._free_count + len(freed)] = freed[::-1]
        self._free_count += len(freed)
        self._lengths[slot] = length
        if not length:
            del self._tables[slot], self._lengths[slot]

    def fork(self, source: int, target: int, length: int) -> None:
        shared = self.cells(source)[:length]
        self._users[shared] += 1
        self._append(target, shared)

    def write(self, chunks: Sequence[Chunk]) -> list[Cells]:
        """Make room for the chunks, and return the cell table of each one's sequence."""
        for chunk in chunks:
            self.truncate(chunk.slot, chunk.start)
        count = sum(len(chunk.tokens) for chunk in chunks)
        if count > self._free_count:
            raise MemoryError("the KV pool is full")
        self._free_count -= count
        new = self._free[self._free_count : self._free_count + count][::-1]
        self._users[new] = 1
        for chunk in chunks:
            self._append(chunk.slot, new[: len(chunk.tokens)])
            new = new[len(chunk.tokens) :]
        return [self.cells(chunk.slot) for chunk in chunks]

    def _append(self, slot: int, cells: Cells) -> None:
        table, start = self._tables.get(slot, _NO_CELLS), self._lengths.get(slot, 0)
        end = start + len(cells)
        if end > len(table):
            table = self._tables[slot] = np.pad(table[:start], (0, 2 * end - start))
        table[start:end] = cells
        self._lengths[slot] = end
