"""GPT-2, and the nanoGPT and OpenLLM checkpoints that the native backend gives its layout."""

from dataclasses import replace

from deployments.models.config import ConfigReader
from deployments.models.decoder import label_count, lm_head
from deployments.models.description import (
    Attention,
    Block,
    Classifier,
    Dense,
    Description,
    Embedding,
    Matrix,
    Mlp,
    Norm,
    require,
)
from deployments.models.family import Config, Family, GgufForm, Metadata


def describe(c: ConfigReader) -> Description:
    width, heads = c.size("hidden_size", "n_embd"), c.size("num_attention_heads", "n_head")
    inner, size = c.size("n_inner", default=4 * width), width // heads
    require(not width % heads, f"{heads} heads do not divide its width")
    c.skip("reorder_and_upcast_attn")

    def norm(name: str) -> Norm:
        bias = c.vector(f"{name}.bias", width) if c.has_bias(name, True) else None
        weight = c.vector(f"{name}.weight", width)
        return Norm(width, c["layer_norm_epsilon"], weight, bias, centred=True)

    def linear(name: str, outputs: int, inputs: int) -> Matrix:
        return replace(c.matrix(name, outputs, inputs, bias=True), transposed=not c.is_gguf)

    blocks: list[Block] = []
    for i in c.indexes("num_hidden_layers", "n_layer"):
        query, key, value = linear(f"h.{i}.attn.c_attn", 3 * width, width).split(*[width] * 3)
        output = linear(f"h.{i}.attn.c_proj", width, width)
        mixer = Attention(query, key, value, output, heads, heads, size, size**-0.5, cache=i)
        up, down = (
            linear(f"h.{i}.mlp.c_fc", inner, width),
            linear(f"h.{i}.mlp.c_proj", width, inner),
        )
        feed_forward = Mlp(up, None, down, c.activation("activation_function"))
        blocks += Block(mixer, norm(f"h.{i}.ln_1")), Block(feed_forward, norm(f"h.{i}.ln_2"))
    tokens = c.matrix("wte", c.size("vocab_size"), width)
    positions = c.matrix("wpe", c.size("max_position_embeddings", "n_positions"), width)
    return Description(
        Embedding(tokens, positions=positions),
        tuple(blocks),
        norm("ln_f"),
        lm_head=lm_head(c, tokens, c["tie_word_embeddings"]),
        classifier=Classifier("last", (Dense(c.matrix("score", label_count(c), width)),)),
    )


def _read_gguf(keys: Metadata, config: Config) -> None:
    config["layer_norm_epsilon"] = keys.pop("attention.layer_norm_epsilon")
    config["n_inner"] = config["intermediate_size"]


_GGUF_NAMES = {
    "token_embd": "wte",
    "position_embd": "wpe",
    "output_norm": "ln_f",
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
GPT2 = Family(("gpt2",), describe, gguf=GgufForm("gpt2", _GGUF_NAMES, _read_gguf, layers="h"))
