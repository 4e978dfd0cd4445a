"""A description's weights, as executors ask for them: read, checked, and converted as served."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from deployments.errors import LoadError
from deployments.executors.weight_memory import Held
from deployments.executors.weights import (
    Weights,
    from_grouped,
    from_mxfp4,
    to_int4,
    to_int8,
    to_q8_0,
)
from deployments.files.quantized_config import Scheme
from deployments.files.quantized_tensors import read_weight
from deployments.files.tensor_headers import has_shape
from deployments.models.description import Description, Experts, Matrix, Norm, Vector
from deployments.models.formats import GROUP
from deployments.protocol.specs import Quantization

REMEDY = "Use the config.json that these weights were saved with, or fetch the files again"


class Reader(Protocol):
    """The tensors of some files, by their names in a description."""

    is_quantized: bool  # as floats, they would take more memory than was planned

    def vector(self, name: str) -> Tensor: ...

    def matrix(self, matrix: Matrix) -> Weights: ...

    def format_of(self, matrix: Matrix) -> object:
        """Tells the formats apart, without reading any weights."""

    def where(self, name: str) -> str:
        """For an error: the tensor's name in its file, and the file."""

    def held(self) -> Iterable[Held]:
        """The mapped files that weights are views of."""


@dataclass(frozen=True)
class Checkpoint:
    description: Description
    reader: Reader
    dtype: torch.dtype  # of the KV cache, and at most that of float weights that are copied
    quantization: Quantization | None = None

    def vector(self, vector: Vector) -> Tensor:
        """float32."""
        tensor = self.reader.vector(vector.name)
        if not has_shape(tensor.shape, vector.shape):
            found, where = tuple(tensor.shape), self.reader.where(vector.name)
            raise LoadError(f"{where} has the shape {found}, not {vector.shape}. {REMEDY}")
        return self._finite(vector.name, tensor).reshape(vector.shape).to(torch.float32, copy=True)

    def optional(self, vector: Vector | None) -> Tensor | None:
        return self.vector(vector) if vector else None

    def gain(self, norm: Norm) -> Tensor:
        weight = self.vector(norm.weight) if norm.weight else torch.ones(norm.size)
        return (weight + norm.offset) * norm.scale

    def table(self, matrix: Matrix) -> Weights:
        """Never quantised further."""
        weights = self.reader.matrix(matrix)
        if not weights.is_float or weights.is_mapped or self.dtype is torch.float32:
            return weights
        return Weights.of_floats(weights.data.to(self.dtype), weights.bias)

    def stored(self, matrix: Matrix) -> Weights:
        """The same, once its floats are checked."""
        weights = self.table(matrix)
        if weights.bias is not None:
            self._finite(f"{matrix.name}.bias", weights.bias)
        if weights.is_float:
            self._finite(f"{matrix.name}.weight", weights.data)
        return weights

    def matrix(self, matrix: Matrix) -> Weights:
        """The same in the format that the C executor runs."""
        weights = self.stored(matrix)
        if not weights.is_float or not (scheme := self.scheme_of(matrix)):
            return weights
        if scheme == "int4":
            return to_int4(weights.data, weights.bias)
        return (to_int8 if self.quantization == "int8" else to_q8_0)(weights.data, weights.bias)

    def scheme_of(self, matrix: Matrix) -> Quantization | None:
        """Routers and small or odd layers stay floats, and a head is never coarser than int8."""
        if matrix.outputs < GROUP or matrix.inputs % GROUP or matrix.name in self._routers:
            return None
        head = self.description.lm_head
        return (
            "int8" if self.quantization and head and matrix.name == head.name else self.quantization
        )

    def damaged(self, name: str) -> LoadError:
        return LoadError(f"{self.reader.where(name)} has values that are not finite. {REMEDY}")

    @cached_property
    def _routers(self) -> set[str]:
        return {each.router.name for each in self.description.bodies(Experts)}

    def _finite(self, name: str, tensor: Tensor) -> Tensor:
        if not all(map(torch.isfinite, tensor.aminmax())):
            raise self.damaged(name)
        return tensor


class TensorReader:
    """For tensors as transformers shapes them: floats, MXFP4 experts, or in a `scheme`."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        origin: str,
        stored_names: Mapping[str, str] | None = None,
        scheme: Scheme | None = None,
    ) -> None:
        """`tensors` has the files' names, which `stored_names` gives for a description's."""
        self.unread = set(tensors)
        self.is_quantized = any(each.element_size() == 1 for each in tensors.values()) or bool(
            scheme
        )
        self._tensors, self._origin, self._scheme = tensors, origin, scheme
        self._names = stored_names or {name: name for name in tensors}
        self._modules = {
            own.rpartition(".")[0]: n.rpartition(".")[0] for own, n in self._names.items()
        }

    def vector(self, name: str) -> Tensor:
        if (tensor := self._take(self._names.get(name, name))) is None:
            raise LoadError(f"{self._origin} has no {name}. {REMEDY}")
        return tensor

    def matrix(self, matrix: Matrix) -> Weights:
        rows = slice(matrix.rows.start, matrix.rows.stop, matrix.rows.step)
        stack, name = (matrix.experts,) * bool(matrix.experts), matrix.name

        def read(suffix: str, *shape: int) -> Tensor:
            tensor = self._shaped(f"{name}.{suffix}", *stack, *shape)
            return tensor[matrix.expert] if stack else tensor

        shape = matrix.stored_rows, matrix.inputs
        bias = read("bias", matrix.stored_rows) if matrix.bias else None
        if f"{name}.blocks" in self._names:
            groups = matrix.stored_rows, matrix.inputs // GROUP
            pairs, exponents = read("blocks", *groups, GROUP // 2), read("scales", *groups)
            return from_mxfp4(pairs[rows], exponents[rows], None if bias is None else bias[rows])
        stored = self._tensors.get(self._names.get(f"{name}.weight", ""))
        if self._scheme and (stored is None or stored.element_size() == 1) and not stack:
            found = read_weight(self._scheme, self._modules.get(name, name), shape, self._take)
            if isinstance(found, Tensor):
                return Weights.of_floats(found, bias)[rows]
            return from_grouped(found, bias)[rows]
        weight = read("weight", *shape[::-1]).T if matrix.transposed else read("weight", *shape)
        if not weight.is_floating_point() or weight.element_size() == 1:
            raise LoadError(f"{self.where(f'{name}.weight')} is {weight.dtype}. {REMEDY}")
        return Weights.of_floats(weight.float() if weight.element_size() > 4 else weight, bias)[
            rows
        ]

    def format_of(self, matrix: Matrix) -> object:
        weight = self._tensors.get(self._names.get(f"{matrix.name}.weight", ""))
        if weight is not None and weight.element_size() > 1:
            return weight.dtype
        return self._scheme and self._scheme.layout_of(self._modules.get(matrix.name, ""))

    def where(self, name: str) -> str:
        return f"{self._names.get(name, name)} in {self._origin}"

    def held(self) -> Iterable[Held]:
        return ()

    def _shaped(self, name: str, *shape: int) -> Tensor:
        if (tensor := self.vector(name)).shape != shape:
            found = tuple(tensor.shape)
            raise LoadError(f"{self.where(name)} has the shape {found}, not {shape}. {REMEDY}")
        return tensor

    def _take(self, stored_name: str) -> Tensor | None:
        self.unread.discard(stored_name)
        return self._tensors.get(stored_name)
