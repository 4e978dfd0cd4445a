"""All that lies between the QKV product and attention, in one launch.

Each head gets its RMS norm and its rotation, in float32. Queries go to a new tensor, and keys and
values to their cells of the pool. A program takes a tile of (row, head) pairs of one of the three.
"""

import triton
import triton.language as tl
from torch import Tensor

from deployments.models.description import Attention

_TILE_ELEMENTS = 2048


@triton.jit
def _prepare_heads(
    source: tl.tensor,  # the first head of the first row
    target: tl.tensor,
    cells: tl.tensor,  # None: the target is [rows, HEADS, SIZE]
    gain: tl.tensor,  # None: no norm
    angles: tl.tensor,  # None: no rotation
    tile: tl.int32,
    rows: tl.int32,
    cell_count: tl.int32,
    epsilon: tl.float32,
    HEADS: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    index = tile * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    row, head = (index // HEADS).to(tl.int64), (index % HEADS).to(tl.int64)
    dim = tl.arange(0, BLOCK_SIZE)[None, :]
    mask, is_turned = (row < rows) & (dim < SIZE), dim < 2 * PAIRS
    pair = tl.where(dim < PAIRS, dim, dim - PAIRS)
    own_dim = dim
    other_dim = tl.where(dim < PAIRS, dim + PAIRS, pair)
    if angles is not None and INTERLEAVED:  # neighbours come out as halves
        own_dim = tl.where(is_turned, 2 * pair + (dim >= PAIRS).to(tl.int32), dim)
        other_dim = own_dim ^ 1

    start = source + row * WIDTH + head * HEAD_STRIDE
    own = tl.load(start + own_dim, mask, 0.0).to(tl.float32)
    if gain is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1)[:, None] / SIZE + epsilon)
        own *= factor * tl.load(gain + own_dim, dim < SIZE, 0.0).to(tl.float32)
    if angles is not None:
        other = tl.load(start + other_dim, mask & is_turned, 0.0).to(tl.float32)
        if gain is not None:
            other *= factor * tl.load(gain + other_dim, is_turned, 0.0).to(tl.float32)
        angle = angles + row * (2 * PAIRS) + pair
        cos = tl.load(angle, mask & is_turned, 1.0).to(tl.float32)
        sin = tl.load(angle + PAIRS, mask & is_turned, 0.0).to(tl.float32)
        own = own * cos + other * tl.where(dim < PAIRS, -sin, sin)

    if cells is None:
        place = row * HEADS + head
    else:
        place = head * cell_count + tl.load(cells + row, row < rows, 0)
    tl.store(target + place * SIZE + dim, own.to(target.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["rows", "cell_count"], do_not_specialize_on_alignment=["cells"])
def rotate_and_store_kernel(
    qkv: tl.tensor,  # [rows, WIDTH]
    query: tl.tensor,  # [rows, HEADS, SIZE]
    keys: tl.tensor,  # [KV_HEADS, cell_count, SIZE], or None
    values: tl.tensor,
    cells: tl.tensor,  # [rows]
    query_gain: tl.tensor,  # [SIZE], or None
    key_gain: tl.tensor,
    value_gain: tl.tensor,
    query_angles: tl.tensor,  # [rows, 2, PAIRS]: the cosines, then the sines. Or None
    key_angles: tl.tensor,
    rows: tl.int32,
    cell_count: tl.int32,
    query_epsilon: tl.float32,
    key_epsilon: tl.float32,
    value_epsilon: tl.float32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    key_tile = tile - tl.cdiv(rows * HEADS, BLOCK_HEADS)
    value_tile = key_tile - tl.cdiv(rows * KV_HEADS, BLOCK_HEADS)
    # fmt: off
    if key_tile < 0:
        _prepare_heads(
            qkv, query, None, query_gain, query_angles, tile, rows, cell_count, query_epsilon,
            HEADS, QUERY_STRIDE, WIDTH, SIZE, PAIRS, INTERLEAVED, BLOCK_HEADS, BLOCK_SIZE,
        )
    elif keys is not None:
        if value_tile < 0:
            _prepare_heads(
                qkv + HEADS * QUERY_STRIDE, keys, cells, key_gain, key_angles, key_tile,
                rows, cell_count, key_epsilon,
                KV_HEADS, SIZE, WIDTH, SIZE, PAIRS, INTERLEAVED, BLOCK_HEADS, BLOCK_SIZE,
            )
        else:  # the last heads of a row: its keys, in a layer that has no product for values
            _prepare_heads(
                qkv + (WIDTH - KV_HEADS * SIZE), values, cells, value_gain, None, value_tile,
                rows, cell_count, value_epsilon,
                KV_HEADS, SIZE, WIDTH, SIZE, PAIRS, INTERLEAVED, BLOCK_HEADS, BLOCK_SIZE,
            )
    # fmt: on


def rotate_and_store(
    a: Attention,
    qkv: Tensor,
    gains: list[Tensor | None],
    angles: list[Tensor | None],
    layer: tuple[Tensor, Tensor] | None,
    cells: Tensor,
) -> Tensor:
    """Returns the queries. `layer` has the pool's keys and values, if this layer makes any.

    `gains` are those of the queries', keys' and values' norms, and `angles` of the first two.
    """
    norms, (rows, width) = (a.query_norm, a.key_norm, a.value_norm), qkv.shape
    if any(each and (each.centred or each.size != a.size) for each in norms):
        raise NotImplementedError("its heads have another norm than RMS")
    query = qkv.new_empty(rows, a.heads, a.size)
    block_size = triton.next_power_of_2(a.size)
    block_heads = max(1, _TILE_ELEMENTS // block_size)
    query_tiles, key_tiles = (triton.cdiv(rows * n, block_heads) for n in (a.heads, a.kv_heads))
    rotate_and_store_kernel[(query_tiles + 2 * key_tiles * bool(layer),)](
        qkv.contiguous(),
        query,
        *layer or (None, None),
        cells,
        *gains,
        *angles,
        rows,
        len(layer[0]) if layer else 0,
        *(float(each.epsilon) if each else 0.0 for each in norms),
        HEADS=a.heads,
        KV_HEADS=a.kv_heads,
        QUERY_STRIDE=a.query.outputs // a.heads,
        WIDTH=width,
        SIZE=a.size,
        PAIRS=len(a.rotary.frequencies) if a.rotary else 0,
        INTERLEAVED=bool(a.rotary and a.rotary.interleaved),
        BLOCK_HEADS=block_heads,
        BLOCK_SIZE=block_size,
    )
    return query
