"""Attention that reads keys and values in place, from a pool of one-token cells.

It is flash attention's online softmax. The work is given as spans: runs of consecutive queries of
one sequence, so decodes, drafts and prefill chunks share a call. A program takes one tile of a
span's (token, query head) pairs for one KV head. With few spans, the keys are also divided among
programs (split-KV), and a second kernel merges their results.

A query sees the keys up to its own, or all before its span's horizon if those are more. That
covers encoders, and the images whose tokens see each other.

Lengths are read on the device, never on the host, so a CUDA graph can replay a call.
Float32 products use three TF32 ones (`tf32x3`), which keeps their precision on tensor cores.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

SHORT_SPAN_TOKENS = 4
LONG_SPAN_TOKENS = 128
_MAX_SPLITS = 16
_UNBOUNDED = 1 << 30  # as a window or a chunk


@triton.jit(
    do_not_specialize=["cell_count", "table_width", "window", "chunk", "splits"],
    do_not_specialize_on_alignment=["spans", "tables"],
)
def attention_kernel(
    query: tl.tensor,  # [tokens, HEADS, SIZE]
    keys: tl.tensor,  # [KV_HEADS, cell_count, SIZE]
    values: tl.tensor,  # [KV_HEADS, cell_count, VALUE_SIZE]
    out: tl.tensor,  # [tokens, HEADS, VALUE_SIZE]
    partials: tl.tensor,  # [tokens, HEADS, splits, VALUE_SIZE + 1]: a result, and its log-sum-exp
    spans: tl.tensor,  # [spans, 5]: first row, tokens, row of `tables`, first position, horizon
    tables: tl.tensor,  # [sequences, table_width]: the cell of each position
    sinks: tl.tensor,  # [HEADS], or None
    bias: tl.tensor,  # [HEADS, 2 × REACH]: by the key's distance. Or None
    cell_count: tl.int32,
    table_width: tl.int32,
    window: tl.int32,
    chunk: tl.int32,
    splits: tl.int32,
    scale: tl.float32,
    SOFTCAP: tl.constexpr,
    REACH: tl.constexpr,
    CAUSAL: tl.constexpr,  # if not, a window has two sides
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TILES: tl.constexpr,  # of each span
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_VALUE_SIZE: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    span = spans + 5 * (tl.program_id(0) // TILES)
    first_pair = tl.program_id(0) % TILES * BLOCK_ROWS
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    count = tl.load(span + 1).to(tl.int32)
    if first_pair >= count * GROUP:
        return
    table = tables + tl.load(span + 2) * table_width
    start = tl.load(span + 3).to(tl.int32)
    horizon = tl.load(span + 4).to(tl.int32)

    pair = first_pair + tl.arange(0, BLOCK_ROWS)
    is_query = pair < count * GROUP
    head = kv_head * GROUP + pair % GROUP
    row = (tl.load(span) + pair // GROUP) * HEADS + head
    position = start + pair // GROUP
    oldest = tl.maximum(position - window + 1, position - position % chunk)
    newest = tl.maximum(position, horizon - 1)
    dim = tl.arange(0, BLOCK_SIZE)
    value_dim = tl.arange(0, BLOCK_VALUE_SIZE)
    q_mask = is_query[:, None] & (dim < SIZE)[None, :]
    q = tl.load(query + row[:, None] * SIZE + dim[None, :], q_mask, 0.0)

    # The keys that some query of the tile sees, and this split's part of them.
    first = start + first_pair // GROUP
    begin = tl.maximum(first - window + 1, first - first % chunk)
    last = start + tl.minimum(count - 1, (first_pair + BLOCK_ROWS - 1) // GROUP)
    end = tl.maximum(last + 1, horizon)
    if not CAUSAL:
        newest = tl.minimum(newest, position + window - 1)
        end = tl.minimum(end, last + window)
    part = tl.cdiv(end - begin, splits * BLOCK_KEYS) * BLOCK_KEYS
    begin += split * part
    end = tl.minimum(end, begin + part)
    newest = tl.minimum(newest, end - 1)

    peak = tl.full([BLOCK_ROWS], -1e30, tl.float32)  # finite, so a row with no keys gives no NaN
    total = tl.full([BLOCK_ROWS], 0.0, tl.float32)
    if sinks is not None:  # the first split counts the sink
        peak = tl.where(split == 0, tl.load(sinks + head).to(tl.float32), peak)
        total = tl.where(split == 0, total + 1.0, total)
    result = tl.full([BLOCK_ROWS, BLOCK_VALUE_SIZE], 0.0, tl.float32)
    for block in range(begin, end, BLOCK_KEYS):
        at = block + tl.arange(0, BLOCK_KEYS)
        is_key = at < end
        cell = tl.load(table + at, is_key, 0).to(tl.int64) + kv_head.to(tl.int64) * cell_count
        k_mask = (dim < SIZE)[:, None] & is_key[None, :]
        k = tl.load(keys + cell[None, :] * SIZE + dim[:, None], k_mask, 0.0)
        scores = tl.dot(q, k, input_precision="tf32x3") * scale
        if SOFTCAP > 0:  # tanh, which only libdevice has
            scores = SOFTCAP * (1.0 - 2.0 / (tl.exp(scores * (2.0 / SOFTCAP)) + 1.0))
        if bias is not None:
            distance = tl.minimum(tl.maximum(at[None, :] - position[:, None], -REACH), REACH - 1)
            scores += tl.load(bias + head[:, None] * (2 * REACH) + REACH + distance)
        is_seen = (at[None, :] <= newest[:, None]) & (at[None, :] >= oldest[:, None])
        scores = tl.where(is_seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        decay = tl.exp(peak - new_peak)
        v_mask = is_key[:, None] & (value_dim < VALUE_SIZE)[None, :]
        v = tl.load(values + cell[:, None] * VALUE_SIZE + value_dim[None, :], v_mask, 0.0)
        result = tl.dot(weights.to(v.dtype), v, result * decay[:, None], input_precision="tf32x3")
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak

    total = tl.where(total > 0, total, 1.0)
    result = result / total[:, None]
    out_mask = is_query[:, None] & (value_dim < VALUE_SIZE)[None, :]
    if splits == 1:
        finished = result.to(out.dtype.element_ty)
        tl.store(out + row[:, None] * VALUE_SIZE + value_dim[None, :], finished, out_mask)
    else:
        partial = partials + (row * splits + split) * (VALUE_SIZE + 1)
        tl.store(partial[:, None] + value_dim[None, :], result, out_mask)
        tl.store(partial + VALUE_SIZE, peak + tl.log(total), is_query)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    partials: tl.tensor,
    out: tl.tensor,
    splits: tl.int32,
    VALUE_SIZE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_VALUE_SIZE: tl.constexpr,
) -> None:
    """One (token, head): its splits' results, weighted by their shares of the softmax."""
    row = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, BLOCK_SPLITS)
    dim = tl.arange(0, BLOCK_VALUE_SIZE)
    partial = partials + (row * splits + split) * (VALUE_SIZE + 1)
    log_sums = tl.load(partial + VALUE_SIZE, split < splits, float("-inf"))
    weights = tl.exp(log_sums - tl.max(log_sums, 0))
    mask = (split < splits)[:, None] & (dim < VALUE_SIZE)[None, :]
    results = tl.load(partial[:, None] + dim[None, :], mask, 0.0)
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + row * VALUE_SIZE + dim, merged.to(out.dtype.element_ty), dim < VALUE_SIZE)


@cache
def tile_constants(
    heads: int, kv_heads: int, size: int, value_size: int, item_bytes: int, span_tokens: int
) -> dict[str, Any]:
    """Tiles shrink as heads widen, so that they fit in the 99 KiB of shared memory of sm_86."""
    block_size, block_value_size = (max(16, triton.next_power_of_2(n)) for n in (size, value_size))
    block_keys = min(64, max(16, (16 << 10) // (max(block_size, block_value_size) * item_bytes)))
    is_short = span_tokens == SHORT_SPAN_TOKENS
    block_rows = 16 if is_short else block_keys * 4 // item_bytes
    return {
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "SIZE": size,
        "VALUE_SIZE": value_size,
        "TILES": triton.cdiv(span_tokens * heads // kv_heads, block_rows),
        "BLOCK_ROWS": block_rows,
        "BLOCK_KEYS": block_keys,
        "BLOCK_SIZE": block_size,
        "BLOCK_VALUE_SIZE": block_value_size,
        "num_warps": 4 if is_short else 8,  # with 4, a prefill's tile spills out of registers
    }


def paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    spans: Tensor,
    tables: Tensor,
    span_tokens: int,
    wanted_programs: int,
    *,
    scale: float | None = None,
    window: int | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    causal: bool = True,
    bias: Tensor | None = None,
) -> None:
    """Fills `out`. The spans must cover every row, each with at most `span_tokens`.

    The keys are split until there are about `wanted_programs`, which is what fills the GPU.
    """
    (tokens, heads, size), (_, kv_heads, value_size) = query.shape, values.shape
    if keys.shape[1:] != (kv_heads, size) or heads % kv_heads:
        raise ValueError(f"queries of {query.shape[1:]} do not suit keys of {keys.shape[1:]}")
    constants = tile_constants(heads, kv_heads, size, value_size, keys.element_size(), span_tokens)
    tiles = len(spans) * constants["TILES"]
    splits = min(_MAX_SPLITS, max(1, wanted_programs // (tiles * kv_heads)))
    partial_count = tokens * heads * splits * (value_size + 1) if splits > 1 else 1
    partials = query.new_empty(partial_count, dtype=torch.float32)
    attention_kernel[tiles, kv_heads, splits](
        query.to(keys.dtype).contiguous(),
        keys.transpose(0, 1).contiguous(),  # as the pool has them already
        values.transpose(0, 1).contiguous(),
        out,
        partials,
        spans,
        tables,
        None if sinks is None else sinks.contiguous(),
        None if bias is None else bias.contiguous(),
        len(keys),
        tables.shape[1],
        min(window or _UNBOUNDED, _UNBOUNDED),
        min(chunk or _UNBOUNDED, _UNBOUNDED),
        splits,
        float(scale or size**-0.5),
        SOFTCAP=float(softcap or 0),
        REACH=0 if bias is None else bias.shape[1] // 2,
        CAUSAL=causal,
        **constants,
        num_stages=2,
    )
    if splits > 1:
        block_size = constants["BLOCK_VALUE_SIZE"]
        merge_kernel[(tokens * heads,)](partials, out, splits, value_size, _MAX_SPLITS, block_size)
