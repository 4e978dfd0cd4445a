"""A pass over a finished model that lays its weights out for the CPU's matrix kernels."""

import platform
from collections.abc import Collection

import torch
from torch import Tensor, nn

_TUNED_FOR_ROWS = 16


class PackedLinear(nn.Module):
    """An nn.Linear whose weight is reordered once for oneDNN, instead of on every call."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.data, _TUNED_FOR_ROWS)
        self.bias = None if linear.bias is None else linear.bias.data.clone()

    def forward(self, x: Tensor) -> Tensor:
        if not x.numel():  # oneDNN refuses an empty batch
            return x.new_empty(*x.shape[:-1], self.out_features)
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")


def pack_linears(model: nn.Module, skip: Collection[nn.Module] = ()) -> None:
    """Replace each float32 nn.Linear on an x86 CPU. Anything else is left as it is.

    A head that is tied to the embedding becomes a second copy of it.
    """
    if not torch.backends.mkldnn.is_available() or platform.machine() != "x86_64":
        return
    for name, child in list(model.named_children()):
        if type(child) is not nn.Linear:
            pack_linears(child, skip)
        elif child not in skip and _is_cpu_float32(child.weight):
            setattr(model, name, PackedLinear(child))
            child.weight = nn.Parameter(torch.empty(0))  # freed now, not when the loop ends


def _is_cpu_float32(weight: Tensor) -> bool:
    plain = type(weight) is nn.Parameter  # a quantised weight is a subclass
    return plain and weight.device.type == "cpu" and weight.dtype == torch.float32
