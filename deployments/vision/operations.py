"""A tower's products and attention: on the C kernels, or in plain torch on any device."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from deployments.executors.packed_linear import Packer
from deployments.executors.torch_layers import ACTIVATIONS
from deployments.executors.weights import Weights, to_int16
from deployments.kernels.cpu.attention import Layout
from deployments.models.description import Activation


class Span(NamedTuple):
    """Neighbouring patches, and all those that they attend to."""

    queries: range
    keys: range


def cut_spans(lengths: Iterable[int], most: int) -> Iterator[list[Span]]:
    """Tiles or windows that lie end to end, in pieces of up to `most` patches."""
    piece: list[Span] = []
    start = 0
    for length in lengths:
        keys = range(start, start := start + length)
        for first in range(0, length, most):
            queries = keys[first : first + most]
            if piece and queries.stop - piece[0].queries.start > most:
                yield piece
                piece = []
            piece.append(Span(queries, keys))
    yield piece


class TorchOperations:
    def __init__(self, dtype: torch.dtype, device: str) -> None:
        self.dtype, self.device = dtype, device  # of activations

    def linear(self, weight: Tensor, bias: Tensor | None) -> nn.Module:
        module = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        module.weight = self._parameter(weight)
        if bias is not None:
            module.bias = self._parameter(bias)
        return module

    def add(self, linear: Any, x: Tensor, y: Tensor) -> None:
        """y += linear(x)"""
        y += linear(x)

    def activate(self, gate: Any, up: Any, activation: Activation, x: Tensor) -> Tensor:
        """activation(gate(x)), times up(x) if there is that."""
        inner = ACTIVATIONS[activation](gate(x))
        return inner.mul_(up(x)) if up else inner

    def attend(self, heads: Tensor, spans: Sequence[Span], scale: float) -> Tensor:
        """From [query, key and value, heads, patches, size] to [the spans' patches, width]."""
        results = []
        for _, group in groupby(spans, lambda span: tuple(map(len, span))):
            alike = list(group)
            runs = zip(*((each.queries, each.keys, each.keys) for each in alike), strict=True)
            query, key, value = (
                x[:, run[0].start : run[-1].stop].unflatten(1, (len(alike), -1)).transpose(0, 1)
                for x, run in zip(heads, runs, strict=True)
            )
            out = scaled_dot_product_attention(query, key, value, scale=scale)
            results.append(out.transpose(1, 2).flatten(2).flatten(0, 1))
        return torch.cat(results)

    def _parameter(self, tensor: Tensor) -> nn.Parameter:
        return nn.Parameter(tensor.to(self.device, self.dtype, copy=True), requires_grad=False)


class KernelOperations(TorchOperations):
    def __init__(self, packer: Packer, in_int16: bool = False) -> None:
        super().__init__(torch.float32, "cpu")
        self._packer, self._in_int16 = packer, in_int16

    def linear(self, weight: Tensor, bias: Tensor | None) -> nn.Module:
        if self._in_int16:
            return self._packer.pack(to_int16(weight, bias, self._packer.kernels.INT16_LENGTH))
        return self._packer.pack(Weights.of_floats(weight, bias))

    def add(self, linear: Any, x: Tensor, y: Tensor) -> None:
        linear.multiply(x, y, "ADD")

    def activate(self, gate: Any, up: Any, activation: Activation, x: Tensor) -> Tensor:
        gate.multiply(x, inner := x.new_empty(len(x), gate.out_features), activation.upper())
        if up:
            up.multiply(x, inner, "SCALE")
        return inner

    def attend(self, heads: Tensor, spans: Sequence[Span], scale: float) -> Tensor:
        query, keys, values = heads.transpose(1, 2)
        own = query[spans[0].queries.start : spans[-1].queries.stop]
        layout = Layout((len(s.queries), np.arange(s.keys.start, s.keys.stop)) for s in spans)
        out = layout.attend(self._packer.kernels, own, keys, values, scale, causal=False)
        return out.flatten(1)
