"""A base model's modules as peft sees them, and the matrices of its description that each feeds."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from deployments.files.tensor_headers import TensorInfo
from deployments.models import description as d
from deployments.models.registry import own_name

HEAD = "lm_head"
_OLD_EXPERT_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


@dataclass(frozen=True)
class Part:
    matrix: d.Matrix
    rows: range | tuple[int, ...]  # of the module's outputs, in the matrix's order
    expert: int = 0


@dataclass(frozen=True)
class Module:
    outputs: int
    inputs: int
    parts: tuple[Part, ...] = ()
    experts: int = 1  # more for a parameter that stacks them
    is_table: bool = False  # the token embedding, whose inputs are the vocabulary


def module_name(stored: str) -> str:
    return own_name(f"{stored}.weight").removesuffix(".weight")


def head_of(description: d.Description) -> d.Matrix:
    """Under a name of its own, since an adapter for a tied head leaves the embedding alone."""
    assert description.lm_head
    return replace(description.lm_head, name=HEAD)


def described_modules(description: d.Description) -> dict[str, Module]:
    """By their own names."""
    modules: dict[str, Module] = {}

    def add(name: str, outputs: int, part: Part, experts: int = 1) -> None:
        known = modules.get(name, Module(outputs, part.matrix.inputs, experts=experts))
        modules[name] = replace(known, parts=(*known.parts, part))

    for matrix, rows in _linear_layers(description):
        add(matrix.name, matrix.stored_rows, Part(matrix, rows))
    for experts in description.bodies(d.Experts):
        at, count = (
            re.sub(r"\.experts\..*", ".experts", experts.mlps[0].gate.name),
            len(experts.mlps),
        )
        for index, mlp in enumerate(experts.mlps):
            assert mlp.up
            for name, matrix in zip(_OLD_EXPERT_NAMES, (mlp.gate, mlp.up, mlp.down), strict=True):
                for own in (name, _OLD_EXPERT_NAMES[name]):
                    add(f"{at}.{index}.{own}", matrix.outputs, Part(matrix, range(matrix.outputs)))
            both, size = range(2 * mlp.gate.outputs), mlp.gate.outputs
            takes_turns = mlp.activation == "clamped_silu"  # in gpt-oss
            gate, up = (both[::2], both[1::2]) if takes_turns else (both[:size], both[size:])
            add(f"{at}.gate_up_proj", len(both), Part(mlp.gate, gate, index), count)
            add(f"{at}.gate_up_proj", len(both), Part(mlp.up, up, index), count)
            width = mlp.down.outputs
            add(f"{at}.down_proj", width, Part(mlp.down, range(width), index), count)
    tokens = description.embedding.tokens
    table = Part(tokens, range(tokens.inputs))
    return modules | {tokens.name: Module(tokens.inputs, tokens.outputs, (table,), is_table=True)}


def stored_modules(tensors: Mapping[str, TensorInfo]) -> dict[str, Module]:
    """For a family with no description, from its float checkpoint."""
    return {
        own_name(name).removesuffix(".weight"): Module(*info.shape)
        for name, info in tensors.items()
        if name.endswith(".weight") and len(info.shape) == 2
    }


def _linear_layers(
    description: d.Description,
) -> Iterator[tuple[d.Matrix, range | tuple[int, ...]]]:
    """All but the experts', with their rows. GGUF files reorder some."""
    rows: dict[d.Matrix, range | tuple[int, ...]] = {}
    for a in description.bodies(d.Attention):
        if a.rotary and a.rotary.interleaved:
            rows |= {each: _paired(each.outputs, a.size) for each in (a.query, a.key) if each}
    skipped = set(
        d.parts(tuple(m for e in description.bodies(d.Experts) for m in e.mlps), d.Matrix)
    )
    for net in description.bodies(d.DeltaNet):
        if net.tiled and net.value_heads != net.key_heads:
            skipped.update(d.parts(net, d.Matrix))
    inputs = description.per_layer_inputs
    outer = [head_of(description), *([inputs.projection] if inputs else [])]
    for matrix in (*d.parts(description.blocks, d.Matrix), *outer):
        if matrix not in skipped:
            yield matrix, rows.get(matrix, matrix.rows)


def _paired(outputs: int, head_size: int) -> tuple[int, ...]:
    """Each row of a head's first half, followed by its partner in the second."""
    half = head_size // 2
    firsts = (head + i for head in range(0, outputs, head_size) for i in range(half))
    return tuple(row for first in firsts for row in (first, first + half))
