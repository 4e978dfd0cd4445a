"""A pass over a finished model that lays its weights out for the CPU kernel in linear.c."""

import ctypes
import mmap
from collections.abc import Callable, Collection
from contextlib import suppress
from ctypes import c_int, c_int64, c_void_p

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from deployments.kernels.cpu.build import load_kernels, why_no_kernels
from deployments.specs import Share
from deployments.torch_runtime.quantization import Int8Linear
from deployments.torch_runtime.trial import KernelReport

_FLOAT32, _BFLOAT16, _INT8, _Q8 = range(4)  # as in kernels.h
_REGION_BYTES = 256 << 20
_ALIGNMENT_BYTES = 64


class _Weights(ctypes.Structure):
    _fields_ = (
        ("panels", c_void_p),
        ("bias", c_void_p),
        ("scales", c_void_p),
        ("inputs", c_int64),
        ("outputs", c_int64),
        ("format", c_int),
    )


class Packer:
    """Packs one model's layers side by side in huge pages, which are read a fifth faster."""

    def __init__(self, kernels: ctypes.CDLL) -> None:
        self._kernels = kernels
        self._columns = c_int.in_dll(kernels, "panel_columns").value
        self._free = memoryview(b"")

    def pack(
        self, weight: Tensor, bias: Tensor | None, scales: Tensor | None = None
    ) -> "PackedLinear":
        """`weight` is [out, in]. If int8, it has `scales`: [out], or [out, in / 32] as in Q8_0."""
        outputs, inputs = weight.shape
        padding = -outputs % self._columns
        if scales is None:
            weight, scales = _narrowest(weight), torch.empty(0)
            layout = _FLOAT32 if weight.dtype is torch.float32 else _BFLOAT16
        elif scales.ndim == 1:
            layout, scales = _INT8, pad(scales.float(), (0, padding))
        else:
            layout, scales = _Q8, self._panels(scales.float())
            weight = weight.view(torch.int16)  # the codes of two inputs stay side by side
        panels = self._panels(weight)
        bias = pad(torch.zeros(outputs) if bias is None else bias, (0, padding))
        addresses = (each.data_ptr() for each in (panels, bias, scales))
        weights = _Weights(*addresses, inputs, outputs, layout)
        return PackedLinear(self._kernels, weights, panels, bias, scales)

    def _panels(self, matrix: Tensor) -> Tensor:
        """[out, in] in the order in which the kernel reads it."""
        if padding := -len(matrix) % self._columns:
            matrix = pad(matrix, (0, 0, 0, padding))
        halves = matrix.unflatten(0, (-1, 2, self._columns // 2))  # [panel, half, lane, input]
        shares_words = matrix.dtype is torch.bfloat16
        ordered = halves.permute((0, 3, 2, 1) if shares_words else (0, 3, 1, 2))
        room = torch.frombuffer(self._take(matrix.nbytes), dtype=matrix.dtype)
        return room.view(ordered.shape).copy_(ordered)

    def _take(self, size_bytes: int) -> memoryview:
        if len(self._free) < size_bytes:  # what is left was never touched, so it takes no memory
            region = mmap.mmap(-1, max(size_bytes, _REGION_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(OSError):  # a kernel without huge pages
                region.madvise(mmap.MADV_HUGEPAGE)
            self._free = memoryview(region)
        taken = self._free[:size_bytes]
        self._free = self._free[size_bytes + -size_bytes % _ALIGNMENT_BYTES :]
        return taken


class PackedLinear(nn.Module):
    """Computes in float32. A row's result does not depend on the other rows, even in rounding."""

    def __init__(self, kernels: ctypes.CDLL, weights: _Weights, *tensors: Tensor) -> None:
        super().__init__()
        self.in_features, self.out_features = weights.inputs, weights.outputs
        self.weight = torch.empty(0)  # some models read its dtype
        self.panels, self.bias, self.scales = tensors  # `weights` holds only their addresses
        self._weights = weights
        self.address = ctypes.addressof(weights)
        self._multiply = kernels.linear
        self._multiply.argtypes = (c_void_p, c_void_p, c_void_p, c_int64, c_int)

    def forward(self, x: Tensor) -> Tensor:
        *leading, inputs = x.shape
        if inputs != self.in_features or x.dtype is not torch.float32 or not x.is_cpu:
            raise ValueError(f"expected float32 rows of {self.in_features}, on the CPU")
        x = x.contiguous()
        y = x.new_empty((*leading, self.out_features))
        rows = x.numel() // inputs
        self._multiply(self.address, x.data_ptr(), y.data_ptr(), rows, torch.get_num_threads())
        return y


def _narrowest(weight: Tensor) -> Tensor:
    narrow = weight.to(torch.bfloat16)
    return narrow if torch.equal(narrow.float(), weight) else weight


def pack_model(
    model: nn.Module, share: Share, run: Callable[[], object] | None = None
) -> KernelReport:
    """Packs the linear layers if the share and the machine allow it.

    With `run`, only those that it calls: a model may read the others' weights itself.
    """
    if share.kernels == "plain":
        return KernelReport("plain", "the config says `kernels: plain`")
    if share.device != "cpu":
        return KernelReport("plain", "Fleetserve has no GPU kernels for this model")
    if reason := why_no_kernels():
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
    """Replace each plain or int8 linear layer that computes in float32 on the CPU.

    A head that is tied to the embedding becomes a second copy of it.
    """
    modules = model.named_modules(remove_duplicate=False)
    names = [name for name, module in modules if module not in skip and _can_pack(module)]
    if not names or not (kernels := load_kernels()):
        return
    packer = Packer(kernels)
    for name in names:  # each is freed once it is replaced
        linear = model.get_submodule(name)
        if isinstance(linear, Int8Linear):
            model.set_submodule(name, packer.pack(linear.codes, linear.bias, linear.scales))
        elif isinstance(linear, nn.Linear):  # else its parent is shared, and it is packed already
            bias = None if linear.bias is None else linear.bias.data
            model.set_submodule(name, packer.pack(linear.weight.data, bias))


def _can_pack(module: nn.Module) -> bool:
    if isinstance(module, Int8Linear):
        return module.codes.is_cpu and module.dtype == torch.float32
    if type(module) is not nn.Linear or type(module.weight) is not nn.Parameter:
        return False  # not linear, or a library's own kind
    return module.weight.is_cpu and module.weight.dtype == torch.float32
