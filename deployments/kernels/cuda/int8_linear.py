"""Float rows times int8 weights, which are widened in registers and so are read once, as bytes.

torch's CUDA kernel for this computes each output in one thread, in float32, without tensor cores.
"""

import triton
import triton.language as tl
from torch import Tensor

MAX_ROWS = 256
"""With more, the product is bound by arithmetic, and cuBLAS on expanded weights is the better."""

BLOCKS = {"BLOCK_OUT": 32, "BLOCK_IN": 128}


@triton.jit(do_not_specialize=["rows"])
def int8_linear_kernel(
    x: tl.tensor,  # [rows, inputs]
    codes: tl.tensor,  # [outputs, inputs]
    scales: tl.tensor,  # [outputs]
    out: tl.tensor,  # [rows, outputs]
    rows: tl.int32,
    inputs: tl.int32,
    outputs: tl.int32,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.program_id(1).to(tl.int64) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    is_row = (row < rows)[:, None]
    is_column = (column < outputs)[None, :]
    result = tl.full([BLOCK_ROWS, BLOCK_OUT], 0.0, tl.float32)
    for block in range(0, inputs, BLOCK_IN):
        at = block + tl.arange(0, BLOCK_IN)
        left = tl.load(
            x + row[:, None] * inputs + at[None, :], is_row & (at < inputs)[None, :], 0.0
        )
        right = tl.load(
            codes + column[None, :] * inputs + at[:, None], is_column & (at < inputs)[:, None], 0
        )
        result = tl.dot(left, right.to(left.dtype), result, input_precision="tf32x3")
    result *= tl.load(scales + column[None, :], is_column, 0.0)
    finished = result.to(out.dtype.element_ty)
    tl.store(out + row[:, None] * outputs + column[None, :], finished, is_row & is_column)


def int8_linear(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """x @ (codes * scales[:, None]).T, for at least one row and float32 scales."""
    rows, (outputs, inputs) = len(x), codes.shape
    out = x.new_empty(rows, outputs)
    block_rows = 16 if rows <= 32 or x.element_size() > 2 else 64
    grid = triton.cdiv(rows, block_rows), triton.cdiv(outputs, BLOCKS["BLOCK_OUT"])
    int8_linear_kernel[grid](
        x.contiguous(), codes, scales, out, rows, inputs, outputs, block_rows, **BLOCKS
    )
    return out
