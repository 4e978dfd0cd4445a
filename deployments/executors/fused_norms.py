"""Gives a model's RMS norms to torch's fused kernel. Written out, each takes eight launches.

A module is recognised by what it computes, so this suits any architecture.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

Norm = Callable[[Tensor], Tensor]


@torch.inference_mode()
def fuse_norms(model: nn.Module | None, undo: ExitStack) -> None:
    """Until `undo` is closed."""
    for module in model.modules() if model is not None else ():
        if fused := _fused(module):
            undo.callback(delattr, module, "forward")
            module.forward = fused


def _fused(module: nn.Module) -> Norm | None:
    weight = getattr(module, "weight", None) if "RMSNorm" in type(module).__name__ else None
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if weight is None or weight.ndim != 1 or epsilon is None or "forward" in vars(module):
        return None
    if len(inspect.signature(module.forward).parameters) != 1:  # it has a gate
        return None
    # The second row is small enough to show where epsilon is added.
    x = torch.randn(2, len(weight), generator=torch.Generator().manual_seed(0))
    x = (x * torch.tensor([[1], [epsilon**0.5]])).to(weight)
    expected, tolerance = module(x), max(1e-5, 4 * torch.finfo(x.dtype).eps)
    norms = [form(module.forward, weight, epsilon) for form in (_scaled, _scaled_from_one)]
    best = min(norms, key=lambda norm: float((norm(x) - expected).float().norm()))
    is_same = expected.dtype == x.dtype and best(x).allclose(expected, tolerance, tolerance / 100)
    return best if is_same else None


def _scaled(own: Norm, weight: Tensor, epsilon: float) -> Norm:
    fused = partial(rms_norm, normalized_shape=weight.shape, weight=weight, eps=epsilon)
    return lambda x: fused(x) if x.dtype == weight.dtype else own(x)


def _scaled_from_one(own: Norm, weight: Tensor, epsilon: float) -> Norm:
    """Gemma's form. In 16 bits, 1 + weight would lose most of the weight."""
    scale = 1 + weight.float()
    return lambda x: rms_norm(x.float(), scale.shape, scale, epsilon).to(x.dtype)
