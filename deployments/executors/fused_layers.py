"""Runs all the layers of a packed transformer through layers.c, as one call.

A model's own forward pass makes about fifty small torch calls in each layer, which in a small
model's decode step take longer than its matrix products. Activations are float32 whatever the
model's dtype, which is that of its weights and its KV cache.
"""

import ctypes
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from deployments.executors.batch import Batch
from deployments.executors.packed_linear import PackedLinear, has_dot_products
from deployments.kernels.cpu import abi
from deployments.kernels.cpu.attention import FORMATS, Layout

Activation = Literal["silu", "gelu", "gelu_tanh"]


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
    def linears(self) -> list[Any]:
        gate = [self.gate] if self.gate else []
        return [*self.projections, self.output, *gate, self.up, self.down]

    @property
    def is_packed(self) -> bool:
        return all(type(linear) is PackedLinear for linear in self.linears)


class FusedLayers:
    """Several threads may encode at once."""

    def __init__(
        self,
        layers: Sequence[Layer],
        heads: int,
        activation: Activation,
        epsilon: float,
        norm_first: bool = True,
        cache_dtype: torch.dtype = torch.float32,
    ) -> None:
        assert all(layer.is_packed for layer in layers)
        self._layers = layers  # C holds only their addresses
        self._norm_tensors: list[Tensor] = []  # and those of these
        output, qkv = layers[0].output, sum(each.out_features for each in layers[0].projections)
        self._kernels: ctypes.CDLL = output.kernels
        size = output.in_features // heads
        kv_heads = (qkv // size - heads) // 2
        self._like_key = torch.empty(0, kv_heads, size, dtype=cache_dtype)
        self._widths = {
            "spare": output.out_features,
            "qkv": qkv,
            "attended": output.in_features,
            "inner": max(layer.up.out_features for layer in layers),
            "room": max(linear.room_features for layer in layers for linear in layer.linears),
        }
        self._scratch = threading.local()
        uses_dot = cache_dtype is torch.bfloat16 and has_dot_products(self._kernels)
        self._stack = abi.Stack(
            layers=(abi.Layer * len(layers))(*map(self._describe, layers)),
            count=len(layers),
            heads=heads,
            kv_heads=kv_heads,
            size=size,
            activation=abi.ACTIVATIONS[activation],
            epsilon=epsilon,
            centred=isinstance(layers[0].mlp_norm, nn.LayerNorm),
            norm_first=norm_first,
            cache_format=abi.Format.BFLOAT16_DOT if uses_dot else FORMATS[cache_dtype],
        )

    def encode(self, x: Tensor, layout: Layout, wanted: Tensor) -> Tensor:
        """The results for the `wanted` rows, which ascend. Overwrites x, [rows, width]."""
        return self._run(x, layout, wanted, abi.Step())

    def decode(self, x: Tensor, batch: Batch, rotation: Sequence[Tensor] = ()) -> Tensor:
        """The same over the KV pool. `rotation` is cos and sin, each float32 [rows, head size].

        It fills the pool's tensors as [kv heads, cells, size], so that a head's reads are in order.
        """
        like, count = self._like_key, len(self._layers)
        cache = [each for index in range(count) for each in batch.pool.layer(index, like, like)]
        step = abi.Step(
            new_cells=batch.new_cells.data_ptr(),
            cache=(ctypes.c_void_p * len(cache))(*(each.data_ptr() for each in cache)),
            cache_cells=len(cache[0]),
        )
        if rotation:
            step.cos, step.sin = (each.data_ptr() for each in rotation)
        return self._run(x, batch.layout, batch.logit_rows, step)

    def _run(self, x: Tensor, layout: Layout, wanted: Tensor, step: abi.Step) -> Tensor:
        width = self._widths["spare"]
        if x.dtype is not torch.float32 or x.shape[1] != width or not x.is_contiguous():
            raise ValueError(f"expected contiguous float32 rows of {width}")
        scratch: dict[str, Tensor] = vars(self._scratch)
        if not scratch or len(scratch["spare"]) < len(x):  # kept: fresh pages are slow
            scratch.clear()
            scratch |= {name: x.new_empty(len(x), n) for name, n in self._widths.items()}
        for name, tensor in {"x": x, "wanted": wanted, **scratch}.items():
            setattr(step, name, tensor.data_ptr())
        step.spans, step.rows, step.wanted_count = layout.spans, len(x), len(wanted)
        self._kernels.run_layers(self._stack, step, torch.get_num_threads())
        return x[: len(wanted)]

    def _describe(self, layer: Layer) -> abi.Layer:
        return abi.Layer(
            projections=tuple(linear.address for linear in layer.projections),
            output=layer.output.address,
            gate=layer.gate and layer.gate.address,
            up=layer.up.address,
            down=layer.down.address,
            attention_norm=self._norm(layer.attention_norm),
            mlp_norm=self._norm(layer.mlp_norm),
            query_norm=self._norm(layer.query_norm),
            key_norm=self._norm(layer.key_norm),
            window=layer.window or 0,
        )

    def _norm(self, module: nn.Module | None) -> abi.Norm:
        norm = abi.Norm()
        for name in ("weight", "bias"):
            if (tensor := getattr(module, name, None)) is not None:
                self._norm_tensors.append(tensor.detach().float().contiguous())
                setattr(norm, name, self._norm_tensors[-1].data_ptr())
        return norm
