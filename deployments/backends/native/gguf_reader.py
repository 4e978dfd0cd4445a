"""A GGUF model's tensors, as views of its mapped files. A node's replicas share the pages."""

import mmap
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from deployments.errors import LoadError
from deployments.executors.weight_memory import Held
from deployments.executors.weights import FLOAT_FORMATS, Weights
from deployments.files.sources import Source
from deployments.files.tensor_headers import TensorInfo, read_header
from deployments.models.description import Matrix
from deployments.models.formats import GGUF_FORMATS

_DTYPES = {format.name: dtype for dtype, format in FLOAT_FORMATS.items()}


class GgufReader:
    is_quantized = True

    def __init__(self, parts: Sequence[Path], names: Mapping[str, str]) -> None:
        """`names` has each tensor's name in the files, by its name in the description."""
        self._names, self._maps = names, []
        self._tensors: dict[str, tuple[TensorInfo, Tensor, Path]] = {}
        for path in parts:
            header = read_header(Source(path.parent), path.name)
            with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # of read-only
                self._maps.append(mapped := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
                data = torch.frombuffer(mapped, dtype=torch.uint8)[header.data_offset_bytes :]
            with suppress(OSError):  # a kernel without huge pages
                mapped.madvise(mmap.MADV_HUGEPAGE)
            for name, info in header.tensors.items():
                own = data[info.offset_bytes : info.offset_bytes + info.size_bytes]
                if len(own) < info.size_bytes or own.storage_offset() % 4:
                    fault = "ends within" if len(own) < info.size_bytes else "misplaces"
                    raise LoadError(f"{path} is damaged: it {fault} {name}. Fetch it again")
                self._tensors[name] = info, own, path

    def vector(self, name: str) -> Tensor:
        return self._weights(name).floats().view(self._info(name).shape)

    def matrix(self, matrix: Matrix) -> Weights:
        first, rows = matrix.expert * matrix.stored_rows, matrix.rows
        own = slice(first + rows.start, first + rows.stop, rows.step)
        weights = self._weights(f"{matrix.name}.weight")[own]
        bias = self.vector(f"{matrix.name}.bias").flatten()[own] if matrix.bias else None
        return Weights(weights.format, weights.data, matrix.inputs, bias, is_mapped=True)

    def format_of(self, matrix: Matrix) -> object:
        return self._info(f"{matrix.name}.weight").dtype

    def where(self, name: str) -> str:
        return f"{self._names[name]} in {self._tensors[self._names[name]][2]}"

    def held(self) -> Iterable[Held]:
        return self._maps

    def _info(self, name: str) -> TensorInfo:
        return self._tensors[self._names[name]][0]

    def _weights(self, name: str) -> Weights:
        """With the rows of all its experts."""
        info, data, _ = self._tensors[self._names[name]]
        format, inputs = GGUF_FORMATS[info.dtype], info.shape[-1]
        rows = data.view(-1, format.row_bytes(inputs))
        return Weights(format, rows.view(_DTYPES.get(format.name, torch.uint8)), inputs)
