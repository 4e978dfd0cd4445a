"""Builds a model's image reader, on the C kernels if they match plain torch at load."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deployments.engine.interfaces import STEP_TOKENS, Tokenizer
from deployments.executors.checkpoint import Checkpoint
from deployments.executors.packed_linear import Packer, new_packer
from deployments.executors.verify import mismatch, verify
from deployments.models.description import Description, Experts, require, row_flops
from deployments.models.tower import Tower
from deployments.protocol.specs import Share
from deployments.sizing.vision import cache_bytes
from deployments.vision.encoder import Encoder
from deployments.vision.operations import KernelOperations, TorchOperations
from deployments.vision.processors import Processor, load_processor
from deployments.vision.reader import ImageReader

_PROBE_PATCHES = 140  # more than a block of keys in attention.c


@dataclass(frozen=True)
class LoadedVision:
    reader: ImageReader
    encoder: Encoder
    cache_bytes: int  # for the engine's cache of encoded images
    slow_reason: str | None  # why it is not on the C kernels, though the language model is


@torch.inference_mode()
def load_vision(
    tower: Tower,
    checkpoint: Checkpoint,
    folder: Path,
    config: Mapping[str, Any],
    tokenizer: Tokenizer,
    share: Share,
    uses_kernels: bool,
) -> LoadedVision:
    """`checkpoint` has the language model's description, and reads the tower's tensors.

    Raises Inexact or LoadError.
    """
    processor = load_processor(tower, folder, config, lambda i: tokenizer.piece(i).decode())
    for token in (processor.token, processor.placeholder):
        require(token in tokenizer.added_tokens, f"its tokenizer has no image token {token!r}")
    # The C executor takes vectors in float32.
    operations = TorchOperations(torch.float32 if uses_kernels else checkpoint.dtype, share.device)
    fast, fault = _verified_kernels(tower, checkpoint, processor) if uses_kernels else (None, None)
    if fast:
        operations, fault = fast(), None
    slice_flops = STEP_TOKENS[share.device] * _token_flops(checkpoint.description)
    encoder = Encoder(tower, checkpoint, processor, operations, slice_flops)
    slow_reason = fault and f"its vision tower runs on torch: {fault}"
    reader = ImageReader(processor, encoder, tower.token_id)
    return LoadedVision(reader, encoder, cache_bytes(tower, share), slow_reason)


def _verified_kernels(
    tower: Tower, checkpoint: Checkpoint, processor: Processor
) -> tuple[Callable[[], KernelOperations] | None, str | None]:
    """On a layer of each kind, and a tile of noise."""
    kinds = {(each.in_windows, each.deepstack is None): each for each in tower.layers}
    small, merge = replace(tower, layers=tuple(kinds.values())), tower.merge
    grid = 5, -(-_PROBE_PATCHES // (5 * merge**2))
    shape = 1, grid[0] * grid[1] * merge**2, 3 * tower.patch_pixels**2
    patches = torch.randint(256, shape, generator=torch.Generator().manual_seed(0)).byte()

    def vectors(operations: TorchOperations) -> Tensor:
        try:
            next(Encoder(small, checkpoint, processor, operations).encode(patches, grid))
        except StopIteration as done:
            return done.value.flatten(0, 1)
        raise AssertionError("an encoder without a limit takes one slice")

    expected = vectors(TorchOperations(torch.float32, "cpu"))

    best, is_exact = new_packer(checkpoint.dtype), checkpoint.dtype is torch.float32

    def operations(dot_products: bool = False, in_int16: bool = False) -> KernelOperations:
        return KernelOperations(Packer(best.kernels, dot_products), in_int16)

    candidates: list[Callable[[], KernelOperations]] = [operations]
    if best.dot_products:
        candidates.insert(0, partial(operations, dot_products=True))
    elif best.kernels.has_int16_dot and not is_exact:
        candidates.insert(0, partial(operations, in_int16=True))
    return verify(candidates, lambda own: mismatch(vectors(own()), expected, is_exact, "vectors"))


def _token_flops(description: Description) -> float:
    idle = (row_flops(each.mlps[each.top_k :]) for each in description.bodies(Experts))
    return row_flops(description.blocks) - sum(idle)
