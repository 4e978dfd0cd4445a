"""ModernBERT: an encoder with RoPE, gated MLPs, and a window in two layers of three."""

from collections.abc import Iterator

from deployments.models.config import ConfigReader
from deployments.models.decoder import FULL, SLIDING, label_count
from deployments.models.description import (
    Attention,
    Block,
    Classifier,
    Dense,
    Description,
    Embedding,
    Mlp,
    Norm,
    require,
)
from deployments.models.family import Family
from deployments.models.rotary import rotary_by_layer_type


def describe(c: ConfigReader) -> Description:
    c.skip("decoder_bias", "deterministic_flash_attn", "sparse_prediction")
    c.skip("sparse_pred_ignore_index")
    require(c["sliding_window"] in (None, c["local_attention"] // 2), "it states two windows")
    width = c.size("hidden_size")
    tokens = c.matrix("embeddings.tok_embeddings", c.size("vocab_size"), width)
    dense = c.matrix("head.dense", width, width, c["classifier_bias"])
    layers = (
        Dense(dense, c.activation("classifier_activation"), _norm(c, "head.norm")),
        Dense(c.matrix("classifier", label_count(c), width, bias=True)),
    )
    return Description(
        Embedding(tokens, norm=_norm(c, "embeddings.norm")),
        tuple(_blocks(c)),
        _norm(c, "final_norm"),
        causal=False,
        classifier=Classifier("mean" if c["classifier_pooling"] == "mean" else "first", layers),
    )


def _blocks(c: ConfigReader) -> Iterator[Block]:
    width, heads, inner = map(c.size, ("hidden_size", "num_attention_heads", "intermediate_size"))
    require(not width % heads, f"{heads} heads do not divide its width")
    size, period = width // heads, c.size("global_attn_every_n_layers", default=3)
    thetas = {FULL: c["global_rope_theta"] or 160_000, SLIDING: c["local_rope_theta"] or 10_000}
    ropes = rotary_by_layer_type(c, size, thetas, scaled=(FULL, SLIDING))
    usual = [SLIDING if i % period else FULL for i in c.indexes("num_hidden_layers")]
    for i, kind in enumerate(c.layer_types(usual, SLIDING)):
        at, bias = f"layers.{i}", c["attention_bias"]
        q, k, v = c.matrix(f"{at}.attn.Wqkv", 3 * width, width, bias).split(*[width] * 3)
        o = c.matrix(f"{at}.attn.Wo", width, width, bias)
        window = c["local_attention"] // 2 + 1 if kind == SLIDING else None
        mixer = Attention(q, k, v, o, heads, heads, size, size**-0.5, i, ropes[kind], window=window)
        yield Block(mixer, _norm(c, f"{at}.attn_norm") if i else None)
        gate, up = c.matrix(f"{at}.mlp.Wi", 2 * inner, width, c["mlp_bias"]).split(inner, inner)
        down = c.matrix(f"{at}.mlp.Wo", width, inner, c["mlp_bias"])
        feed_forward = Mlp(gate, up, down, c.activation("hidden_activation"))
        yield Block(feed_forward, _norm(c, f"{at}.mlp_norm"))


def _norm(c: ConfigReader, name: str) -> Norm:
    width = c.size("hidden_size")
    bias = c.vector(f"{name}.bias", width) if c["norm_bias"] else None
    return Norm(width, c["norm_eps"], c.vector(f"{name}.weight", width), bias, centred=True)


MODERNBERT = Family(("modernbert",), describe)
