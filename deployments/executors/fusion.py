"""Gives a model's layers their fused Triton kernels, one kind at a time, each after a check."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from torch import nn

from deployments.executors.device_check import Check, fault_on_device
from deployments.executors.eager import TorchExecutor
from deployments.executors.fused_norms import fuse_norms
from deployments.executors.torch_layers import TorchAttention, TorchMlp, TorchNorm
from deployments.kernels.cuda.add_norm import add_norm
from deployments.kernels.cuda.gated_activation import gated_activation
from deployments.kernels.cuda.rotate_and_store import rotate_and_store
from deployments.protocol.specs import Share

KERNELS: dict[str, tuple[type[nn.Module], Callable[..., object]]] = {
    "norms": (TorchNorm, add_norm),
    "rotation": (TorchAttention, rotate_and_store),
    "activation": (TorchMlp, gated_activation),
}


def fuse_layers(model: nn.Module | None, check: Check, share: Share) -> list[str]:
    """Keeps each kind with which the model passes `check`. Returns what was lost, and why."""
    parts: dict[str, Callable[..., None]] = {n: partial(_give, *k) for n, k in KERNELS.items()}
    if not isinstance(model, TorchExecutor):
        parts = {"norms": fuse_norms}  # transformers' modules
    lost = []
    for name, fuse in parts.items():
        undo = ExitStack()
        fault = fault_on_device(partial(fuse, model, undo), share) or fault_on_device(check, share)
        if fault:
            undo.close()
            lost.append(f"no fused {name}: {fault}")
    return lost


def _give(
    kind: type[nn.Module], kernel: Callable[..., object], model: nn.Module, undo: ExitStack
) -> None:
    for module in (each for each in model.modules() if isinstance(each, kind)):
        module.kernel = kernel  # type: ignore[assignment]  # each kind declares its own
        undo.callback(delattr, module, "kernel")
