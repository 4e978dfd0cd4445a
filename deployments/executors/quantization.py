"""A pass over a finished torch model that stores its linear layers as 8- or 4-bit integers.

Only weights are quantised. Activations get no scales, so nothing that one request computes with
depends on its batch-mates.

The integer kernels are torch's own, the ones that torchao calls. Their names are private, so each
is tried once, and if it is missing or wrong the layer expands its weights to floats. int8 also has
kernels of ours: `packed_linear` on a CPU, and `use_triton_kernels` on a GPU.
"""

import logging
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from deployments.errors import LoadError
from deployments.protocol.specs import Quantization
from deployments.sizing.hardware import return_freed_memory

logger = logging.getLogger(__name__)

BLOCK = 32
"""int4 has a scale and an offset for each run of this many weights."""

# torch vectorises its integer kernels for bfloat16 only: on float32 they are 5 to 14 times slower.
_KERNEL_DTYPE = torch.bfloat16
_KERNEL_MAX_ROWS = 12  # with more, expanding the weights once beats the int8 kernel
_TINYGEMM_INNER_TILES = 8  # of 16 inputs each; this many make its widest load
_SLAB_WEIGHTS = {"cpu": 1 << 20, "cuda": 1 << 24}  # expanded at a time; on a CPU, within its cache


class QuantizedLinear(nn.Module):
    """Multiplies by expanding its codes to floats, a slab of output rows at a time."""

    codes: Tensor
    scales: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.dtype = weight.dtype
        codes, scales = self._compress(weight)
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)
        self.register_buffer("bias", bias)

    @property
    def weight(self) -> Tensor:
        """For the few models that read a layer's weights instead of calling it."""
        return self._expand(slice(None), self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).to(self.codes.device)
        out = self._multiply(rows).view(*x.shape[:-1], self.out_features)
        return out if self.bias is None else out.add_(self.bias)

    def _multiply(self, x: Tensor) -> Tensor:
        parts = [linear(x, self._expand(rows, x.dtype)) for rows in self._slabs(x.device)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def _slabs(self, device: torch.device) -> list[slice]:
        height = max(1, _SLAB_WEIGHTS[device.type] // self.in_features)
        return [slice(top, top + height) for top in range(0, self.out_features, height)]

    def _compress(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _expand(self, rows: slice, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def _call_kernel(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class Int8Linear(QuantizedLinear):
    """weight = code × its row's scale."""

    uses_triton = False

    def _compress(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        codes = weight.new_empty(weight.shape, dtype=torch.int8)
        scales = weight.new_empty(
            len(weight), dtype=_KERNEL_DTYPE if weight.is_cpu else torch.float32
        )
        for rows in self._slabs(weight.device):  # an output head in float32 would take gigabytes
            slab = weight[rows].float()
            scales[rows] = _storable(slab.abs().amax(dim=1) / 127)
            codes[rows] = (slab / scales[rows, None]).round_().clamp_(-127, 127)
        return codes, scales

    def _expand(self, rows: slice, dtype: torch.dtype) -> Tensor:
        return self.codes[rows].to(dtype).mul_(self.scales[rows, None].to(dtype))

    def _multiply(self, x: Tensor) -> Tensor:
        if self.uses_triton:
            from deployments.kernels.cuda import int8_linear as kernel  # late: it imports Triton

            if 0 < len(x) <= kernel.MAX_ROWS:
                return kernel.int8_linear(x, self.codes, self.scales.float())
        if x.is_cpu and 0 < len(x) <= _KERNEL_MAX_ROWS and _kernel_works(Int8Linear, x.device):
            return self._call_kernel(x)
        return super()._multiply(x)

    def _call_kernel(self, x: Tensor) -> Tensor:
        narrow = x.to(_KERNEL_DTYPE).contiguous()
        return torch._weight_int8pack_mm(narrow, self.codes, self.scales).to(x.dtype)


class Int4Linear(QuantizedLinear):
    """weight = (code - 8) × its block's scale + its block's offset. Two codes share a byte."""

    def _compress(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = _round_to_4_bits(weight)
        return _in_pairs(codes), scales

    def _expand(self, rows: slice, dtype: torch.dtype) -> Tensor:
        pairs = self.codes[rows]
        codes = torch.stack([pairs >> 4, pairs & 15], dim=-1).view(len(pairs), -1, BLOCK)
        scale, offset = self.scales[rows].to(dtype).split(1, dim=-1)
        return torch.addcmul(offset, codes.to(dtype).sub_(8), scale).flatten(1)


class _PackedInt4Linear(QuantizedLinear):
    """The numbers of an Int4Linear, in a layout that only one of torch's kernels can read."""

    def _expand(self, rows: slice, dtype: torch.dtype) -> Tensor:
        identity = torch.eye(self.in_features, dtype=dtype, device=self.codes.device)
        return self._multiply(identity).T[rows]

    def _multiply(self, x: Tensor) -> Tensor:
        return self._call_kernel(x) if len(x) else x.new_empty(0, self.out_features)


class CpuInt4Linear(_PackedInt4Linear):
    def _compress(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = _round_to_4_bits(weight)
        packed = torch._convert_weight_to_int4pack_for_cpu(codes.int().contiguous(), 1)
        return packed, scales.transpose(0, 1).contiguous()

    def _call_kernel(self, x: Tensor) -> Tensor:
        narrow = x.to(_KERNEL_DTYPE).contiguous()
        return torch._weight_int4pack_mm_for_cpu(narrow, self.codes, BLOCK, self.scales).to(x.dtype)


class CudaInt4Linear(_PackedInt4Linear):
    """For torch's tinygemm kernel, which needs sm_80."""

    def _compress(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = _round_to_4_bits(weight)
        tiles = _TINYGEMM_INNER_TILES if self.in_features % (16 * _TINYGEMM_INNER_TILES) == 0 else 2
        packed = torch._convert_weight_to_int4pack(_in_pairs(codes), tiles)
        return packed, scales.transpose(0, 1).contiguous()

    def _call_kernel(self, x: Tensor) -> Tensor:
        narrow = x.to(_KERNEL_DTYPE).contiguous()
        return torch._weight_int4pack_mm(narrow, self.codes, BLOCK, self.scales).to(x.dtype)


@cache
def _kernel_works(kind: type[QuantizedLinear], device: torch.device) -> bool:
    """Whether this torch has the layer's kernel, and it agrees with the expanded weights."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return False
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(67, 256, generator=generator).to(device).split([64, 3])
    expected = x @ (Int8Linear if kind is Int8Linear else Int4Linear)(weight, None).weight.T
    try:
        torch.testing.assert_close(kind(weight, None)._call_kernel(x), expected, atol=1, rtol=0)
    except Exception as error:
        logger.warning("torch's kernel for %s is not used: %s", kind.__name__, error)
        return False
    return True


def _in_pairs(codes: Tensor) -> Tensor:
    return (codes[:, ::2] << 4 | codes[:, 1::2]).contiguous()


def _round_to_4_bits(weight: Tensor) -> tuple[Tensor, Tensor]:
    """uint8 [out, in] codes, and [out, blocks, 2] scales and offsets."""
    blocks = weight.float().unflatten(1, (-1, BLOCK))
    low, high = blocks.aminmax(dim=-1, keepdim=True)
    scale = _storable((high - low) / 15)
    offset = (low + 8 * scale).to(_KERNEL_DTYPE)
    codes = ((blocks - offset) / scale).round_().add_(8).clamp_(0, 15)
    return codes.flatten(1).to(torch.uint8), torch.cat([scale, offset], dim=-1)


def _storable(scales: Tensor) -> Tensor:
    """Rounded before the codes are chosen, so that they make up for it; and never zero."""
    return scales.clamp(min=1e-12).to(_KERNEL_DTYPE)


def linear_weight(module: nn.Module) -> Tensor | None:
    """The [out, in] weights of a plain linear layer, or None for any other module."""
    # GPT-2's transposed nn.Linear, by name so that the native backend imports no transformers.
    if (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return module.get_parameter("weight").data.T
    return module.weight.data if type(module) is nn.Linear else None


def use_triton_kernels(model: nn.Module | None, is_on: bool) -> None:
    """Switch the model's int8 layers to or from the Triton kernel."""
    for module in model.modules() if model is not None else ():
        if isinstance(module, Int8Linear):
            module.uses_triton = is_on


def quantize(
    model: nn.Module,
    scheme: Quantization | None,
    device: str | Callable[[str], str] | None = None,
) -> None:
    """Replace the model's linear layers in place. None does nothing.

    With `device`, each layer moves there as it is compressed, so a GPU never holds all the floats.
    It may be a function of the layer's name, for a model that spans several GPUs.
    Embeddings, mixture-of-experts tensors, and layers too small or odd for the kernels stay as
    they are. An output head is never coarser than int8.
    """
    if scheme is None:
        return
    if scheme not in ("int8", "int4"):
        raise LoadError(f"a float model can be quantised to int8 or int4, not to {scheme}")
    for name in [name for name, _ in model.named_modules()]:
        module = model.get_submodule(name)
        weight = linear_weight(module)
        if weight is None or weight.shape[0] < BLOCK or weight.shape[1] % BLOCK:
            continue
        weight = weight.to(device(name) if callable(device) else device)
        layer: type[QuantizedLinear] = Int8Linear
        if scheme == "int4" and not name.endswith("head") and weight.shape[0] % 16 == 0:
            packed = CpuInt4Linear if weight.is_cpu else CudaInt4Linear
            layer = packed if _kernel_works(packed, weight.device) else Int4Linear
        bias = None if module.bias is None else module.get_parameter("bias").data.to(weight.device)
        model.set_submodule(name, layer(weight, bias))
    return_freed_memory()
