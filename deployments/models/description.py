"""What a model computes, as plain data that any executor can run.

A model is an embedding, a list of residual blocks, a norm and a head. The leaves, `Matrix` and
`Vector`, name tensors and hold no weights. The structs in kernels/cpu/abi.h have the same fields.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import accumulate
from typing import Any, Literal, TypeVar

Activation = Literal["silu", "gelu", "gelu_tanh", "clamped_silu"]
"""`clamped_silu` is gpt-oss's: min(x, 7) × sigmoid(1.702 × that), times (up within ±7) + 1."""
Head = Literal["lm", "classifier", "none"]
Part = TypeVar("Part")

MOST_HEAD_SIZE = 1024  # the C kernels keep a head's tiles on the stack
MOST_TAPS = 16


class Inexact(Exception):
    """No description computes just what this config asks for. The message says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Inexact(reason)


@dataclass(frozen=True)
class Vector:
    """A small tensor, which is held in float32. The files may give it further axes of size 1."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Matrix:
    """Some rows of the tensor `name.weight`, and of `name.bias` if it has one."""

    name: str
    rows: range
    inputs: int
    stored_rows: int
    bias: bool = False
    transposed: bool = False  # stored as [inputs, rows]
    expert: int = 0  # its index along a first axis of `experts`, if there is one
    experts: int = 0

    @property
    def outputs(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice) -> "Matrix":
        return replace(self, rows=self.rows[rows])

    def split(self, *sizes: int) -> list["Matrix"]:
        return [self[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]


@dataclass(frozen=True)
class Norm:
    """An RMS norm, or if `centred` a layer norm. Its gain is (offset + weight) × scale."""

    size: int
    epsilon: float
    weight: Vector | None = None  # ones
    bias: Vector | None = None
    centred: bool = False
    offset: float = 0
    scale: float = 1


@dataclass(frozen=True)
class Rotary:
    """Turns each of a head's first pairs by the position times its frequency."""

    frequencies: tuple[float, ...]
    scale: float = 1  # of cos and sin
    interleaved: bool = False  # a pair is two neighbours, not one element of each half
    divisors: Vector | None = None  # of the frequencies, where a file stores its scaling
    long: "Rotary | None" = None  # LongRoPE: for all of a sequence that is over `short_tokens`
    short_tokens: int = 0
    axes: tuple[int, ...] = ()  # M-RoPE: each pair takes an image token's place, row or column
    growth: tuple[float, int] | None = None  # (b, n): a factor of 1 + b ln(1 + position // n)


@dataclass(frozen=True)
class PositionBias:
    """Added to a score, by the key's distance from the query."""

    table: Vector  # [buckets, heads]
    buckets: tuple[int, ...]  # from -reach up to reach - 1. Beyond half of it, none may change


@dataclass(frozen=True)
class Attention:
    query: Matrix  # if `gated`, each head is followed by its gate
    key: Matrix | None  # None reads what an earlier block has put in `cache`
    value: Matrix | None  # None takes the keys, before their norm
    output: Matrix
    heads: int
    kv_heads: int
    size: int
    scale: float
    cache: int  # which layer of the KV pool
    rotary: Rotary | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    window: int | None = None  # a token sees those that are fewer than this many away
    softcap: float | None = None
    sinks: Vector | None = None
    position_bias: PositionBias | None = None
    gated: bool = False  # the result is multiplied by the sigmoid of the gates
    query_rotary: Rotary | None = None  # in place of `rotary`, with the same pairs

    def __post_init__(self) -> None:
        shape = f"{self.heads} heads of {self.size} over {self.kv_heads} keys"
        pairs = len(self.rotary.frequencies) if self.rotary else 0
        fits = 2 * pairs <= self.size <= MOST_HEAD_SIZE
        require(fits and not self.heads % self.kv_heads, f"it has {shape}")
        require(self.window is None or self.window > 0, f"its window is {self.window}")


@dataclass(frozen=True)
class Convolution:
    """Causal, over each channel apart."""

    weight: Vector  # [channels, taps]
    bias: Vector | None = None

    def __post_init__(self) -> None:
        require(1 < self.taps <= MOST_TAPS, f"its convolution is {self.taps} wide")

    @property
    def channels(self) -> int:
        return self.weight.shape[0]

    @property
    def taps(self) -> int:
        return self.weight.shape[1]


@dataclass(frozen=True)
class ShortConv:
    """LFM2's mixer: output(C × convolution(B × x)), where `input` gives B, C and x."""

    input: Matrix
    convolution: Convolution
    output: Matrix
    state: int  # which layer of the state pool


@dataclass(frozen=True)
class DeltaNet:
    """The gated delta rule: each value head keeps a [key size, value size] state."""

    qkv: Matrix
    gate: Matrix
    beta: Matrix
    decay: Matrix
    convolution: Convolution
    decay_bias: Vector
    decay_rate: Vector  # its logarithm, or with `tiled` its negative
    norm: Norm
    output: Matrix
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    state: int
    tiled: bool = False  # as in GGUF: value head h reads key head h % key_heads

    def __post_init__(self) -> None:
        fits = max(self.key_size, self.value_size) <= MOST_HEAD_SIZE // 4
        require(fits and not self.value_heads % self.key_heads, "its linear heads have odd sizes")


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate x) × up x). Without `up`, the factor is 1 or a per-layer input."""

    gate: Matrix
    up: Matrix | None
    down: Matrix
    activation: Activation
    per_layer_input: int | None = None
    output_gate: Matrix | None = None  # of one row: the result is multiplied by its sigmoid


@dataclass(frozen=True)
class Experts:
    """Each token takes its `top_k` experts, weighted by the router's softmax."""

    router: Matrix
    mlps: tuple[Mlp, ...]
    top_k: int
    renormalizes: bool = True  # the chosen weights sum to 1
    router_norm: Norm | None = None  # of the block's input, in place of its `norm_in`
    gains: Vector | None = None  # of each expert's weight

    def __post_init__(self) -> None:
        require(0 < self.top_k <= len(self.mlps), f"a token takes {self.top_k} experts")


@dataclass(frozen=True)
class Parallel:
    """The sum of norm_out(body(norm_in(x))) over blocks of MLPs and experts."""

    blocks: tuple["Block", ...]


Mixer = Attention | ShortConv | DeltaNet


@dataclass(frozen=True)
class Block:
    """x = norm_sum(x + norm_out(body(norm_in(x)))) × scale"""

    body: Mixer | Mlp | Experts | Parallel
    norm_in: Norm | None = None
    norm_out: Norm | None = None
    norm_sum: Norm | None = None
    scale: Vector | None = None


@dataclass(frozen=True)
class Embedding:
    tokens: Matrix
    scale: float = 1
    positions: Matrix | None = None
    padding_id: int | None = None  # positions count on from it, and skip that token
    segments: Matrix | None = None
    norm: Norm | None = None


@dataclass(frozen=True)
class PerLayerInputs:
    """Gemma 4's: a short vector for each token and layer, from a table and from the embedding."""

    table: Matrix
    projection: Matrix
    norm: Norm


@dataclass(frozen=True)
class Dense:
    matrix: Matrix
    activation: Activation | Literal["tanh", "relu"] | None = None
    norm: Norm | None = None


@dataclass(frozen=True)
class Classifier:
    pooling: Literal["first", "last", "mean"]
    layers: tuple[Dense, ...]


@dataclass(frozen=True)
class Description:
    embedding: Embedding
    blocks: tuple[Block, ...]
    norm: Norm | None = None
    causal: bool = True
    per_layer_inputs: PerLayerInputs | None = None
    lm_head: Matrix | None = None
    logit_softcap: float | None = None
    classifier: Classifier | None = None
    unused: tuple[str, ...] = ()  # files may have tensors that start with these

    @property
    def width(self) -> int:
        return self.embedding.tokens.inputs

    def bodies(self, kind: type[Part]) -> list[Part]:
        """Those of this class, in order."""
        nested = (b.body.blocks if isinstance(b.body, Parallel) else (b,) for b in self.blocks)
        return [block.body for each in nested for block in each if isinstance(block.body, kind)]

    @property
    def rotaries(self) -> list[Rotary]:
        """Of every layer, with repeats."""
        return [r for each in self.bodies(Attention) for r in (each.rotary, each.query_rotary) if r]

    @property
    def is_recurrent(self) -> bool:
        return bool(self.bodies(ShortConv) or self.bodies(DeltaNet))

    @property
    def short_tokens(self) -> int | None:
        """The longest sequence that takes LongRoPE's short factors. None for another model."""
        rotaries = (each.rotary for each in self.bodies(Attention))
        return next((each.short_tokens for each in rotaries if each and each.long), None)

    def with_head(self, head: Head) -> "Description":
        return replace(
            self,
            lm_head=self.lm_head if head == "lm" else None,
            classifier=self.classifier if head == "classifier" else None,
        )


def parts(root: Any, kind: type[Part]) -> Iterator[Part]:
    """Every part of this class within a description, or within a part of one."""
    if isinstance(root, kind):
        yield root
    elif isinstance(root, tuple) and root and is_dataclass(root[0]):
        for each in root:
            yield from parts(each, kind)
    elif is_dataclass(root) and not isinstance(root, Matrix | Vector):
        for field in fields(root):
            yield from parts(getattr(root, field.name), kind)


def row_flops(root: Any) -> int:
    """Of all the products within a part, for one row."""
    return sum(2 * each.outputs * each.inputs for each in parts(root, Matrix))


def stored_shapes(description: object) -> dict[str, tuple[int, ...]]:
    """The float tensors that a description or a tower reads, by name."""
    shapes = {each.name: each.shape for each in parts(description, Vector)}
    for matrix in parts(description, Matrix):
        stack, shape = (matrix.experts,) * bool(matrix.experts), (matrix.stored_rows, matrix.inputs)
        shapes[f"{matrix.name}.weight"] = stack + (shape[::-1] if matrix.transposed else shape)
        if matrix.bias:
            shapes[f"{matrix.name}.bias"] = (*stack, matrix.stored_rows)
    return shapes
