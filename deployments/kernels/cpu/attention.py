"""Calls attention.c, which reads keys and values in place."""

import ctypes
from collections.abc import Iterable
from ctypes import c_float, c_int64, c_void_p

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_SPAN_TOKENS = 32  # fills the widest vectors, whatever the number of heads


class _Attention(ctypes.Structure):
    _fields_ = (
        ("layout", c_void_p * 2),
        ("counts", c_int64 * 4),
        ("inputs", c_void_p * 3),
        ("strides", c_int64 * 2),
        ("out", c_void_p),
        ("window", c_int64),
        ("scale", c_float),
    )


class Layout:
    """Which cells each row of a step reads: the `Span`s of kernels.h, and their tables."""

    def __init__(self, sequences: Iterable[tuple[int, NDArray[np.int64]]], causal: bool) -> None:
        """For each sequence, in the order of the rows: its count of rows, and all its cells."""
        spans, tables, row, table = [], [], 0, 0
        for count, cells in sequences:
            start, length = len(cells) - count, 0 if causal else len(cells)
            for first in range(0, count, _SPAN_TOKENS):
                tokens = min(_SPAN_TOKENS, count - first)
                spans.append((row + first, tokens, table, start + first, length))
            tables.append(cells)
            row, table = row + count, table + len(cells)
        self.spans, self.cells = np.array(spans, np.int64), np.concatenate(tables)

    def attend(
        self,
        kernels: ctypes.CDLL,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        (_, heads, size), kv_heads = query.shape, keys.shape[1]
        if keys.shape[2] != size or values.shape != keys.shape or heads % kv_heads:
            raise ValueError("the layers differ in the layout of their heads")
        query, out = query.contiguous(), query.new_empty(query.shape)
        attention = _Attention(
            (self.spans.ctypes.data, self.cells.ctypes.data),
            (len(self.spans), heads, kv_heads, size),
            (query.data_ptr(), keys.data_ptr(), values.data_ptr()),
            (heads * size, kv_heads * size),
            out.data_ptr(),
            window or 0,
            scale or size**-0.5,
        )
        kernels.attention(ctypes.byref(attention), torch.get_num_threads())
        return out
