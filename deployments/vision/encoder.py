"""Runs a tower over an image's patches, in slices of about equal work.

A layer first gives every patch its query, key and value. After that, each piece of the patches
can attend and pass the MLP alone. So however large the image, a slice is short.
"""

import math
from collections.abc import Generator, Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from deployments.executors.checkpoint import Checkpoint
from deployments.executors.executor import Angles
from deployments.executors.torch_layers import ACTIVATIONS, norm_module, rotate
from deployments.models.description import Attention, Matrix, Mlp, Norm, row_flops
from deployments.models.tower import Layer, Merger, Tower
from deployments.sizing.vision import PIECE_PATCHES
from deployments.vision.operations import Span, TorchOperations, cut_spans
from deployments.vision.patches import PatchEmbedding, PatchOrder
from deployments.vision.processors import Processor

_PIECE_STEP = 96  # the queries of one task in attention.c


class Encoder(nn.Module):
    def __init__(
        self,
        tower: Tower,
        checkpoint: Checkpoint,
        processor: Processor,
        operations: TorchOperations,
        slice_flops: float = math.inf,
    ) -> None:
        super().__init__()
        self._tower, self._operations, self._slice_flops = tower, operations, slice_flops
        self._spent_flops = 0.0
        builder = _Builder(checkpoint, operations)
        self.embedding = PatchEmbedding(tower, checkpoint, processor, operations)
        self.angles = tower.rotary and Angles(tower.rotary, checkpoint)
        self.norm_in, self.norm_out = builder.norm(tower.norm_in), builder.norm(tower.norm_out)
        self.layers = [_Layer(each, builder) for each in tower.layers]
        mergers = (tower.merger, *filter(None, (each.deepstack for each in tower.layers)))
        self.mergers = [_Merger(each, builder) for each in mergers]
        self.parts = nn.ModuleList([*self.layers, *self.mergers])  # so that sleep finds the weights
        self.to(operations.device)

    def encode(self, patches: Tensor, grid: tuple[int, int]) -> Generator[None, None, Tensor]:
        """An `Encoding`, from a processor's patches and the rows and columns of a tile's tokens."""
        operations, (count, width) = self._operations, self._tower.vector_shape
        order = PatchOrder(self._tower, grid, operations.device)
        shape = count, len(patches), math.prod(grid), width
        vectors = torch.empty(shape, dtype=operations.dtype, device=operations.device)
        together = max(1, PIECE_PATCHES[operations.device] // patches.shape[1])
        for tiles, out in zip(patches.split(together), vectors.split(together, 1), strict=True):
            yield from self._encode_tiles(tiles.to(operations.device), order, out)
        return vectors.flatten(1, 2)

    def _encode_tiles(self, tiles: Tensor, order: PatchOrder, out: Tensor) -> Iterator[None]:
        tower, (count, length, values) = self._tower, tiles.shape
        x = out.new_empty(count, length, tower.width)
        for rows in self._pieces(length, flops := 2 * count * values * tower.width):
            yield from self._pace((rows.stop - rows.start) * flops)
            x[:, rows] = self.norm_in(self.embedding(tiles, order, rows))
        x, rotation = x.flatten(0, 1), None
        if self.angles:
            places = order.places.repeat(count, 1)
            rotation = self.angles(places[:, 0], grid_offsets=places).to(x.dtype)
        heads = x.new_empty(3, self.layers[0].heads, len(x), tower.width // self.layers[0].heads)
        deepstack = zip(self.mergers[1:], out[1:], strict=True)
        for described, layer in zip(tower.layers, self.layers, strict=True):
            lengths = order.window_lengths if described.in_windows else [length]
            yield from self._run_layer(layer, x, heads, rotation, lengths * count)
            if described.deepstack:
                yield from self._merge(*next(deepstack), x, order, nn.Identity())
        yield from self._merge(self.mergers[0], out[0], x, order, self.norm_out)

    def _run_layer(
        self, layer: "_Layer", x: Tensor, heads: Tensor, rotation: Tensor | None, lengths: list[int]
    ) -> Iterator[None]:
        for rows in self._pieces(len(x), layer.projection_flops):
            yield from self._pace((rows.stop - rows.start) * layer.projection_flops)
            layer.project(x[rows], None if rotation is None else rotation[rows], heads[:, :, rows])
        flops = layer.other_flops + 4 * max(lengths) * x.shape[1]
        for spans in cut_spans(lengths, self._piece_patches(flops)):
            own = x[spans[0].queries.start : spans[-1].queries.stop]
            yield from self._pace(len(own) * flops)
            layer.update(own, heads, spans)

    def _merge(
        self, merger: "_Merger", out: Tensor, x: Tensor, order: PatchOrder, norm: nn.Module
    ) -> Iterator[None]:
        """Into `out`, which is [tiles, tokens, width]."""
        squares = x.view(len(out), -1, self._tower.merge**2, x.shape[1])
        most = max(1, self._piece_patches(merger.flops // squares.shape[2]) // squares.shape[2])
        for own, tokens in zip(squares.split(most, 1), order.tokens.split(most), strict=True):
            yield from self._pace(len(out) * len(tokens) * merger.flops)
            out[:, tokens] = merger(norm(own))

    def _pieces(self, patches: int, patch_flops: int) -> Iterator[slice]:
        most = self._piece_patches(patch_flops)
        return (slice(start, min(patches, start + most)) for start in range(0, patches, most))

    def _piece_patches(self, patch_flops: int) -> int:
        fitting = min(self._slice_flops / patch_flops, PIECE_PATCHES[self._operations.device])
        return max(1, int(fitting) // _PIECE_STEP) * _PIECE_STEP

    def _pace(self, flops: int) -> Iterator[None]:
        """Ends the slice, unless it has room for this much more work."""
        if self._spent_flops and self._spent_flops + flops > self._slice_flops:
            self._spent_flops = 0
            yield
        self._spent_flops += flops


class _Builder:
    def __init__(self, checkpoint: Checkpoint, operations: TorchOperations) -> None:
        self.operations, self._checkpoint = operations, checkpoint

    def norm(self, norm: Norm | None) -> nn.Module:
        return norm_module(norm, replace(self._checkpoint, dtype=self.operations.dtype))

    def linear(self, *matrices: Matrix) -> nn.Module:
        """Their outputs lie side by side."""
        stored = [self._checkpoint.stored(each) for each in matrices]
        biases = [each.bias for each in stored if each.bias is not None]
        weight = torch.cat([each.data for each in stored])
        return self.operations.linear(weight, torch.cat(biases) if biases else None)


class _Layer(nn.Module):
    def __init__(self, layer: Layer, builder: _Builder) -> None:
        super().__init__()
        a, mlp = layer.attention.body, layer.mlp.body
        assert isinstance(a, Attention) and a.key and a.value and isinstance(mlp, Mlp)
        self.heads, self._scale, self._operations = a.heads, a.scale, builder.operations
        self.attention_norm = builder.norm(layer.attention.norm_in)
        self.qkv, self.output = builder.linear(a.query, a.key, a.value), builder.linear(a.output)
        self.mlp_norm, self._activation = builder.norm(layer.mlp.norm_in), mlp.activation
        self.gate, self.down = builder.linear(mlp.gate), builder.linear(mlp.down)
        self.up = mlp.up and builder.linear(mlp.up)
        self.projection_flops = row_flops((a.query, a.key, a.value))
        self.other_flops = row_flops((a.output, mlp))

    def project(self, x: Tensor, rotation: Tensor | None, heads: Tensor) -> None:
        """Into `heads`: [query, key and value, heads, patches, size]."""
        projected = self.qkv(self.attention_norm(x)).view(len(x), 3, self.heads, -1)
        projected = projected.permute(1, 2, 0, 3)
        turned = projected[:2]
        heads[:2] = turned if rotation is None else rotate(turned, rotation[:, 0], rotation[:, 1])
        heads[2] = projected[2]

    def update(self, x: Tensor, heads: Tensor, spans: list[Span]) -> None:
        do = self._operations
        do.add(self.output, do.attend(heads, spans, self._scale), x)
        do.add(self.down, do.activate(self.gate, self.up, self._activation, self.mlp_norm(x)), x)


class _Merger(nn.Module):
    def __init__(self, merger: Merger, builder: _Builder) -> None:
        super().__init__()
        self._merger, self.flops = merger, row_flops(merger)
        self.norm = builder.norm(merger.norm)
        self.linears = nn.ModuleList(builder.linear(each.matrix) for each in merger.layers)

    def forward(self, squares: Tensor) -> Tensor:
        """From [tiles, tokens, patches, width]."""
        merger = self._merger
        if merger.joins == "mean":
            x = self.norm(squares.mean(2))
        elif merger.norm and merger.norm.size != squares.shape[3]:
            x = self.norm(squares.flatten(2))
        else:
            x = self.norm(squares)
            x = (x.transpose(2, 3) if merger.joins == "by_channel" else x).flatten(2)
        for dense, linear in zip(merger.layers, self.linears, strict=True):
            x = ACTIVATIONS[dense.activation](linear(x)) if dense.activation else linear(x)
        return x
