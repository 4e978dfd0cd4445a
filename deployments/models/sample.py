"""A small model made of a large one's parts, on which `verify` compares two executors."""

from collections.abc import Callable
from dataclasses import replace

from deployments.models.description import (
    Attention,
    Block,
    Description,
    Experts,
    Matrix,
    Parallel,
    Vector,
    parts,
)

WINDOW = 24
_TOKENS = 256


def sample(description: Description, format_of: Callable[[Matrix], object]) -> Description:
    """A block of each kind and format, with short windows, few experts and few tokens."""
    formats: dict[object, set[object]] = {}  # by kind of block
    kept = set()
    writers: dict[int, int] = {}  # the block that fills each layer of the KV pool
    blocks = [_shrunk(block) for block in description.blocks]
    for index, block in enumerate(blocks):
        body, traits = block.body, None
        if isinstance(body, Attention):
            writers.setdefault(body.cache, index)
            traits = body.window, body.rotary
        matrices = list(parts(block, Matrix))
        shapes = tuple((each.outputs, each.inputs) for each in matrices)
        seen = formats.setdefault((type(body), traits, shapes, block.norm_in is None), set())
        if new := {*map(format_of, matrices)} - seen:
            seen |= new
            kept.add(index)
    kept |= {writers[each.cache] for i in kept for each in parts(blocks[i], Attention)}
    embedding, inputs = description.embedding, description.per_layer_inputs
    return replace(
        description,
        embedding=replace(embedding, tokens=embedding.tokens[:_TOKENS]),
        blocks=tuple(blocks[index] for index in sorted(kept)),
        per_layer_inputs=inputs and replace(inputs, table=inputs.table[:_TOKENS]),
        lm_head=description.lm_head and description.lm_head[:_TOKENS],
        classifier=None,
    )


def _shrunk(block: Block) -> Block:
    match body := block.body:
        case Attention(window=int(window)):
            body = replace(body, window=min(window, WINDOW))
        case Experts():
            count = body.top_k + 2
            gains: Vector | None = body.gains if count >= len(body.mlps) else None
            body = replace(body, router=body.router[:count], mlps=body.mlps[:count], gains=gains)
        case Parallel():
            body = Parallel(tuple(map(_shrunk, body.blocks)))
    return replace(block, body=body)
