"""Reads one linear layer of a quantised checkpoint, whichever tool packed it.

Every tool packs codes into int32 words, the first in the lowest bits. They differ in the axis:

| Packing        | Codes                              | Scales            | Zero points          |
|----------------|------------------------------------|-------------------|----------------------|
| GPTQ           | [packed inputs, outputs]           | [groups, outputs] | packed along outputs |
| AWQ            | [inputs, packed outputs], shuffled | [groups, outputs] | as its codes         |
| pack-quantized | [outputs, packed inputs]           | [outputs, groups] | packed along outputs |
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from deployments.errors import LoadError
from deployments.files.quantized_config import Layout, Scheme

_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)  # where a word keeps each of its eight outputs
_ONES = {4: 0x11111111, 8: 0x01010101}  # a one in each field of a word
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_REMEDY = "Download the checkpoint again, or use the config.json that it was saved with"


@dataclass(frozen=True)
class GroupedCodes:
    """weight[:, order[j]] = (codes[:, j] - zeros[:, j // size]) * scales[:, j // size]."""

    bits: int  # 4 or 8
    codes: Tensor  # uint8 [outputs, inputs]
    scales: Tensor  # float32 [outputs, groups]
    zeros: Tensor  # int16 [outputs, groups], in the range of the codes
    order: Tensor | None = None  # int32 [inputs]

    def dequantize(self) -> Tensor:
        """float32 [outputs, inputs], with the inputs in the model's order."""
        groups = self.codes.unflatten(1, (self.scales.shape[1], -1)).float()
        weight = groups.sub_(self.zeros[..., None]).mul_(self.scales[..., None]).flatten(1)
        return weight if self.order is None else weight[:, self.order.argsort()]


def read_weight(
    scheme: Scheme, module: str, shape: tuple[int, int], take: Callable[[str], Tensor | None]
) -> GroupedCodes | Tensor:
    """A float [outputs, inputs] tensor for FP8, or for a layer that was left unquantised.

    `take` gives a stored tensor by name, or None. Raises LoadError.
    """
    layer = _Layer(module, *shape, take)
    weight = take(f"{module}.weight")
    if weight is not None and weight.dtype in _FLOATS:
        return layer.checked("weight", weight, shape, _FLOATS)
    layout = scheme.layout_of(module)
    if layout is None:
        raise layer.error("weight", "is not there as floats, and no config group has the layer")
    take(f"{module}.input_zero_point")  # activations are not rounded that way here
    if layout.packing == "float-quantized":
        return _read_fp8(layer, layout, weight)
    if layout.packing == "int-quantized":
        return _read_unpacked(layer, layout, weight)
    if weight is not None:
        raise layer.error("weight", f"is {weight.dtype}, where config.json calls for packed codes")
    if layout.packing == "pack-quantized":
        return _read_pack_quantized(layer, layout)
    return _read_awq(layer, layout) if layout.packing == "awq" else _read_gptq(layer, layout)


@dataclass(frozen=True)
class _Layer:
    """One layer's stored tensors. Each is checked as it is taken."""

    module: str
    outputs: int
    inputs: int
    take: Callable[[str], Tensor | None]

    def error(self, name: str, fault: str) -> LoadError:
        return LoadError(f"the checkpoint's {self.module}.{name} {fault}. {_REMEDY}")

    def optional(self, name: str) -> Tensor | None:
        return self.take(f"{self.module}.{name}")

    def checked(
        self, name: str, tensor: Tensor | None, shape: Sequence[int], dtypes: Sequence[torch.dtype]
    ) -> Tensor:
        if tensor is None:
            raise self.error(name, "is missing")
        if tensor.dtype not in dtypes:
            raise self.error(name, f"is {tensor.dtype}, where config.json calls for {dtypes[0]}")
        if tensor.numel() == 1 == math.prod(shape):  # one scale is saved with any number of axes
            return tensor.reshape(shape)
        if tensor.shape != tuple(shape):
            found, wanted = tuple(tensor.shape), tuple(shape)
            raise self.error(name, f"has the shape {found}, where config.json calls for {wanted}")
        return tensor

    def words(self, name: str, *shape: int) -> Tensor:
        return self.checked(name, self.optional(name), shape, [torch.int32])

    def scales(self, name: str, stored: Tensor | None, shape: Sequence[int]) -> Tensor:
        scales = self.checked(name, stored, shape, (*_FLOATS, torch.float8_e8m0fnu)).float()
        if not scales.isfinite().all():
            raise self.error(name, "has values that are not finite")
        return scales

    def block(self, layout: Layout) -> tuple[int, int]:
        """How many outputs and inputs share a scale."""
        rows, columns = layout.block
        return rows or self.outputs, min(columns or self.inputs, self.inputs)

    def grid(self, layout: Layout) -> tuple[int, int]:
        """How many scales there are along the outputs and the inputs."""
        rows, columns = self.block(layout)
        return math.ceil(self.outputs / rows), math.ceil(self.inputs / columns)

    def order(self, name: str, layout: Layout) -> Tensor | None:
        """The inputs sorted by group, or None if they are so already. `name` has their groups."""
        stored = self.optional(name)
        if stored is None and not layout.has_act_order:
            return None
        groups = self.checked(name, stored, [self.inputs], [torch.int32, torch.int64]).long()
        if name == "weight_g_idx" and (groups == -1).all():  # as it is before calibration
            return None
        plain = torch.arange(self.inputs) // (size := self.block(layout)[1])
        if groups.equal(plain):
            return None
        ordered, order = groups.sort(stable=True)
        if not ordered.equal(plain):
            raise self.error(name, f"does not divide the inputs into groups of {size}")
        return order.int()

    def grouped(
        self, layout: Layout, codes: Tensor, scales: Tensor, zeros: Tensor, order: Tensor | None
    ) -> GroupedCodes:
        """Where the last group is short, all are cut into equal ones that repeat their scale."""
        size = self.block(layout)[1]
        group = torch.arange(0, self.inputs, math.gcd(size, self.inputs)) // size
        scales, zeros = (
            (each[:, group] if self.inputs % size else each).expand(self.outputs, -1).contiguous()
            for each in (scales, zeros.short())
        )
        if order is not None:
            codes = codes.gather(1, order.long().expand(self.outputs, -1))
        return GroupedCodes(layout.bits, codes.contiguous(), scales, zeros, order)


def _read_gptq(layer: _Layer, layout: Layout) -> GroupedCodes:
    bits, groups = layout.bits, layer.grid(layout)[1]
    words = layer.words("qweight", _word_count(layer.inputs, bits), layer.outputs)
    scales = layer.scales("scales", layer.optional("scales"), (groups, layer.outputs))
    zeros = layer.words("qzeros", groups, _word_count(layer.outputs, bits))
    if layout.packing == "gptq":
        # The first format stores each zero point less one. GPTQModel subtracts from whole words,
        # so that a zero point of 0 borrows from its neighbour, and this carry gives it back.
        zeros = zeros + _ONES[bits]
    codes, zeros = _unpack(words.T, bits, layer.inputs), _unpack(zeros, bits, layer.outputs)
    return layer.grouped(layout, codes, scales.T, zeros.T, layer.order("g_idx", layout))


def _read_awq(layer: _Layer, layout: Layout) -> GroupedCodes:
    groups, columns = layer.grid(layout)[1], _word_count(layer.outputs, 4)
    codes = _unpack_awq(layer.words("qweight", layer.inputs, columns))[: layer.outputs]
    scales = layer.scales("scales", layer.optional("scales"), (groups, layer.outputs))
    zeros = _unpack_awq(layer.words("qzeros", groups, columns))[: layer.outputs]
    return layer.grouped(layout, codes, scales.T, zeros, None)


def _read_pack_quantized(layer: _Layer, layout: Layout) -> GroupedCodes:
    words = layer.words("weight_packed", layer.outputs, _word_count(layer.inputs, layout.bits))
    stated, shape = layer.optional("weight_shape"), [layer.outputs, layer.inputs]
    if stated is not None and stated.tolist() != shape:
        raise layer.error("weight_shape", f"is not the {shape} that config.json calls for")
    return _with_compressed_scales(layer, layout, _unpack(words, layout.bits, layer.inputs))


def _read_unpacked(layer: _Layer, layout: Layout, weight: Tensor | None) -> GroupedCodes:
    signed = layer.checked("weight", weight, (layer.outputs, layer.inputs), [torch.int8])
    return _with_compressed_scales(layer, layout, _unsigned(layer, "weight", signed, layout.bits))


def _with_compressed_scales(layer: _Layer, layout: Layout, codes: Tensor) -> GroupedCodes:
    grid, name = layer.grid(layout), "weight_zero_point"
    scales = layer.scales("weight_scale", layer.optional("weight_scale"), grid)
    if layout.is_symmetric:
        zeros = torch.full(grid, 1 << (layout.bits - 1))
    elif (stored := layer.optional(name)) is not None and stored.dtype == torch.int32:
        shape = (_word_count(grid[0], layout.bits), grid[1])
        words = layer.checked(name, stored, shape, [torch.int32])
        zeros = _unpack(words.T, layout.bits, grid[0]).T
    else:  # as beside unpacked codes, and in early releases beside packed ones too
        zeros = _unsigned(layer, name, layer.checked(name, stored, grid, [torch.int8]), layout.bits)
    return layer.grouped(layout, codes, scales, zeros, layer.order("weight_g_idx", layout))


def _read_fp8(layer: _Layer, layout: Layout, stored: Tensor | None) -> Tensor:
    weight = layer.checked("weight", stored, (layer.outputs, layer.inputs), _FP8).float()
    name = "weight_scale_inv"  # which multiplies too
    if (scales := layer.optional(name)) is None:
        scales = layer.optional(name := "weight_scale")
    # The `fp8` method has no setting for these two, which only their shapes tell.
    if scales is not None and scales.numel() == 1:
        layout = replace(layout, block=(None, None))
    elif scales is not None and scales.numel() == layer.outputs and not any(layout.block):
        layout, scales = replace(layout, block=(1, None)), scales.reshape(-1, 1)
    scales, (rows, columns) = layer.scales(name, scales, layer.grid(layout)), layer.block(layout)
    by_row = scales[torch.arange(layer.outputs) // rows]
    for index, part in enumerate(weight.split(columns, dim=1)):
        part.mul_(by_row[:, index, None])
    if not weight.sum().isfinite():
        raise layer.error("weight", "has values that are not finite")
    return weight


def _unsigned(layer: _Layer, name: str, signed: Tensor, bits: int) -> Tensor:
    codes = signed.view(torch.uint8) + (1 << (bits - 1))
    if bits < 8 and codes.max() >> bits:
        raise layer.error(name, f"has values that do not fit in {bits} bits")
    return codes


def _word_count(codes: int, bits: int) -> int:
    return math.ceil(codes * bits / 32)


def _unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """int32 [rows, words] to uint8 [rows, count]."""
    codes = words.reshape(-1).view(torch.uint8)
    if bits == 4:
        pairs = codes.short()  # 0x00BA becomes 0x0B0A
        codes = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    return codes.view(len(words), -1)[:, :count]


def _unpack_awq(words: Tensor) -> Tensor:
    """int32 [rows, words] to uint8 [8 * words, rows]."""
    words = words.T.contiguous()
    codes = torch.empty((len(words), 8, words.shape[1]), dtype=torch.uint8)
    for output, field in enumerate(_AWQ_FIELDS):
        codes[:, output] = words >> (4 * field)
    return codes.bitwise_and_(0xF).flatten(0, 1)
