"""Runs all the layers of a packed transformer through layers.c, as one call.

A model's own forward pass makes about fifty small torch calls in each layer, which in a small
model's decode step take longer than its matrix products.
"""

import ctypes
from collections.abc import Sequence
from ctypes import c_float, c_int, c_int64, c_void_p
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from deployments.kernels.cpu.attention import Layout
from deployments.kernels.cpu.build import load_kernels
from deployments.torch_runtime.packed_linear import PackedLinear
from deployments.torch_runtime.paged_kv import Batch

Activation = Literal["silu", "gelu", "gelu_tanh"]
_FINISHES: dict[Activation, int] = {"silu": 3, "gelu": 4, "gelu_tanh": 5}  # as in kernels.h


@dataclass(frozen=True)
class Layer:
    """The modules of one layer. Its norms are all torch's LayerNorm, or all RMS norms."""

    projections: Sequence[Any]  # query, key and value, or one that holds all three
    output: Any
    up: Any
    down: Any
    attention_norm: nn.Module
    mlp_norm: nn.Module
    gate: Any = None
    query_norm: nn.Module | None = None
    key_norm: nn.Module | None = None
    window: int | None = None

    @property
    def is_packed(self) -> bool:
        linears = *self.projections, self.output, self.gate or self.up, self.up, self.down
        return all(type(linear) is PackedLinear for linear in linears)


class _Layer(ctypes.Structure):
    _fields_ = (
        ("projections", c_void_p * 3),
        ("linears", c_void_p * 4),
        ("norms", c_void_p * 8),
        ("window", c_int64),
    )


class _Stack(ctypes.Structure):
    _fields_ = (
        ("layers", ctypes.POINTER(_Layer)),
        ("counts", c_int64 * 4),
        ("activation", c_int),
        ("epsilon", c_float),
        ("centred", c_int),
        ("norm_first", c_int),
    )


class _Step(ctypes.Structure):
    _fields_ = (
        ("tensors", c_void_p * 5),
        ("indexes", c_void_p * 3),
        ("counts", c_int64 * 3),
        ("rotation", c_void_p * 2),
        ("new_cells", c_void_p),
        ("cache", ctypes.POINTER(c_void_p)),
    )


def _describe(layer: Layer) -> _Layer:
    norms = layer.attention_norm, layer.mlp_norm, layer.query_norm, layer.key_norm
    tensors = [getattr(norm, name, None) for norm in norms for name in ("weight", "bias")]
    return _Layer(
        tuple(linear.address for linear in layer.projections),
        tuple(each and each.address for each in (layer.output, layer.gate, layer.up, layer.down)),
        tuple(None if tensor is None else tensor.data_ptr() for tensor in tensors),
        layer.window or 0,
    )


class FusedLayers:
    """One thread uses it at a time."""

    def __init__(
        self,
        layers: Sequence[Layer],
        heads: int,
        activation: Activation,
        epsilon: float,
        norm_first: bool = True,
    ) -> None:
        kernels = load_kernels()
        assert kernels and all(layer.is_packed for layer in layers)
        self._run_layers = kernels.run_layers
        self._layers = layers  # C holds only their addresses
        output, qkv = layers[0].output, sum(each.out_features for each in layers[0].projections)
        size = output.in_features // heads
        kv_heads = (qkv // size - heads) // 2
        self._like_key = torch.empty(0, kv_heads, size)
        inner = max(layer.up.out_features for layer in layers)
        self._widths = output.out_features, qkv, output.in_features, inner
        self._scratch: list[Tensor] = []
        self._stack = _Stack(
            (_Layer * len(layers))(*map(_describe, layers)),
            (len(layers), heads, kv_heads, size),
            _FINISHES[activation],
            epsilon,
            isinstance(layers[0].mlp_norm, nn.LayerNorm),
            norm_first,
        )

    def encode(self, x: Tensor, layout: Layout, wanted: Tensor) -> Tensor:
        """The results for the `wanted` rows, which ascend. Overwrites x, [rows, width]."""
        return self._run(x, layout, wanted, _Step())

    def decode(self, x: Tensor, batch: Batch, rotation: Sequence[Tensor] = ()) -> Tensor:
        """The same over the KV pool. `rotation` is cos and sin, each [rows, head size]."""
        like, count = self._like_key, len(self._layers)
        cache = [each.data_ptr() for i in range(count) for each in batch.pool.layer(i, like, like)]
        step = _Step(
            rotation=tuple(each.data_ptr() for each in rotation),
            new_cells=batch.new_cells.data_ptr(),
            cache=(c_void_p * len(cache))(*cache),
        )
        return self._run(x, batch.layout, batch.logit_rows, step)

    def _run(self, x: Tensor, layout: Layout, wanted: Tensor, step: _Step) -> Tensor:
        if x.dtype is not torch.float32 or x.shape[1] != self._widths[0] or not x.is_contiguous():
            raise ValueError(f"expected contiguous float32 rows of {self._widths[0]}")
        if not self._scratch or len(self._scratch[0]) < len(x):  # kept: fresh pages are slow
            self._scratch = [x.new_empty(len(x), width) for width in self._widths]
        step.tensors = tuple(each.data_ptr() for each in (x, *self._scratch))
        step.indexes = wanted.data_ptr(), layout.spans.ctypes.data, layout.cells.ctypes.data
        step.counts = len(x), len(wanted), len(layout.spans)
        self._run_layers(ctypes.byref(self._stack), ctypes.byref(step), torch.get_num_threads())
        return x[: len(wanted)]
