"""BERT, RoBERTa and their copies, and MPNet: encoders with a norm after each sum."""

import math
from collections.abc import Iterator
from dataclasses import replace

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
    PositionBias,
    require,
)
from deployments.models.family import Family

_BERT_NAMES = ("self.query", "self.key", "self.value", "output.dense", "output.LayerNorm")
_MPNET_NAMES = ("attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm")
_BUCKETS, _MOST_DISTANCE = 32, 128  # MPNet's, whatever its config says


def describe(c: ConfigReader) -> Description:
    require(c["position_embedding_type"] in (None, "absolute"), "its positions are relative")
    width, is_bert = c.size("hidden_size"), c.model_type == "bert"
    embedding = Embedding(
        c.matrix("embeddings.word_embeddings", c.size("vocab_size"), width),
        positions=c.matrix(
            "embeddings.position_embeddings", c.size("max_position_embeddings"), width
        ),
        norm=_norm(c, "embeddings.LayerNorm"),
    )
    if c.model_type == "mpnet":
        embedding = replace(embedding, padding_id=1)
    else:
        segments = c.matrix("embeddings.token_type_embeddings", c.size("type_vocab_size"), width)
        padding_id = None if is_bert else int(c["pad_token_id"])
        embedding = replace(embedding, segments=segments, padding_id=padding_id)
    names = (
        ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
    )
    pooler = Dense(c.matrix(names[0], width, width, bias=True), "tanh")
    labels = Dense(c.matrix(names[1], label_count(c), width, bias=True))
    classifier = Classifier("first", (pooler, labels))
    return Description(embedding, tuple(_blocks(c)), causal=False, classifier=classifier)


def _blocks(c: ConfigReader) -> Iterator[Block]:
    width, heads, inner = map(c.size, ("hidden_size", "num_attention_heads", "intermediate_size"))
    require(not width % heads, f"{heads} heads do not divide its width")
    size, names, bias = width // heads, _BERT_NAMES, None
    if c.model_type == "mpnet":
        table = c.vector("encoder.relative_attention_bias.weight", _BUCKETS, heads)
        distances = range(-2 * _MOST_DISTANCE, 2 * _MOST_DISTANCE)
        names, bias = _MPNET_NAMES, PositionBias(table, tuple(map(_bucket, distances)))
    for i in c.indexes("num_hidden_layers"):
        at = f"encoder.layer.{i}"
        q, k, v, o = (c.matrix(f"{at}.attention.{x}", width, width, bias=True) for x in names[:4])
        mixer = Attention(q, k, v, o, heads, heads, size, size**-0.5, cache=i, position_bias=bias)
        yield Block(mixer, norm_sum=_norm(c, f"{at}.attention.{names[4]}"))
        up = c.matrix(f"{at}.intermediate.dense", inner, width, bias=True)
        down = c.matrix(f"{at}.output.dense", width, inner, bias=True)
        feed_forward = Mlp(up, None, down, c.activation("hidden_act"))
        yield Block(feed_forward, norm_sum=_norm(c, f"{at}.output.LayerNorm"))


def _norm(c: ConfigReader, name: str) -> Norm:
    width = c.size("hidden_size")
    weight, bias = (c.vector(f"{name}.{each}", width) for each in ("weight", "bias"))
    return Norm(width, c["layer_norm_eps"], weight, bias, centred=True)


def _bucket(distance: int) -> int:
    """Each side has half of them: one for each near distance, then ever wider ones."""
    side, far = _BUCKETS // 2, abs(distance)
    near = side // 2
    if far >= near:
        far = near + int(math.log2(far / near) / math.log2(_MOST_DISTANCE / near) * near)
    return (distance > 0) * side + min(far, side - 1)


BERT = Family(("bert", "roberta", "xlm-roberta", "camembert", "mpnet"), describe)
