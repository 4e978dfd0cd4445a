"""A pass over a finished model that lays its weights out for the CPU kernel in linear.c.

Packing frees the original weights, so each format has its trial against torch beforehand.
"""

import ctypes
import logging
from collections.abc import Callable, Collection
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from deployments.executors.quantization import Int8Linear
from deployments.executors.trial import KernelReport, mismatch
from deployments.executors.weight_memory import WeightMemory
from deployments.kernels.cpu.abi import CHUNK, Format, Weights
from deployments.kernels.cpu.attention import FORMATS
from deployments.kernels.cpu.build import load_kernels, why_no_kernels
from deployments.protocol.specs import Share

logger = logging.getLogger(__name__)


class Packer:
    """Packs the layers of one model."""

    def __init__(self, kernels: ctypes.CDLL, dot_products: bool = False) -> None:
        """With `dot_products`, a bfloat16 layer rounds its input to bfloat16 too."""
        self._kernels = kernels
        self._bfloat16 = Format.BFLOAT16_DOT if dot_products else Format.BFLOAT16
        self._columns = ctypes.c_int.in_dll(kernels, "panel_columns").value
        self._memory = WeightMemory()

    def pack(
        self, weight: Tensor, bias: Tensor | None, scales: Tensor | None = None
    ) -> "PackedLinear":
        """`weight` is [out, in]. If int8, it has `scales`: [out], or [out, in / 32] as in Q8_0."""
        outputs, inputs = weight.shape
        padding = -outputs % self._columns
        if inputs % CHUNK:
            weight = pad(weight, (0, -inputs % CHUNK))
        if scales is not None and scales.ndim == 1:
            layout, scales = Format.INT8, pad(scales.float(), (0, padding))
            panels = self._panels(weight)
        elif scales is not None:
            layout, scales = Format.Q8, self._panels(scales.float())
            panels = self._paired_panels(weight)
        elif weight.dtype is torch.bfloat16:
            layout, panels = self._bfloat16, self._paired_panels(weight)
        elif (narrow := _exactly_in_bfloat16(weight)) is not None:
            layout, panels = Format.BFLOAT16, self._paired_panels(narrow)
        else:
            layout, panels = Format.FLOAT32, self._panels(weight)
        bias = pad(torch.zeros(outputs) if bias is None else bias.float(), (0, padding))
        weights = Weights(
            panels=panels.data_ptr(),
            bias=bias.data_ptr(),
            scales=None if scales is None else scales.data_ptr(),
            inputs=inputs,
            outputs=outputs,
            format=layout,
        )
        return PackedLinear(self._kernels, weights, panels, bias, scales, self._memory)

    def _paired_panels(self, matrix: Tensor) -> Tensor:
        """The same with the weights of two inputs side by side."""
        pair = torch.int32 if matrix.element_size() == 2 else torch.int16
        return self._panels(matrix.contiguous().view(pair)).view(matrix.dtype)

    def _panels(self, matrix: Tensor) -> Tensor:
        """[out, in] as [panel, in, column], the order in which the kernel reads it."""
        if padding := -len(matrix) % self._columns:
            matrix = pad(matrix, (0, 0, 0, padding))
        ordered = matrix.unflatten(0, (-1, self._columns)).transpose(1, 2)
        room = torch.frombuffer(self._memory.take(matrix.nbytes), dtype=matrix.dtype)
        return room.view(ordered.shape).copy_(ordered)


class PackedLinear(nn.Module):
    """Sums in float32. A row's result does not depend on the other rows, even in rounding."""

    def __init__(
        self,
        kernels: ctypes.CDLL,
        weights: Weights,
        panels: Tensor,
        bias: Tensor,
        scales: Tensor | None,
        memory: WeightMemory,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = weights.inputs, weights.outputs
        self.room_features = weights.inputs + -weights.inputs % CHUNK  # of the kernel's copy of x
        self.weight = torch.empty(0)  # some models read its dtype
        self.panels, self.bias, self.scales = panels, bias, scales  # `weights` has their addresses
        self.kernels, self.format = kernels, Format(weights.format)
        self._weights = weights
        self._memory = memory  # sleep finds it here
        self.address = ctypes.addressof(weights)

    def forward(self, x: Tensor) -> Tensor:
        *leading, inputs = x.shape
        if inputs != self.in_features or x.dtype not in FORMATS or not x.is_cpu:
            raise ValueError(f"expected bfloat16 or float32 rows of {self.in_features}, on the CPU")
        wide, rows = x.float().contiguous(), x.numel() // inputs
        room = wide.new_empty(rows, self.room_features)
        y = wide.new_empty((*leading, self.out_features))
        addresses = (each.data_ptr() for each in (wide, room, y))
        self.kernels.linear(self._weights, *addresses, rows, torch.get_num_threads())
        return y.to(x.dtype)


def _exactly_in_bfloat16(weight: Tensor) -> Tensor | None:
    """Storing such weights narrow halves the traffic, and changes no bit of the result."""
    bits = weight.detach().view(torch.int32).numpy()
    return None if np.bitwise_or.reduce(bits, axis=None) & 0xFFFF else weight.bfloat16()


@cache
def linear_fault(kernels: ctypes.CDLL, dot_products: bool = False) -> str | None:
    """The trial of each format of weights, on numbers that all of them hold exactly."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(-127, 128, (50, 2 * CHUNK), generator=generator, dtype=torch.int8)
    bias, packer = torch.randn(50, generator=generator), Packer(kernels, dot_products)
    for weight, scales in (
        (codes + 0.001, None),
        (codes.bfloat16(), None),
        (codes, torch.ones(50)),
        (codes, torch.ones(50, 2)),
    ):
        layer = packer.pack(weight, bias, scales)
        # New rows each time, or a kernel that writes nothing could pass on the last one's result.
        x = torch.randn(23, 2 * CHUNK, generator=generator).bfloat16().float()
        expected = x.double() @ weight.double().T + bias
        if fault := mismatch(layer(x), expected, True, f"{layer.format.name} products"):
            return fault
    return None


@cache
def has_dot_products(kernels: ctypes.CDLL) -> bool:
    """Whether this processor has fast bfloat16 dot products, and they pass the trial."""
    if not ctypes.c_int.in_dll(kernels, "has_bfloat16_dot").value:
        return False
    if fault := linear_fault(kernels, dot_products=True):
        logger.warning("Widening bfloat16 weights in place of dot products: %s", fault)
    return fault is None


def why_not_packed() -> str | None:
    """Why no model can be packed on this machine, if so."""
    kernels = load_kernels()
    return linear_fault(kernels) if kernels else why_no_kernels()


def why_plain(share: Share) -> str | None:
    """The same for a model with this share."""
    if share.kernels == "plain":
        return "the config says `kernels: plain`"
    if share.device != "cpu":
        return "Fleetserve has no GPU kernels for this model"
    return why_not_packed()


def pack_model(
    model: nn.Module, share: Share, run: Callable[[], object] | None = None
) -> KernelReport:
    """Packs the linear layers if the share and the machine allow it.

    With `run`, only those that it calls: a model may read the others' weights itself.
    """
    if reason := why_plain(share):
        return KernelReport("plain", reason)
    pack_linears(model, skip=_uncalled(model, run) if run else ())
    if not any(isinstance(each, PackedLinear) for each in model.modules()):
        return KernelReport("plain", "they take no linear layer of this model's type or dtype")
    return KernelReport("cpu", None)


def _uncalled(model: nn.Module, run: Callable[[], object]) -> set[nn.Module]:
    uncalled = {each for each in model.modules() if _can_pack(each)}
    hooks = [each.register_forward_hook(lambda m, *_: uncalled.discard(m)) for each in uncalled]
    try:
        run()
    finally:
        for hook in hooks:
            hook.remove()
    return uncalled


def pack_linears(model: nn.Module, skip: Collection[nn.Module] = ()) -> None:
    """Replace each plain or int8 linear layer that computes in float32 or bfloat16 on the CPU.

    A head that is tied to the embedding becomes a second copy of it.
    """
    modules = model.named_modules(remove_duplicate=False)
    names = [name for name, module in modules if module not in skip and _can_pack(module)]
    if not names or not (kernels := load_kernels()):
        return
    packer = Packer(kernels, has_dot_products(kernels))
    for name in names:  # each is freed once it is replaced
        linear = model.get_submodule(name)
        if isinstance(linear, Int8Linear):
            packed, dtype = packer.pack(linear.codes, linear.bias, linear.scales), linear.dtype
        elif isinstance(linear, nn.Linear):
            bias = None if linear.bias is None else linear.bias.data
            packed, dtype = packer.pack(linear.weight.data, bias), linear.weight.dtype
        else:  # its parent is shared, and it is packed already
            continue
        packed.weight = packed.weight.to(dtype)
        model.set_submodule(name, packed)
    # One tensor left in a mapped checkpoint would keep all of the file in the process's memory.
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter and not parameter.untyped_storage().resizable():
            parameter.data = parameter.data.clone()


def _can_pack(module: nn.Module) -> bool:
    if isinstance(module, Int8Linear):
        return module.codes.is_cpu and module.dtype in FORMATS
    if type(module) is not nn.Linear or type(module.weight) is not nn.Parameter:
        return False  # not linear, or a library's own kind
    return module.weight.is_cpu and module.weight.dtype in FORMATS
