"""One matrix's weights in any of the formats, and the ways into those that no file has."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from gguf import GGMLQuantizationType, dequantize
from torch import Tensor

from deployments.files.quantized_tensors import GroupedCodes
from deployments.models.formats import (
    GGUF_FORMATS,
    GROUP,
    INT4,
    INT8,
    INT16,
    ZERO_POINT_BITS,
    Format,
    zero_point_format,
)

FLOAT_FORMATS = {
    torch.float32: GGUF_FORMATS["F32"],
    torch.float16: GGUF_FORMATS["F16"],
    torch.bfloat16: GGUF_FORMATS["BF16"],
}
_ZERO_POINT_MASK = (1 << ZERO_POINT_BITS) - 1
_SLAB_WEIGHTS = {"cpu": 1 << 18, "cuda": 1 << 24}  # quantised at a time; on a CPU, within its cache
_STEP_COUNTS = (15, 15.5, 14.5, 16)  # into which the search cuts a group's range


@dataclass(frozen=True)
class Weights:
    format: Format
    data: Tensor  # floats or int8 as [outputs, inputs]; blocks as uint8 [outputs, row bytes]
    inputs: int
    bias: Tensor | None = None
    scales: Tensor | None = None  # INT8's and INT16's, for each output
    order: Tensor | None = None  # the input that each column multiplies
    is_mapped: bool = False  # `data` is a view of a file, which other processes share

    @classmethod
    def of_floats(cls, weight: Tensor, bias: Tensor | None = None) -> Self:
        return cls(FLOAT_FORMATS[weight.dtype], weight, weight.shape[1], bias)

    @property
    def is_float(self) -> bool:
        return self.data.is_floating_point()

    def __getitem__(self, rows: slice | Tensor) -> Self:
        bias, scales = (None if each is None else each[rows] for each in (self.bias, self.scales))
        return replace(self, data=self.data[rows], bias=bias, scales=scales)

    def floats(self) -> Tensor:
        """[outputs, inputs]. Any quantised format comes as float32."""
        if self.is_float:
            return self.data
        if self.scales is not None:
            return self.data * self.scales[:, None].float()
        if self.format.name in GGUF_FORMATS:
            blocks = self.data.contiguous().numpy()
            return torch.from_numpy(dequantize(blocks, GGMLQuantizationType[self.format.name]))
        blocks = self.data.unflatten(1, (-1, self.format.block_bytes))
        heads, codes = blocks[..., :4].contiguous().view(torch.int32), blocks[..., 4:]
        if self.format.name == "U4":
            codes = codes.unflatten(2, (-1, GROUP // 2))
            codes = torch.cat([codes & 15, codes >> 4], dim=3).flatten(2)
        scales = (heads & ~_ZERO_POINT_MASK).view(torch.float32)
        weight = ((codes - (heads & _ZERO_POINT_MASK)) * scales).flatten(1)
        return weight if self.order is None else weight[:, self.order.argsort()]


def slabs(outputs: int, inputs: int, device: torch.device) -> list[slice]:
    height = max(1, _SLAB_WEIGHTS[device.type] // inputs)
    return [slice(top, top + height) for top in range(0, outputs, height)]


def to_int8(
    weight: Tensor, bias: Tensor | None, scale_dtype: torch.dtype = torch.float32
) -> Weights:
    codes = weight.new_empty(weight.shape, dtype=torch.int8)
    scales = weight.new_empty(len(weight), dtype=scale_dtype)
    for rows in slabs(
        len(weight), weight.shape[1], weight.device
    ):  # a head in float32 would take gigabytes
        slab = weight[rows].float()
        # Rounded before the codes are chosen, so that they make up for it.
        scales[rows] = (slab.abs().amax(dim=1) / 127).clamp(min=1e-12).bfloat16()
        codes[rows] = (slab / scales[rows, None]).round_().clamp_(-127, 127)
    return Weights(INT8, codes, weight.shape[1], bias, scales)


def to_int16(weight: Tensor, bias: Tensor | None, length: int) -> Weights:
    """As vectors, the rows of codes are at most that long."""
    weight = weight.float()
    scales = (weight.abs().amax(1) / 32767).maximum(weight.norm(dim=1) / length).clamp(min=1e-30)
    return Weights(
        INT16, (weight / scales[:, None]).round_().short(), weight.shape[1], bias, scales
    )


def search_4_bits(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """uint8 codes [outputs, groups, GROUP], and each group's scale and minimum in `dtype`.

    Each of a few grids over a group's range gives codes. Least squares fits a scale to those, and
    the best fit is kept. Every grid has zero on it: a free minimum would leave the weights less
    error, but it raises SmolLM2's perplexity by twice as much.
    """
    groups = weight.float().unflatten(1, (-1, GROUP))
    low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    span = (high - low).clamp(min=1e-20)
    unit, middle = groups / span, (low + high) / 2 / span
    best, scale, lowest = torch.zeros_like(low), span / 15, torch.zeros_like(low)
    for steps in _STEP_COUNTS:
        first = (middle * steps - 7.5).round_()
        levels = unit.mul(steps).round_().sub_(first).clamp_(0, 15).add_(first)
        product = (levels * groups).sum(-1, True)
        slope = product / levels.square_().sum(-1, True).clamp(min=1)
        is_better = (explained := slope * product) > best
        best, scale = best.maximum(explained), slope.where(is_better, scale)
        lowest = first.where(is_better, lowest)
    scale = scale.clamp(min=1e-7).to(dtype)
    minimum = (lowest * scale).to(dtype)
    codes = groups.sub(minimum).div_(scale).round_().clamp_(0, 15)
    return codes.to(torch.uint8), scale, minimum


def to_int4(weight: Tensor, bias: Tensor | None) -> Weights:
    blocks = weight.new_empty(len(weight), INT4.row_bytes(weight.shape[1]), dtype=torch.uint8)
    for rows in slabs(len(weight), weight.shape[1], weight.device):
        codes, scale, minimum = search_4_bits(weight[rows], torch.float16)
        fields = scale.view(torch.uint8), minimum.view(torch.uint8), _nibbles(codes)
        blocks[rows] = torch.cat(fields, dim=2).flatten(1)
    return Weights(INT4, blocks, weight.shape[1], bias)


def to_q8_0(weight: Tensor, bias: Tensor | None) -> Weights:
    q8_0 = GGUF_FORMATS["Q8_0"]
    blocks = torch.empty(len(weight), q8_0.row_bytes(weight.shape[1]), dtype=torch.uint8)
    for rows in slabs(len(weight), weight.shape[1], weight.device):
        groups = weight[rows].float().unflatten(1, (-1, GROUP))
        scale = (groups.abs().amax(-1, True) / 127).clamp(min=1e-7).half()
        codes = (groups / scale).round_().clamp_(-127, 127).to(torch.int8)
        blocks[rows] = torch.cat([scale.view(torch.uint8), codes.view(torch.uint8)], 2).flatten(1)
    return Weights(q8_0, blocks, weight.shape[1], bias)


def from_grouped(grouped: GroupedCodes, bias: Tensor | None) -> Weights:
    """Groups that the kernels cannot take are expanded to floats."""
    inputs, groups = grouped.codes.shape[1], grouped.scales.shape[1]
    if inputs // groups % GROUP:
        return Weights.of_floats(grouped.dequantize(), bias)
    rounded = grouped.scales.view(torch.int32) + (1 << ZERO_POINT_BITS - 1) & ~_ZERO_POINT_MASK
    heads = (rounded | grouped.zeros.int())[..., None].contiguous().view(torch.uint8)
    codes = grouped.codes.unflatten(1, (groups, -1, GROUP))
    codes = _nibbles(codes) if grouped.bits == 4 else codes
    blocks = torch.cat([heads, codes.flatten(2)], dim=2).flatten(1)
    own = zero_point_format(grouped.bits, inputs // groups)
    return Weights(own, blocks, inputs, bias, order=grouped.order)


def from_mxfp4(pairs: Tensor, exponents: Tensor, bias: Tensor | None) -> Weights:
    """As gpt-oss is published: [outputs, groups, 16] bytes that each hold two neighbours."""
    codes = torch.stack([pairs & 15, pairs >> 4], dim=3).flatten(2)
    blocks = torch.cat([exponents[..., None], _nibbles(codes)], dim=2).flatten(1)
    return Weights(GGUF_FORMATS["MXFP4"], blocks, codes[0].numel(), bias)


def _nibbles(codes: Tensor) -> Tensor:
    """The first half of each group goes into the low nibbles."""
    return codes[..., : GROUP // 2] | codes[..., GROUP // 2 :] << 4
