"""What a vision tower computes, as plain data, in the parts that describe language models.

An image is cut into tiles, and a tile into patches, which attend to each other. Each square of
`merge` by `merge` patches then becomes one token of the language model.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from deployments.models.description import Block, Dense, Matrix, Norm, Rotary, Vector, parts


@dataclass(frozen=True)
class Merger:
    """From a square of patches to a token's vector."""

    layers: tuple[Dense, ...]
    norm: Norm | None = None  # of each patch, or of a whole square if it is that wide
    joins: Literal["by_patch", "by_channel", "mean"] = "by_patch"  # a mean comes before the norm


@dataclass(frozen=True)
class Layer:
    attention: Block
    mlp: Block
    in_windows: bool = False
    deepstack: Merger | None = None  # its result is added after a layer of the language model


@dataclass(frozen=True)
class Tower:
    processor: Literal["idefics3", "smolvlm", "qwen2_vl", "gemma3", "pixtral"]
    token_id: int  # of the tokens whose embeddings it replaces
    patch_pixels: int  # along a side
    merge: int
    most_patches: int  # in a tile
    patches: Vector  # [width, channels, ..., pixels, pixels]. A still image repeats along time
    layers: tuple[Layer, ...]
    merger: Merger
    most_tiles: int = 1
    patch_bias: Vector | None = None
    positions: Vector | None = None  # [side × side, width], resampled to a tile's patches
    resampling: Literal["bilinear", "buckets"] = "bilinear"
    rotary: Rotary | None = None  # its `axes` are 1 for a patch's row, and 2 for its column
    window: int = 0  # tokens along a side
    norm_in: Norm | None = None
    norm_out: Norm | None = None

    @property
    def width(self) -> int:
        return self.patches.shape[0]

    @property
    def most_tokens(self) -> int:
        return self.most_tiles * self.most_patches // self.merge**2

    @property
    def vector_shape(self) -> tuple[int, int]:
        """How many vectors a token gets, and their width."""
        deepstack = sum(each.deepstack is not None for each in self.layers)
        return 1 + deepstack, self.merger.layers[-1].matrix.outputs

    @property
    def parameters(self) -> int:
        return sum(self._sizes())

    def _sizes(self) -> Iterator[int]:
        yield from (math.prod(each.shape) for each in parts(self, Vector))
        yield from ((each.inputs + each.bias) * each.outputs for each in parts(self, Matrix))
