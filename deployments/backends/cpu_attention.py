"""Calls attention.c, which reads the KV pool in place, for the short chunks of a step."""

from ctypes import CDLL, c_float, c_int, c_int64, c_void_p
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deployments.engine.interfaces import Chunk

# Beyond these, matrix products over a copy of the keys are faster.
_FEW_TOKENS = 16
_FEW_SCORES = 4096


def is_short(chunk: Chunk) -> bool:
    count = len(chunk.tokens)
    return count <= _FEW_TOKENS or count * (chunk.start + count) <= _FEW_SCORES


class InPlaceAttention:
    def __init__(
        self, kernels: CDLL, sequences: list[tuple[int, Chunk, NDArray[np.int64]]]
    ) -> None:
        """For each sequence: its chunk's first row in the batch, the chunk, and all its cells."""
        tokens, table = [], 0
        for row, chunk, cells in sequences:
            tokens += [(row + i, table, chunk.start + i) for i in range(len(chunk.tokens))]
            table += len(cells)
        self._tokens = np.array(tokens, np.int64)
        self._cells = np.concatenate([cells for _, _, cells in sequences])
        self._layout = self._tokens.ctypes.data, len(tokens), self._cells.ctypes.data
        self._attend = _typed(kernels)

    def attend(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        out: Tensor,
        scale: float | None,
        window: int | None,
    ) -> None:
        """Fill these chunks' rows of `out`."""
        _, heads, size = query.shape
        if not keys.shape[2] == values.shape[2] == size or heads % keys.shape[1]:
            raise ValueError("the layers differ in the layout of their heads")
        query = query.contiguous()
        tensors = query.data_ptr(), keys.data_ptr(), values.data_ptr(), out.data_ptr()
        shape = heads, keys.shape[1], size, window or 0, scale or size**-0.5
        if self._attend(*self._layout, *tensors, *shape, torch.get_num_threads()):
            raise MemoryError("no room for the attention weights")


@cache
def _typed(kernels: CDLL) -> Any:
    kernels.attend.argtypes = (c_void_p, c_int64, *[c_void_p] * 5, *[c_int64] * 4, c_float, c_int)
    return kernels.attend
