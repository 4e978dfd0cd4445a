"""The buffers that the C executor needs for each row of a step. The plan counts them too."""

from collections.abc import Iterator

from deployments.models.description import (
    Attention,
    DeltaNet,
    Description,
    Experts,
    Mlp,
    Parallel,
    ShortConv,
)
from deployments.models.formats import GROUP


def scratch_widths(description: Description) -> dict[str, int]:
    """In words of four bytes, by their names in the `Step` of abi.h."""
    width = description.width
    wide, inner, room = map(max, zip(*_needs(description), strict=True))
    return {
        "normed": width,
        "result": width,
        "branch": width if any(isinstance(b.body, Parallel) for b in description.blocks) else 0,
        "wide": wide,
        "inner": inner,
        "room": max(room, _padded(width), _padded(inner)),
        "routes": 4 * max((each.top_k for each in description.bodies(Experts)), default=0),
    }


def _needs(description: Description) -> Iterator[tuple[int, int, int]]:
    width = description.width
    for a in description.bodies(Attention):
        yield a.query.outputs + 2 * a.kv_heads * a.size, a.heads * a.size, 0
    for conv in description.bodies(ShortConv):
        yield conv.input.outputs, conv.output.inputs, 0
    for net in description.bodies(DeltaNet):
        yield net.qkv.outputs + net.gate.outputs + 2 * net.value_heads, net.output.inputs, 0
    for mlp in description.bodies(Mlp):
        yield 1, mlp.gate.outputs, 0
    for experts in description.bodies(Experts):
        top_k, size = experts.top_k, experts.mlps[0].gate.outputs
        yield top_k * width, max(top_k * size, len(experts.mlps)), top_k * _padded(max(width, size))


def _padded(inputs: int) -> int:
    return inputs + -inputs % GROUP
