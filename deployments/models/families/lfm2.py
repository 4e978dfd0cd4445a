"""LFM2: gated short convolutions, with attention in a few layers."""

from collections.abc import Iterator
from dataclasses import replace

from deployments.models.config import ConfigReader
from deployments.models.decoder import FULL, attention, decoder, head_size, mlp, rms_norm
from deployments.models.description import (
    Attention,
    Block,
    Convolution,
    Description,
    Norm,
    Rotary,
    ShortConv,
)
from deployments.models.family import Config, Family, GgufForm, Metadata
from deployments.models.gguf_keys import by_layer
from deployments.models.rotary import rope_parameters, rotary


def describe(c: ConfigReader) -> Description:
    return decoder(c, _blocks(c), _norm(c, "embedding_norm"))


def _blocks(c: ConfigReader) -> Iterator[Block]:
    rope, listed = rotary(c, rope_parameters(c, theta=1e6), head_size(c)), c["full_attn_idxs"]
    layers = c.indexes("num_hidden_layers")
    usual = [FULL if listed is None or i in listed else "conv" for i in layers]
    for i, kind in enumerate(c.layer_types(usual, "conv")):
        mixer = _attention(c, i, rope) if kind == FULL else _short_conv(c, i)
        yield Block(mixer, _norm(c, f"layers.{i}.operator_norm"))
        body = mlp(c, f"layers.{i}.feed_forward", "silu", _inner(c), names=("w1", "w3", "w2"))
        yield Block(body, _norm(c, f"layers.{i}.ffn_norm"))


def _norm(c: ConfigReader, name: str, size: int | None = None) -> Norm:
    return rms_norm(c, name, size, key="norm_eps")


def _attention(c: ConfigReader, index: int, rope: Rotary) -> Attention:
    at = f"layers.{index}.self_attn"
    query, key = (_norm(c, f"{at}.{each}_layernorm", head_size(c)) for each in "qk")
    mixer = attention(c, index, rope, query_norm=query, key_norm=key)
    return replace(mixer, output=replace(mixer.output, name=f"{at}.out_proj"))


def _short_conv(c: ConfigReader, index: int) -> ShortConv:
    at, width, bias = f"layers.{index}.conv", c.size("hidden_size"), c["conv_bias"]
    weight = c.vector(f"{at}.conv.weight", width, c.size("conv_L_cache"))
    return ShortConv(
        c.matrix(f"{at}.in_proj", 3 * width, width, bias),
        Convolution(weight, c.vector(f"{at}.conv.bias", width) if bias else None),
        c.matrix(f"{at}.out_proj", width, width, bias),
        state=index,
    )


def _inner(c: ConfigReader) -> int:
    inner, multiple = c.size("block_ff_dim", "intermediate_size"), c["block_multiple_of"]
    factor = c["block_ffn_dim_multiplier"]
    if not c["block_auto_adjust_ff_dim"]:
        return inner
    inner = int(2 * inner / 3)
    return inner if factor is None else int(-(-int(factor * inner) // multiple) * multiple)


def _read_gguf(keys: Metadata, config: Config) -> None:
    kv_heads = by_layer(config["num_key_value_heads"], config)
    config |= {
        "layer_types": [FULL if heads else "conv" for heads in kv_heads],
        "num_key_value_heads": max(kv_heads),
        "conv_L_cache": keys.pop("shortconv.l_cache"),
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }


_GGUF_NAMES = {
    "token_embd_norm": "embedding_norm",
    "attn_norm": "operator_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    **{f"shortconv.{x}": f"conv.{x}" for x in ("in_proj", "conv", "out_proj")},
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_down": "feed_forward.w2",
    "ffn_up": "feed_forward.w3",
}
LFM2 = Family(("lfm2",), describe, ("lfm2_vl",), GgufForm("lfm2", _GGUF_NAMES, _read_gguf))
