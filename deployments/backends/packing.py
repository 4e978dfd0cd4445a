"""A pass over a finished model that lays its weights out for the CPU kernel in linear.c."""

import ctypes
from collections.abc import Collection
from ctypes import c_int, c_int64, c_void_p

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from deployments.backends.cpu_kernels import load_kernels
from deployments.backends.quantization import Int8Linear


class _Weights(ctypes.Structure):
    _fields_ = (
        ("panels", c_void_p),
        ("bias", c_void_p),
        ("scales", c_void_p),
        ("inputs", c_int64),
        ("outputs", c_int64),
        ("weight_bytes", c_int64),
    )


class PackedLinear(nn.Module):
    """Computes in float32. A row's result does not depend on the other rows, even in rounding."""

    def __init__(self, linear: nn.Linear | Int8Linear, kernels: ctypes.CDLL) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.weight = torch.empty(0)  # some models read its dtype
        columns = c_int.in_dll(kernels, "panel_columns").value
        padding = -self.out_features % columns
        weight = linear.codes if isinstance(linear, Int8Linear) else _narrowest(linear.weight.data)
        self.panels = _panels(pad(weight, (0, 0, 0, padding)) if padding else weight, columns)
        bias = torch.zeros(self.out_features) if linear.bias is None else linear.bias.data
        scales = linear.scales.float() if isinstance(linear, Int8Linear) else torch.empty(0)
        self.bias, self.scales = pad(bias, (0, padding)), pad(scales, (0, padding))
        self._weights = _Weights(
            *(each.data_ptr() for each in (self.panels, self.bias, self.scales)),
            self.in_features,
            self.out_features,
            weight.element_size(),
        )
        self.address = ctypes.addressof(self._weights)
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


def _panels(weight: Tensor, columns: int) -> Tensor:
    """[out, in] in the order in which linear.c's `widen` reads it."""
    halves = weight.reshape(-1, 2, columns // 2, weight.shape[1])  # [panel, half, lane, input]
    if weight.element_size() == 1:  # a word holds both halves of two inputs
        return halves.unflatten(3, (-1, 2)).permute(0, 3, 2, 4, 1).contiguous()
    return halves.permute((0, 3, 2, 1) if weight.element_size() == 2 else (0, 3, 1, 2)).contiguous()


def pack_linears(model: nn.Module, skip: Collection[nn.Module] = ()) -> None:
    """Replace each plain or int8 linear layer that computes in float32 on the CPU.

    A head that is tied to the embedding becomes a second copy of it.
    """
    for name in [name for name, _ in model.named_children()]:  # each is freed once it is replaced
        child = model.get_submodule(name)
        if not isinstance(child, nn.Linear | Int8Linear):
            pack_linears(child, skip)
        elif child not in skip and _is_cpu_float32(child) and (kernels := load_kernels()):
            setattr(model, name, PackedLinear(child, kernels))


def _is_cpu_float32(linear: nn.Linear | Int8Linear) -> bool:
    if isinstance(linear, Int8Linear):
        return linear.codes.is_cpu and linear.dtype == torch.float32
    plain = type(linear) is nn.Linear and type(linear.weight) is nn.Parameter  # not a library's own
    return plain and linear.weight.is_cpu and linear.weight.dtype == torch.float32
