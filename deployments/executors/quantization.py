"""Linear layers with 8- or 4-bit weights in torch, and a pass that gives a model such layers.

The integer kernels are torch's own, the ones that torchao calls. Their names are private, so each
is checked once, and if it is missing or wrong the layer expands its weights to floats. On a CPU
`packed_linear` replaces these layers with the C kernels', and on a GPU int8 has a Triton kernel.
"""

import logging
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from deployments.errors import LoadError
from deployments.executors.weights import Weights, search_4_bits, slabs, to_int4, to_int8
from deployments.models.formats import GROUP, INT4, INT8
from deployments.protocol.specs import Quantization
from deployments.sizing.hardware import return_freed_memory

logger = logging.getLogger(__name__)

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

    def weights(self) -> Weights:
        return Weights(INT8, self.codes, self.in_features, self.bias, self.scales)

    def _compress(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        weights = to_int8(weight, None, _KERNEL_DTYPE if weight.is_cpu else torch.float32)
        assert weights.scales is not None
        return weights.data, weights.scales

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
    """Its codes are blocks of Q4_1, which have their scales within them."""

    def weights(self) -> Weights:
        return Weights(INT4, self.codes, self.in_features, self.bias)

    def _compress(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return to_int4(weight, None).data, weight.new_empty(0)

    def _expand(self, rows: slice, dtype: torch.dtype) -> Tensor:
        blocks = self.codes[rows].unflatten(1, (-1, INT4.block_bytes))
        scale, minimum = blocks[..., :4].view(torch.float16).float().split(1, dim=-1)
        codes = torch.cat([blocks[..., 4:] & 15, blocks[..., 4:] >> 4], dim=-1)
        return torch.addcmul(minimum, codes, scale).flatten(1).to(dtype)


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
        return torch._weight_int4pack_mm_for_cpu(narrow, self.codes, GROUP, self.scales).to(x.dtype)


class CudaInt4Linear(_PackedInt4Linear):
    """For torch's tinygemm kernel, which needs sm_80."""

    def _compress(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = _round_to_4_bits(weight)
        tiles = _TINYGEMM_INNER_TILES if self.in_features % (16 * _TINYGEMM_INNER_TILES) == 0 else 2
        packed = torch._convert_weight_to_int4pack(_in_pairs(codes), tiles)
        return packed, scales.transpose(0, 1).contiguous()

    def _call_kernel(self, x: Tensor) -> Tensor:
        narrow = x.to(_KERNEL_DTYPE).contiguous()
        return torch._weight_int4pack_mm(narrow, self.codes, GROUP, self.scales).to(x.dtype)


@cache
def _kernel_works(kind: type[QuantizedLinear], device: torch.device) -> bool:
    """Whether this torch has the layer's kernel, and it agrees with the expanded weights."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return False
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(67, 256, generator=generator).to(device).split([64, 3])
    expected = x @ (Int8Linear if kind is Int8Linear else Int4Linear)(weight, None).weight.T
    try:
        torch.testing.assert_close(kind(weight, None)._call_kernel(x), expected, atol=2, rtol=0)
    except Exception as error:
        logger.warning("torch's kernel for %s is not used: %s", kind.__name__, error)
        return False
    return True


def _in_pairs(codes: Tensor) -> Tensor:
    return (codes[:, ::2] << 4 | codes[:, 1::2]).contiguous()


def _round_to_4_bits(weight: Tensor) -> tuple[Tensor, Tensor]:
    """uint8 [out, in] codes, and [out, groups, 2]: each group's scale, and its value of code 8."""
    found = [
        search_4_bits(weight[rows], _KERNEL_DTYPE)
        for rows in slabs(len(weight), weight.shape[1], weight.device)
    ]
    codes, scale, minimum = (torch.cat(each) for each in zip(*found, strict=True))
    return codes.flatten(1), torch.cat([scale, minimum.add(scale, alpha=8)], dim=-1)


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


def quantized_linear(
    weight: Tensor, bias: Tensor | None, scheme: Quantization, for_c_kernels: bool = False
) -> QuantizedLinear:
    if scheme == "int8" or (len(weight) % 16 and not for_c_kernels):
        return Int8Linear(weight, bias)
    packed = CpuInt4Linear if weight.is_cpu else CudaInt4Linear
    is_packed = not for_c_kernels and _kernel_works(packed, weight.device)
    return (packed if is_packed else Int4Linear)(weight, bias)


def quantize(
    model: nn.Module,
    scheme: Quantization | None,
    device: str | Callable[[str], str] | None = None,
    for_c_kernels: bool = False,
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
        if weight is None or weight.shape[0] < GROUP or weight.shape[1] % GROUP:
            continue
        weight = weight.to(device(name) if callable(device) else device)
        bias = None if module.bias is None else module.get_parameter("bias").data.to(weight.device)
        own = "int8" if name.endswith("head") else scheme
        model.set_submodule(name, quantized_linear(weight, bias, own, for_c_kernels))
    return_freed_memory()
