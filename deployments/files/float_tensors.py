"""Reads a safetensors file's floats without torch.

It maps nothing: a mapped file that another program cuts short would end the process.
"""

import math
import os
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from deployments.errors import LoadError
from deployments.files.tensor_headers import Header

Floats = NDArray[np.float32]

FLOAT_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class FloatTensors:
    def __init__(self, path: Path, header: Header) -> None:
        self._path, self._header = path, header

    def __enter__(self) -> Self:
        try:
            self._file = self._path.open("rb", buffering=0)
        except OSError as error:
            raise LoadError(f"cannot read {self._path.name}: {error.strerror}", True) from None
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def read(self, name: str, rows: slice = slice(None)) -> Floats:
        info = self._header.tensors[name]
        dtype = np.dtype(FLOAT_TYPES.get(info.dtype, "u1"))
        first, end, _ = rows.indices(info.shape[0])
        row_bytes = math.prod(info.shape[1:]) * dtype.itemsize
        start = self._header.data_offset_bytes + info.offset_bytes + first * row_bytes
        data = os.pread(self._file.fileno(), (end - first) * row_bytes, max(0, start))
        is_floats = info.dtype in FLOAT_TYPES and info.size_bytes == info.elements * dtype.itemsize
        if not is_floats or len(data) != (end - first) * row_bytes:
            raise LoadError(f"{self._path.name} is damaged at {name}")
        values = np.frombuffer(data, dtype).reshape(end - first, *info.shape[1:])
        if info.dtype == "BF16":
            return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32, copy=False)
