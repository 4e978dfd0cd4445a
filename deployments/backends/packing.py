"""A pass over a finished model that lays its weights out for the CPU kernel in linear.c."""

import ctypes
from collections.abc import Collection
from ctypes import c_int, c_int64, c_void_p

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from deployments.backends.cpu_kernels import load_kernels


class _Weights(ctypes.Structure):
    _fields_ = (
        ("panels", c_void_p),
        ("bias", c_void_p),
        ("inputs", c_int64),
        ("outputs", c_int64),
        ("narrow", c_int64),
    )


class PackedLinear(nn.Module):
    """A float32 nn.Linear. A row's result does not depend on the other rows, even in rounding."""

    def __init__(self, linear: nn.Linear, kernels: ctypes.CDLL) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.weight = torch.empty(0)  # some models read its dtype
        columns = c_int.in_dll(kernels, "panel_columns").value
        padding = -self.out_features % columns
        weight = linear.weight.data.to(torch.bfloat16)
        if not (narrow := torch.equal(weight.float(), linear.weight.data)):
            weight = linear.weight.data
        weight = pad(weight, (0, 0, 0, padding)) if padding else weight
        halves = weight.reshape(-1, 2, columns // 2, self.in_features)
        # [panel, input, half, lane]; if narrow, a lane's two halves share a word.
        self.panels = halves.permute((0, 3, 2, 1) if narrow else (0, 3, 1, 2)).contiguous()
        bias = torch.zeros(self.out_features) if linear.bias is None else linear.bias.data
        self.bias = pad(bias, (0, padding))
        self._weights = _Weights(
            self.panels.data_ptr(),
            self.bias.data_ptr(),
            self.in_features,
            self.out_features,
            narrow,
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


def pack_linears(model: nn.Module, skip: Collection[nn.Module] = ()) -> None:
    """Replace each float32 nn.Linear on the CPU. Anything else is left as it is.

    A head that is tied to the embedding becomes a second copy of it.
    """
    for name, child in list(model.named_children()):
        if type(child) is not nn.Linear:
            pack_linears(child, skip)
        elif child not in skip and _is_cpu_float32(child.weight) and (kernels := load_kernels()):
            setattr(model, name, PackedLinear(child, kernels))
            child.weight = nn.Parameter(torch.empty(0))  # freed now, not when the loop ends


def _is_cpu_float32(weight: Tensor) -> bool:
    plain = type(weight) is nn.Parameter  # a quantised weight is a subclass
    return plain and weight.device.type == "cpu" and weight.dtype == torch.float32
