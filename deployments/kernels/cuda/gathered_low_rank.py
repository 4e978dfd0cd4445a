"""Adds each row's own adapter to a merged product, in two launches for any mix of adapters.

The work is given as spans: runs of rows with one adapter. A span has the address of its adapter's
directory, which has the addresses and the rank of each matrix's factors. All of that is read on the
device, so a CUDA graph can replay a call for adapters that were loaded after its capture.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from deployments.protocol.budgets import ADAPTER_SPAN_ROWS, MOST_GATHERED_RANK

_BLOCKS = {"BLOCK_ROWS": ADAPTER_SPAN_ROWS, "BLOCK_RANK": 16, "BLOCK_WIDTH": 256}
_SPLITS, _MOST_SPLIT_ROWS = 8, 512  # few rows would not fill the GPU, so their inputs are split


@triton.jit(do_not_specialize=["first_matrix"], do_not_specialize_on_alignment=["spans"])
def shrink_kernel(
    x: tl.tensor,  # [rows, INPUTS]
    low: tl.tensor,  # float32 [rows, MATRICES, SPLITS, MOST_RANK]
    spans: tl.tensor,  # [spans, 3]: first row, count of rows, address of the directory
    first_matrix: tl.int32,
    INPUTS: tl.constexpr,
    MATRICES: tl.constexpr,
    SPLITS: tl.constexpr,
    MOST_RANK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """low = x @ A.T, for one span, one matrix and one part of the inputs."""
    span, matrix, split = spans + 3 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    count = tl.load(span + 1)
    if count == 0:
        return
    entry = tl.load(span + 2).to(spans.dtype) + 3 * (first_matrix + matrix)
    a, rank = tl.multiple_of(tl.load(entry).to(x.dtype), 16), tl.load(entry + 2).to(tl.int32)
    offset = tl.arange(0, BLOCK_ROWS)[:, None]
    row, is_row = tl.load(span) + offset, offset < count
    target = low + ((row * MATRICES + matrix) * SPLITS + split) * MOST_RANK
    for first_rank in range(0, rank, BLOCK_RANK):
        r = first_rank + tl.arange(0, BLOCK_RANK)[None, :]
        result = tl.full([BLOCK_ROWS, BLOCK_RANK], 0.0, tl.float32)
        for block in range(split * BLOCK_WIDTH, INPUTS, SPLITS * BLOCK_WIDTH):
            at = block + tl.arange(0, BLOCK_WIDTH)
            left = tl.load(x + row * INPUTS + at[None, :], is_row & (at < INPUTS)[None, :], 0.0)
            right = tl.load(a + r * INPUTS + at[:, None], (r < rank) & (at < INPUTS)[:, None], 0.0)
            result = tl.dot(left, right, result, input_precision="tf32x3")
        tl.store(target + r, result, is_row)


@triton.jit(do_not_specialize=["first_matrix"], do_not_specialize_on_alignment=["spans"])
def expand_kernel(
    y: tl.tensor,  # [rows, FIRST + SECOND + THIRD]: the matrices' outputs
    low: tl.tensor,
    spans: tl.tensor,
    first_matrix: tl.int32,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    MATRICES: tl.constexpr,
    SPLITS: tl.constexpr,
    MOST_RANK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """y += low @ B.T, for one span, one matrix and one block of its outputs."""
    span, matrix = spans + 3 * tl.program_id(0), tl.program_id(1)
    outputs = tl.where(matrix == 0, FIRST, tl.where(matrix == 1, SECOND, THIRD))
    count, block = tl.load(span + 1), tl.program_id(2) * BLOCK_WIDTH
    if (count == 0) | (block >= outputs):
        return
    entry = tl.load(span + 2).to(spans.dtype) + 3 * (first_matrix + matrix)
    b, rank = tl.multiple_of(tl.load(entry + 1).to(y.dtype), 16), tl.load(entry + 2).to(tl.int32)
    if rank == 0:
        return
    offset = tl.arange(0, BLOCK_ROWS)[:, None]
    row, is_row = tl.load(span) + offset, offset < count
    column = block + tl.arange(0, BLOCK_WIDTH)[None, :]
    before = tl.where(matrix == 0, 0, tl.where(matrix == 1, FIRST, FIRST + SECOND))
    target, mask = y + row * (FIRST + SECOND + THIRD) + before + column, is_row & (column < outputs)
    source = low + (row * MATRICES + matrix) * (SPLITS * MOST_RANK)
    result = tl.load(target, mask, 0.0).to(tl.float32)
    for first_rank in range(0, rank, BLOCK_RANK):
        r = first_rank + tl.arange(0, BLOCK_RANK)
        left = tl.full([BLOCK_ROWS, BLOCK_RANK], 0.0, tl.float32)
        for split in tl.static_range(SPLITS):
            left += tl.load(source + split * MOST_RANK + r[None, :], is_row, 0.0)
        is_factor = (r < rank)[:, None] & (column < outputs)
        right = tl.load(b + r[:, None] * outputs + column, is_factor, 0.0)
        result = tl.dot(left.to(right.dtype), right, result, input_precision="tf32x3")
    tl.store(target, result.to(y.dtype.element_ty), mask)


def add_low_rank(
    spans: Tensor, y: Tensor, x: Tensor, first_matrix: int, outputs: Sequence[int]
) -> None:
    """y has the products of x with up to three matrices, side by side, and is contiguous.

    Their entries in a directory start at `first_matrix`. An entry is the address of A as
    [rank, inputs], that of B.T as [rank, outputs], and the rank, which may be 0.
    """
    (rows, inputs), matrices, width = x.shape, len(outputs), _BLOCKS["BLOCK_WIDTH"]
    splits = min(_SPLITS, triton.cdiv(inputs, width)) if rows <= _MOST_SPLIT_ROWS else 1
    low = x.new_empty(rows, matrices, splits, MOST_GATHERED_RANK, dtype=torch.float32)
    shared = {"MATRICES": matrices, "SPLITS": splits, "MOST_RANK": MOST_GATHERED_RANK} | _BLOCKS
    shrink_kernel[len(spans), matrices, splits](
        x.contiguous(), low, spans, first_matrix, inputs, **shared, num_stages=2
    )
    expand_kernel[len(spans), matrices, triton.cdiv(max(outputs), width)](
        y, low, spans, first_matrix, *outputs, *[0] * (3 - matrices), **shared, num_stages=1
    )
