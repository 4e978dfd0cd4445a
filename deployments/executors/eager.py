"""The torch executor: for a GPU, for a CPU without the C kernels, and as their reference."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from deployments.adapters.lora import Factors, Lora
from deployments.executors.batch import Batch
from deployments.executors.checkpoint import Checkpoint
from deployments.executors.executor import Executor, Layer
from deployments.executors.low_rank import AdapterWeights, directory_of, joined, torch_factors
from deployments.executors.quantization import quantized_linear
from deployments.executors.torch_layers import (
    Context,
    Linear,
    Projection,
    TorchAttention,
    TorchExperts,
    TorchMlp,
    TorchNorm,
    add_and_norm,
    norm_module,
)
from deployments.executors.torch_recurrent import TorchDeltaNet, TorchShortConv
from deployments.executors.weights import Weights, slabs
from deployments.models import description as d


class TorchExecutor(Executor):
    def __init__(
        self, checkpoint: Checkpoint, device: str = "cpu", slots: int = 0, expands: bool = False
    ) -> None:
        """With `expands`, it computes in float32 with just the weights that the C executor has."""
        self._expands = checkpoint if expands else None
        checkpoint = replace(checkpoint, dtype=torch.float32) if expands else checkpoint
        self._tied: dict[d.Matrix, Tensor] = {}
        super().__init__(checkpoint, checkpoint.dtype, device, slots)

        self._matrices: list[d.Matrix] = []  # the blocks', in the order of an adapter's directory

        def linear(*matrices: d.Matrix) -> Projection:
            first_index = len(self._matrices)
            self._matrices += matrices
            return Projection(self._merged(checkpoint, *matrices), matrices, first_index)

        blocks = self.description.blocks
        self.blocks = nn.ModuleList(_Block(b, checkpoint, linear).to(device) for b in blocks)
        self.norm = norm_module(self.description.norm, checkpoint).to(device)
        self._rotary_indexes = {id(r): self.rotaries.index(r) for r in self.description.rotaries}

    @property
    def has_float_weights(self) -> bool:
        """With `expands`: whether the C executor would hold every matrix as floats."""
        layers = (each for each in self.modules() if isinstance(each, _ExpandingLinear))
        return all(part.is_float for layer in layers for part in layer.parts)

    def load_adapter(self, lora: Lora) -> AdapterWeights:
        return self.adapter_of(lora.factors())

    def adapter_of(self, factors: Iterable[Factors]) -> AdapterWeights:
        own = torch_factors(factors, self.dtype, self.device)
        return AdapterWeights(own, directory=directory_of(own, self._matrices, self.device))

    def _linear(self, checkpoint: Checkpoint, matrix: d.Matrix) -> Layer:
        module = self._merged(checkpoint, matrix)
        if type(module) is nn.Linear and not checkpoint.scheme_of(matrix):
            self._tied[matrix] = module.weight
        return self._own(module)

    def _table(self, checkpoint: Checkpoint, matrix: d.Matrix) -> Layer:
        if (weight := self._tied.pop(matrix, None)) is None:
            stored = (self._expands or checkpoint).table(matrix)
            weight = stored.floats().to(self.device, self.dtype, copy=True)
        return self._own(nn.Embedding.from_pretrained(weight))

    def _merged(self, checkpoint: Checkpoint, *matrices: d.Matrix) -> nn.Module:
        """Each moves to the device as it is quantised, so a GPU never holds all the floats."""
        if self._expands:
            return _ExpandingLinear([self._expands.matrix(each) for each in matrices])
        parts = [checkpoint.stored(each) for each in matrices]
        weight = torch.cat([each.floats().to(self.device, self.dtype) for each in parts])
        bias = None
        if any(each.bias is not None for each in parts):
            biases = [torch.zeros(len(p.data)) if p.bias is None else p.bias for p in parts]
            bias = torch.cat([each.to(self.device, self.dtype) for each in biases])
        if scheme := checkpoint.scheme_of(matrices[0]):
            return quantized_linear(weight, bias, scheme)
        module = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        module.weight = nn.Parameter(weight, requires_grad=False)
        if bias is not None:
            module.bias = nn.Parameter(bias, requires_grad=False)
        return module

    def _run_blocks(
        self, x: Tensor, batch: Batch, rotations: list[Tensor], per_layer: Tensor | None
    ) -> Tensor:
        angles = [each.to(x.dtype) for each in rotations]
        by_rotary = {key: angles[index] for key, index in self._rotary_indexes.items()}
        context = Context(batch, self.states, by_rotary, per_layer, joined(batch.adapters))
        addend = None
        for index, block in enumerate(self.blocks):
            x, addend = block(x, addend, context)
            if batch.deepstack is not None and index % 2 and index // 2 < len(batch.deepstack):
                x = x + batch.deepstack[index // 2]  # a layer is two blocks
        addend = None if addend is None else addend.index_select(0, batch.logit_rows)
        return add_and_norm(x.index_select(0, batch.logit_rows), addend, self.norm)[1]


class _ExpandingLinear(nn.Module):
    """Holds no copy of its weights: each call expands them to float32, a slab at a time."""

    def __init__(self, parts: list[Weights]) -> None:
        super().__init__()
        self.parts = parts

    def forward(self, x: Tensor) -> Tensor:
        cut = (p[rows] for p in self.parts for rows in slabs(len(p.data), p.inputs, x.device))
        biased = ((each.floats().float(), 0 if each.bias is None else each.bias) for each in cut)
        return torch.cat([x @ weight.T + bias for weight, bias in biased], dim=1)


class _Branch(nn.Module):
    """norm_out(body(x)). Its caller applies `norm_in`, which may be one kernel with a sum."""

    def __init__(self, block: d.Block, checkpoint: Checkpoint, linear: Linear) -> None:
        super().__init__()
        self.norm_in = norm_module(block.norm_in, checkpoint)
        self.body = _BODIES[type(block.body)](block.body, checkpoint, linear)
        self.norm_out = norm_module(block.norm_out, checkpoint)

    def forward(self, x: Tensor, context: Context, residual: Tensor) -> Tensor:
        more = [residual] if isinstance(self.body, TorchExperts | _Parallel) else []
        out: Tensor = self.norm_out(self.body(x, context, *more))
        return out


class _Block(nn.Module):
    scale: Tensor | None

    def __init__(self, block: d.Block, checkpoint: Checkpoint, linear: Linear) -> None:
        super().__init__()
        self.branch = _Branch(block, checkpoint, linear)
        self.norm_sum = norm_module(block.norm_sum, checkpoint)
        self.register_buffer("scale", checkpoint.optional(block.scale))

    def forward(
        self, x: Tensor, addend: Tensor | None, context: Context
    ) -> tuple[Tensor, Tensor | None]:
        """Its input and its output are each a sum, which is left to the norm that reads it."""
        x, normed = add_and_norm(x, addend, self.branch.norm_in)
        addend = self.branch(normed, context, x)
        if self.scale is None and not isinstance(self.norm_sum, TorchNorm):
            return x, addend
        _, x = add_and_norm(x, addend, self.norm_sum)
        return x if self.scale is None else x.mul_(self.scale), None


class _Parallel(nn.Module):
    def __init__(self, parallel: d.Parallel, checkpoint: Checkpoint, linear: Linear) -> None:
        super().__init__()
        self.branches = nn.ModuleList(_Branch(b, checkpoint, linear) for b in parallel.blocks)

    def forward(self, x: Tensor, context: Context, residual: Tensor) -> Tensor:
        branches: Iterable[Any] = self.branches
        return torch.stack([each(each.norm_in(x), context, residual) for each in branches]).sum(0)


_BODIES: dict[type, Any] = {
    d.Attention: TorchAttention,
    d.ShortConv: TorchShortConv,
    d.DeltaNet: TorchDeltaNet,
    d.Mlp: TorchMlp,
    d.Experts: TorchExperts,
    d.Parallel: _Parallel,
}
