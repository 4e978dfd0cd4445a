"""The parts that decoders share, under the names that Llama gave their keys and tensors."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from deployments.models.config import ConfigReader
from deployments.models.description import (
    Activation,
    Attention,
    Block,
    Classifier,
    Dense,
    Description,
    Embedding,
    Experts,
    Matrix,
    Mixer,
    Mlp,
    Norm,
    Parallel,
    Rotary,
    require,
)

FULL, SLIDING = "full_attention", "sliding_attention"


def head_size(c: ConfigReader) -> int:
    return c.size("head_dim", default=c.size("hidden_size") // c.size("num_attention_heads"))


def rms_norm(
    c: ConfigReader, name: str, size: int | None = None, key: str = "rms_norm_eps"
) -> Norm:
    size = size or c.size("hidden_size")
    return Norm(size, float(c[key]), c.vector(f"{name}.weight", size))


def offset_norm(c: ConfigReader, name: str, size: int | None = None) -> Norm:
    """Its gain is 1 + weight. GGUF stores that sum."""
    return replace(rms_norm(c, name, size), offset=0 if c.is_gguf else 1)


def attention(
    c: ConfigReader,
    index: int,
    rotary: Rotary,
    bias: object = False,
    size: int | None = None,
    kv_heads: int | None = None,
    **options: Any,
) -> Attention:
    """`options` replace fields."""
    width, heads, size = c.size("hidden_size"), c.size("num_attention_heads"), size or head_size(c)
    kv_heads = kv_heads or c.size("num_key_value_heads", default=heads)
    at, queries = f"layers.{index}.self_attn", heads * size * (2 if options.get("gated") else 1)
    usual: dict[str, Any] = {
        "query": c.matrix(f"{at}.q_proj", queries, width, bias),
        "key": c.matrix(f"{at}.k_proj", kv_heads * size, width, bias),
        "value": c.matrix(f"{at}.v_proj", kv_heads * size, width, bias),
        "output": c.matrix(f"{at}.o_proj", width, heads * size, bias),
        "scale": size**-0.5,
        "cache": index,
    }
    return Attention(heads=heads, kv_heads=kv_heads, size=size, rotary=rotary, **usual | options)


def mlp(
    c: ConfigReader,
    name: str,
    activation: Activation,
    inner: int | None = None,
    bias: object = False,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> Mlp:
    width, inner = c.size("hidden_size"), inner or c.size("intermediate_size")
    gate, up = (c.matrix(f"{name}.{each}", inner, width, bias) for each in names[:2])
    return Mlp(gate, up, c.matrix(f"{name}.{names[2]}", width, inner, bias), activation)


def expert_mlps(
    c: ConfigReader, name: str, experts: range, inner: int, activation: Activation
) -> tuple[Mlp, ...]:
    """Files have a tensor for each expert or one for all, with gate and up together or apart."""
    width = c.size("hidden_size")
    if c.has(f"{name}.0.w1.weight") or c.has(f"{name}.0.w1.qweight"):
        names = "w1", "w3", "w2"
        return tuple(mlp(c, f"{name}.{i}", activation, inner, names=names) for i in experts)
    if not c.has(f"{name}.down_proj.weight"):
        return tuple(mlp(c, f"{name}.{i}", activation, inner) for i in experts)
    whole = mlp(c, name, activation, inner)
    if c.has(f"{name}.gate_up_proj.weight"):
        gate, up = c.matrix(f"{name}.gate_up_proj", 2 * inner, width).split(inner, inner)
        whole = replace(whole, gate=gate, up=up)
        if c.model_type == "qwen3_vl_moe_text":
            require(not c.has(f"{name}.down_proj_scale_inv"), "its stacked experts are quantised")
            gate, up, down = (_as_stored(c, each) for each in (gate, up, whole.down))
            whole = Mlp(gate, up, down, activation)
    return unstacked(whole, experts)


def _as_stored(c: ConfigReader, matrix: Matrix) -> Matrix:
    """Some files have stacked experts transposed. Like transformers, this goes by their shape."""
    stored = c.stored_shape(f"{matrix.name}.weight")[1:]
    return replace(matrix, transposed=stored not in ((), (matrix.stored_rows, matrix.inputs)))


def unstacked(whole: Mlp, experts: range) -> tuple[Mlp, ...]:
    """An MLP for each index along the first axis of the tensors."""
    assert whole.up
    matrices = whole.gate, whole.up, whole.down
    by_expert = ([replace(m, expert=i, experts=len(experts)) for m in matrices] for i in experts)
    return tuple(Mlp(gate, up, down, whole.activation) for gate, up, down in by_expert)


def layer(
    c: ConfigReader,
    index: int,
    mixer: Mixer,
    feed_forward: Mlp | Experts | Parallel,
    norm: Callable[[ConfigReader, str], Norm] = rms_norm,
) -> Iterator[Block]:
    """Its two blocks, each with a norm in front."""
    yield Block(mixer, norm(c, f"layers.{index}.input_layernorm"))
    yield Block(feed_forward, norm(c, f"layers.{index}.post_attention_layernorm"))


def label_count(c: ConfigReader) -> int:
    return len(c["id2label"] or ()) or c.size("num_labels", default=2)


def lm_head(c: ConfigReader, tokens: Matrix, is_tied: object) -> Matrix:
    """As in transformers, a head in the files counts even if the config says that it is tied."""
    is_stored = any(c.has(f"lm_head.{each}") for each in ("weight", "qweight", "weight_packed"))
    if is_stored or not is_tied:
        return c.matrix("lm_head", tokens.outputs, tokens.inputs)
    return tokens


def decoder(
    c: ConfigReader, blocks: Iterable[Block], norm: Norm, scale: float = 1, **options: Any
) -> Description:
    """`scale` is the embedding's."""
    width, blocks = c.size("hidden_size"), tuple(blocks)
    require(blocks, "it has no layers")
    tokens = c.matrix("embed_tokens", c.size("vocab_size"), width)
    is_tied = c["tie_embedding"] if "tie_embedding" in c else c["tie_word_embeddings"]
    return Description(
        Embedding(tokens, scale),
        blocks,
        norm,
        lm_head=lm_head(c, tokens, is_tied),
        classifier=Classifier("last", (Dense(c.matrix("score", label_count(c), width)),)),
        **options,
    )
