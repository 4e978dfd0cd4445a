"""DistilBERT: BERT's layers under other names, with no segments, and a ReLU in its head."""

from collections.abc import Iterator

from deployments.models.config import ConfigReader
from deployments.models.decoder import label_count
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

_EPSILON = 1e-12  # whatever its config says


def describe(c: ConfigReader) -> Description:
    c.skip("sinusoidal_pos_embds")  # the files hold the table either way
    width, positions = c.size("hidden_size", "dim"), c.size("max_position_embeddings")
    embedding = Embedding(
        c.matrix("embeddings.word_embeddings", c.size("vocab_size"), width),
        positions=c.matrix("embeddings.position_embeddings", positions, width),
        norm=_norm(c, "embeddings.LayerNorm", width),
    )
    layers = (
        Dense(c.matrix("pre_classifier", width, width, bias=True), "relu"),
        Dense(c.matrix("classifier", label_count(c), width, bias=True)),
    )
    blocks = tuple(_blocks(c, width))
    return Description(embedding, blocks, causal=False, classifier=Classifier("first", layers))


def _blocks(c: ConfigReader, width: int) -> Iterator[Block]:
    heads, inner = c.size("num_attention_heads", "n_heads"), c.size("hidden_dim")
    require(not width % heads, f"{heads} heads do not divide its width")
    size, names = width // heads, ("q_lin", "k_lin", "v_lin", "out_lin")
    for i in c.indexes("num_hidden_layers", "n_layers"):
        at = f"layer.{i}"
        q, k, v, o = (c.matrix(f"{at}.attention.{x}", width, width, bias=True) for x in names)
        mixer = Attention(q, k, v, o, heads, heads, size, size**-0.5, cache=i)
        yield Block(mixer, norm_sum=_norm(c, f"{at}.sa_layer_norm", width))
        up = c.matrix(f"{at}.ffn.lin1", inner, width, bias=True)
        down = c.matrix(f"{at}.ffn.lin2", width, inner, bias=True)
        feed_forward = Mlp(up, None, down, c.activation("activation"))
        yield Block(feed_forward, norm_sum=_norm(c, f"{at}.output_layer_norm", width))


def _norm(c: ConfigReader, name: str, width: int) -> Norm:
    weight, bias = (c.vector(f"{name}.{each}", width) for each in ("weight", "bias"))
    return Norm(width, _EPSILON, weight, bias, centred=True)


DISTILBERT = Family(("distilbert",), describe)
