"""Calls attention.c, which reads keys and values in place."""

from collections.abc import Iterable
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deployments.kernels.cpu.build import Kernels, ffi, pointer

FORMATS = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
"""The dtypes of keys and values that the kernel reads."""

_PROMPT_SPAN_TOKENS = 96  # fills a task of attention.c, whatever the number of heads
_DECODE_SPAN_TOKENS = 12  # more would leave too few tasks for the threads
_SHARED_PREFIX_TOKENS = 128  # decodes that share this many cells read them together


class Layout:
    """Which cells each row of a step reads: the `Spans` of abi.h."""

    def __init__(
        self,
        sequences: Iterable[tuple[int, NDArray[np.int64]]],
        horizons: NDArray[np.int64] | None = None,
    ) -> None:
        """For each sequence, in the order of the rows: its count of rows, and all its cells.

        `horizons` has the last position that each row sees, if that is not always its own.
        """
        counts, tables = zip(*sequences, strict=True)
        spans: list[range | list[int]] = []
        decodes: dict[int, list[int]] = {}  # their rows, by a cell of their prefix
        for count, cells, end in zip(counts, tables, accumulate(counts), strict=True):
            rows = range(end - count, end)
            if count < _DECODE_SPAN_TOKENS and len(cells) > _SHARED_PREFIX_TOKENS:
                decodes.setdefault(cells[_SHARED_PREFIX_TOKENS - 1], []).extend(rows)
            else:
                spans += reversed(_cut(rows, _PROMPT_SPAN_TOKENS))  # the longest tasks go first
        for sharing in decodes.values():
            spans += _cut(sharing, _DECODE_SPAN_TOKENS)

        lengths = np.array([len(cells) for cells in tables])
        row = np.array([row for span in spans for row in span], np.int64)
        sequence = np.repeat(np.arange(len(counts)), counts)[row]
        position = row + (lengths - np.cumsum(counts))[sequence]
        table = (lengths.cumsum() - lengths)[sequence]
        horizon = position if horizons is None else horizons[row]
        self._arrays = (  # `spans` holds only their addresses
            np.stack([row, position, horizon, table, lengths[sequence]], axis=1),
            np.cumsum([0, *map(len, spans)]),
            np.concatenate(tables, dtype=np.int64),
        )
        self.spans = (*(ffi.cast("void *", each.ctypes.data) for each in self._arrays), len(spans))

    def attend(
        self,
        kernels: Kernels,
        query: Tensor,  # [rows, heads, size]
        keys: Tensor,  # [cells, kv heads, size]
        values: Tensor,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        causal: bool = True,
    ) -> Tensor:
        (_, heads, size), kv_heads = query.shape, keys.shape[1]
        alike = (values.shape, values.stride()) == (keys.shape, keys.stride())
        if keys.shape[2] != size or keys.stride(2) != 1 or not alike or heads % kv_heads:
            raise ValueError("the layers differ in the layout of their heads")
        if keys.dtype not in FORMATS or values.dtype != keys.dtype:
            raise ValueError("expected keys and values of one float type")
        wide, sinks = query.float().contiguous(), None if sinks is None else sinks.float()
        out = torch.empty_like(wide)
        layer = ffi.new("Attention *", {"heads": heads, "kv_heads": kv_heads, "size": size})
        layer.scale, layer.sinks = scale or size**-0.5, pointer(sinks)
        layer.window, layer.softcap = window or 0, softcap or 0
        strides = heads * size, size, *keys.stride()[:2]
        tensors = map(pointer, (wide, keys, values, out))
        operands = self.spans, *tensors, *strides, getattr(kernels, FORMATS[keys.dtype]), causal
        kernels.attention(layer, ffi.new("Operands *", operands), torch.get_num_threads())
        return out.to(query.dtype)


def _cut(rows: range | list[int], most: int) -> list[range | list[int]]:
    return [rows[start : start + most] for start in range(0, len(rows), most)]
