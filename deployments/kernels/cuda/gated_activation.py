"""activation(gate) × up, from the two halves of one merged product. It computes in float32."""

import triton
import triton.language as tl
from torch import Tensor

from deployments.models.description import Activation

_BLOCK = 1024


@triton.jit(do_not_specialize=["rows"])
def gated_activation_kernel(
    gate_up: tl.tensor,  # [rows, 2 × WIDTH]
    out: tl.tensor,  # [rows, WIDTH]
    rows: tl.int32,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    at, mask = gate_up + row * (2 * WIDTH) + column, (row < rows) & (column < WIDTH)
    gate = tl.load(at, mask, 0.0).to(tl.float32)
    up = tl.load(at + WIDTH, mask, 0.0).to(tl.float32)
    if ACTIVATION == "silu":
        factor = tl.sigmoid(gate)
    elif ACTIVATION == "gelu":
        factor = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        factor = tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    else:
        tl.static_assert(ACTIVATION == "clamped_silu")
        gate = tl.minimum(gate, 7.0)
        up = tl.minimum(tl.maximum(up, -7.0), 7.0) + 1.0
        factor = tl.sigmoid(1.702 * gate)
    tl.store(out + row * WIDTH + column, (gate * factor * up).to(out.dtype.element_ty), mask)


def gated_activation(gate_up: Tensor, activation: Activation) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    block_width = min(_BLOCK, triton.next_power_of_2(width))
    block_rows = _BLOCK // block_width
    gated_activation_kernel[triton.cdiv(rows, block_rows), triton.cdiv(width, block_width)](
        gate_up.contiguous(), out, rows, activation, width, block_rows, block_width
    )
    return out
