"""The cutoff of top-p sampling, found by a search over values where torch would sort the row.

Non-negative floats are ordered as their bits are. So each pass over a row weighs three candidate
cutoffs, and settles two more bits. Sums are taken in a fixed order: a row always gets one answer.
"""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 8192
_WARPS = 16


@triton.jit
def nucleus_kernel(
    weights: tl.tensor,  # [rows, width], from 0 to 1
    needed: tl.tensor,  # [rows]
    cutoffs: tl.tensor,  # [rows]
    width: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    mass = tl.load(needed + row)
    cutoff = tl.full([], 0, tl.int32)
    for settled in range(tl.where(mass > 0, 15, 0)):  # 1.0 has 30 bits
        step = 1 << (28 - 2 * settled)
        low = tl.full([BLOCK], 0.0, tl.float32)
        middle = tl.full([BLOCK], 0.0, tl.float32)
        high = tl.full([BLOCK], 0.0, tl.float32)
        for start in tl.range(0, width, BLOCK, loop_unroll_factor=2):
            at = start + tl.arange(0, BLOCK)
            weight = tl.load(weights + row * width + at, at < width, 0.0)
            bits = weight.to(tl.int32, bitcast=True)
            low += tl.where(bits >= cutoff + step, weight, 0.0)
            middle += tl.where(bits >= cutoff + 2 * step, weight, 0.0)
            high += tl.where(bits >= cutoff + 3 * step, weight, 0.0)
        enough = (tl.sum(low, 0) >= mass).to(tl.int32) + (tl.sum(middle, 0) >= mass).to(tl.int32)
        cutoff += step * (enough + (tl.sum(high, 0) >= mass).to(tl.int32))
    tl.store(cutoffs + row, cutoff.to(tl.float32, bitcast=True))


def search_nucleus(weights: Tensor, needed: Tensor) -> Tensor:
    """Each row's largest cutoff that keeps its `needed` mass, or 0 if that is 0. All float32."""
    cutoffs = needed.new_empty(needed.shape)
    nucleus_kernel[(len(weights),)](
        weights.contiguous(),
        needed.contiguous(),
        cutoffs,
        weights.shape[1],
        _BLOCK,
        num_warps=_WARPS,
    )
    return cutoffs
