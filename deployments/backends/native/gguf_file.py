"""Reads a Q8_0 GGUF model, from one file or from the parts of a split one.

Each setting and tensor is taken out as it is read, so that what is left can be refused.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deployments.files.tensor_headers import TensorInfo, parse_gguf

_GROUP = 32
_Q8_0 = np.dtype([("scale", "<f2"), ("codes", "i1", _GROUP)])


class GgufFile:
    def __init__(self, parts: Sequence[Path]) -> None:
        self.tensors: dict[str, TensorInfo] = {}
        self._data: dict[str, NDArray[np.uint8]] = {}  # by tensor: the data section of its part
        for path in reversed(parts):  # ends on the first, which has the model's metadata
            with path.open("rb") as stream:
                header = parse_gguf(stream)
                alignment = header.metadata.get("general.alignment", 32)
                start = stream.tell() + -stream.tell() % alignment
            self.tensors |= header.tensors
            self._data |= dict.fromkeys(header.tensors, np.memmap(path, np.uint8, "r")[start:])
        self.architecture = header.metadata["general.architecture"]
        self.vocab_size = len(header.metadata["tokenizer.ggml.tokens"])
        self.settings = {
            key.partition(".")[2]: value
            for key, value in header.metadata.items()
            if key.startswith(f"{self.architecture}.")
        }

    def vector(self, name: str, length: int) -> Tensor:
        return torch.tensor(self._take(name, "F32", length).view(np.float32))

    def matrix(self, name: str, rows: int, columns: int) -> NDArray[Any]:
        """[rows, groups], still in the file."""
        return self._take(name, "Q8_0", rows, columns).view(_Q8_0).reshape(rows, columns // _GROUP)

    def _take(self, name: str, dtype: str, *shape: int) -> NDArray[np.uint8]:
        info = self.tensors.pop(name)
        if (info.dtype, info.shape) != (dtype, shape):
            raise ValueError(f"{name} is {info.dtype} {info.shape}, not {dtype} {shape}")
        data = np.asarray(self._data[name][info.offset_bytes : info.offset_bytes + info.size_bytes])
        if len(data) < info.size_bytes:
            raise ValueError(f"it ends within {name}")
        return data
