"""The order in which a tower takes a tile's patches, and their first states."""

import math

import torch
from torch import Tensor, nn

from deployments.executors.checkpoint import Checkpoint
from deployments.models.tower import Tower
from deployments.vision.operations import TorchOperations
from deployments.vision.processors import Processor


class PatchOrder:
    """Token by token. In a tower with windows it is window by window, and the largest first."""

    def __init__(self, tower: Tower, grid: tuple[int, int], device: str) -> None:
        (rows, columns), merge = grid, tower.merge
        tokens, self.window_lengths = torch.arange(rows * columns), []
        if side := tower.window:
            windows = tokens // columns // side * columns + tokens % columns // side
            _, index, sizes = windows.unique(return_inverse=True, return_counts=True)
            tokens = (index - sizes[index] * len(sizes)).argsort(stable=True)
            self.window_lengths = sorted((sizes * merge**2).tolist(), reverse=True)
        token, within = (
            tokens.repeat_interleave(merge**2),
            torch.arange(merge**2).repeat(len(tokens)),
        )
        row = token // columns * merge + within // merge
        column = token % columns * merge + within % merge
        self.sides = rows * merge, columns * merge  # in patches
        self.tokens = tokens.to(device)  # the index of each in the processor's order
        self.patches = (token * merge**2 + within).to(device)  # likewise
        self.places = torch.stack([torch.zeros_like(row), row, column], 1).to(device)  # see `axes`


class PatchEmbedding(nn.Module):
    gain: Tensor
    offset: Tensor
    positions: Tensor | None

    def __init__(
        self,
        tower: Tower,
        checkpoint: Checkpoint,
        processor: Processor,
        operations: TorchOperations,
    ) -> None:
        super().__init__()
        self._dtype, self._resampling = operations.dtype, tower.resampling
        weight, pixels = checkpoint.vector(tower.patches), tower.patch_pixels**2
        over_time = weight.view(tower.width, 3, -1, pixels).sum(2).flatten(1)
        self.linear = operations.linear(over_time, checkpoint.optional(tower.patch_bias))
        mean, std = (
            torch.tensor(each, dtype=torch.float32).expand(3).repeat_interleave(pixels)
            for each in (processor.mean, processor.std)
        )
        self.register_buffer("gain", processor.scale / std)
        self.register_buffer("offset", -mean / std)
        self.register_buffer("positions", checkpoint.optional(tower.positions))

    def forward(self, tiles: Tensor, order: PatchOrder, rows: slice) -> Tensor:
        """[tiles, those of their patches, width]"""
        pixels = tiles[:, order.patches[rows]] * self.gain + self.offset
        x: Tensor = self.linear(pixels.to(self._dtype))
        if self.positions is None:
            return x
        side = math.isqrt(len(self.positions))
        taps = _bilinear if self._resampling == "bilinear" else _bucket
        places = order.places[rows, 1:].unbind(1)
        of_rows, of_columns = (taps(*each, side) for each in zip(places, order.sides, strict=True))
        for row, row_weight in of_rows:
            for column, column_weight in of_columns:
                x += self.positions[row * side + column] * (row_weight * column_weight)[:, None]
        return x


def _bilinear(places: Tensor, size: int, side: int) -> list[tuple[Tensor, Tensor]]:
    """Along one axis: places in the table, and their weights. The corners are aligned."""
    exact = places.float() * (side - 1) / max(size - 1, 1)
    below = exact.long()
    return [(below, 1 - exact.frac()), ((below + 1).clamp(max=side - 1), exact.frac())]


def _bucket(places: Tensor, size: int, side: int) -> list[tuple[Tensor, Tensor]]:
    """With transformers' own float32 steps, since rounding decides where a border's patch goes."""
    borders = torch.arange(1 / side, 1.0, 1 / side).to(places.device)
    fractions = places.float() * (1.0 / torch.tensor(size))
    return [(torch.bucketize(fractions, borders, right=True), torch.ones_like(fractions))]
