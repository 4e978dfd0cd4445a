"""An adapter in the form that kernels/cpu/low_rank.c reads.

It is packed in numpy. torch would start a second team of threads beside the engine's.
"""

import mmap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deployments.adapters.lora import Lora
from deployments.executors.low_rank import AdapterWeights, Segment, torch_factors
from deployments.files.float_tensors import Floats
from deployments.kernels.cpu.build import Kernels, ffi
from deployments.models.description import Matrix


@dataclass(eq=False)
class PackedAdapter(AdapterWeights):
    table: Any  # a LowRank for each matrix of the blocks, by its index
    outputs: NDArray[np.int64]  # of the same, in whole panels; 0 where it has no update
    memory: mmap.mmap  # which goes back to the system with it


class AdapterPacker:
    def __init__(self, kernels: Kernels, indexes: Mapping[Matrix, int], dtype: torch.dtype) -> None:
        """`indexes` has the matrices of the blocks. Any other is left to torch."""
        self._kernels, self._indexes, self._dtype = kernels, indexes, dtype
        self._columns, self._group = kernels.panel_columns, kernels.RANK_GROUP

    def size_bytes(self, lora: Lora) -> int:
        width = self._width(lora)
        return sum(
            sum(self._sizes(m, rank)) * (width if m in self._indexes else 4)
            for m, rank in lora.ranks()
        )

    def pack(self, lora: Lora) -> PackedAdapter:
        width, columns, group = self._width(lora), self._columns, self._group
        format = self._kernels.F32 if width == 4 else self._kernels.BF16
        # Laid out in the order of use. What is left to torch takes no pages here.
        own = {self._indexes[m]: self._sizes(m, r) for m, r in lora.ranks() if m in self._indexes}
        sizes = [sum(own[index]) for index in sorted(own)]
        starts = dict(zip(sorted(own), accumulate(sizes, initial=0), strict=False))
        next_sizes = dict(zip(sorted(own), sizes[1:], strict=False))
        memory = mmap.mmap(-1, max(1, sum(sizes)) * width, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):  # a kernel without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
        numbers = np.frombuffer(memory, np.float32 if width == 4 else np.uint16)
        address = ffi.cast("char *", numbers.ctypes.data)
        table, outputs = ffi.new("LowRank[]", len(self._indexes)), np.zeros(len(self._indexes), int)
        others = []
        for each in lora.factors():
            if (index := self._indexes.get(each.matrix)) is None:
                others.append(each)
                continue
            a, b = _padded(each.a, group, columns), _padded(each.b, columns, group)
            start, middle, end = accumulate((starts[index], a.size, b.size))
            lines = a.reshape(len(a) // group, group, -1, columns).swapaxes(1, 2)
            _write_lines(lines, numbers[start:middle])
            _write_lines(b.reshape(-1, columns, len(a)).swapaxes(1, 2), numbers[middle:end])
            following = address + end * width, next_sizes.get(index, 0) * width
            table[index] = address + start * width, len(a), each.scale, format, *following
            outputs[index] = len(b)
        return PackedAdapter(torch_factors(others, torch.float32, "cpu"), table, outputs, memory)

    def _width(self, lora: Lora) -> int:
        return 2 if self._dtype is torch.bfloat16 or lora.is_bfloat16 else 4

    def _sizes(self, matrix: Matrix, rank: int) -> tuple[int, int]:
        """The numbers in A and in B."""
        rank += -rank % self._group
        inputs, outputs = (n + -n % self._columns for n in (matrix.inputs, matrix.outputs))
        return rank * inputs, rank * outputs


def step_fields(segments: Sequence[Segment], rows: int, wanted: Tensor) -> dict[str, Tensor]:
    """The adapters' tensors of a `Step`."""
    tables = np.zeros(rows, np.int64)
    adapters = {each.adapter for each in segments if isinstance(each.adapter, PackedAdapter)}
    for own, adapter in segments:
        assert isinstance(adapter, PackedAdapter)
        tables[own] = int(ffi.cast("intptr_t", adapter.table))
    outputs = np.maximum.reduce([each.outputs for each in adapters])
    return {
        "adapters": torch.from_numpy(tables),
        "wanted_adapters": torch.from_numpy(tables[wanted.numpy()]),
        "updated": torch.from_numpy(outputs > 0),
        "updates": torch.empty(rows, int(outputs.max())),
    }


def _padded(values: Floats, rows: int, columns: int) -> Floats:
    """To multiples of these."""
    padding = (0, -len(values) % rows), (0, -values.shape[1] % columns)
    return np.pad(values, padding) if padding[0][1] or padding[1][1] else values


def _write_lines(lines: Floats, to: NDArray[Any]) -> None:
    """In bfloat16, rounded to the nearest even, a line's two halves take turns."""
    if to.dtype == np.float32:
        to.reshape(lines.shape)[...] = lines
        return
    bits = np.ascontiguousarray(lines).view(np.uint32).reshape(-1, 2, lines.shape[-1] // 2)
    bits = bits + 0x7FFF + (bits >> 16 & 1)
    to.view(np.uint32)[...] = (bits[:, 0] >> 16 | bits[:, 1] & 0xFFFF0000).ravel()
