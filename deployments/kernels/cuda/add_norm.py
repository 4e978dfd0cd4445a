"""A residual sum and its RMS or layer norm, in one pass over each row. It computes in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_ELEMENTS = 2048  # narrow rows share a program


@triton.jit(do_not_specialize=["rows"])
def add_norm_kernel(
    x: tl.tensor,  # [rows, WIDTH]
    addend: tl.tensor,  # the same, or None
    gain: tl.tensor,  # [WIDTH]
    bias: tl.tensor,  # the same, or None
    total: tl.tensor,  # [rows, WIDTH]: written only if there is an addend
    normed: tl.tensor,  # [rows, WIDTH]
    rows: tl.int32,
    epsilon: tl.float32,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.arange(0, BLOCK_WIDTH)[None, :]
    at, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
    own = tl.load(x + at, mask, 0.0)
    if addend is not None:  # the norm is of the rounded sum, as in the model's own code
        own = (own.to(tl.float32) + tl.load(addend + at, mask, 0.0).to(tl.float32)).to(own.dtype)
        tl.store(total + at, own, mask)
    wide = own.to(tl.float32)
    if CENTRED:
        wide = tl.where(mask, wide - tl.sum(wide, 1)[:, None] / WIDTH, 0.0)
    wide *= tl.rsqrt(tl.sum(wide * wide, 1)[:, None] / WIDTH + epsilon)
    wide *= tl.load(gain + column, column < WIDTH, 0.0).to(tl.float32)
    if bias is not None:
        wide += tl.load(bias + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(normed + at, wide.to(own.dtype), mask)


def add_norm(
    x: Tensor,
    addend: Tensor | None,
    gain: Tensor,
    bias: Tensor | None,
    epsilon: float,
    centred: bool,
) -> tuple[Tensor, Tensor]:
    """x + addend, and its norm over the last axis."""
    x, width = x.contiguous(), x.shape[-1]
    total, normed = x if addend is None else torch.empty_like(x), torch.empty_like(x)
    rows, block_width = x.numel() // width, triton.next_power_of_2(width)
    block_rows = max(1, _TILE_ELEMENTS // block_width)
    add_norm_kernel[(triton.cdiv(rows, block_rows),)](
        x,
        None if addend is None else addend.contiguous(),
        gain,
        bias,
        total,
        normed,
        rows,
        float(epsilon),
        centred,
        width,
        block_rows,
        block_width,
        num_warps=min(16, block_rows * block_width // 512),
    )
    return total, normed
