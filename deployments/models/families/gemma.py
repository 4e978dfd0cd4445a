"""Gemma 2 and 3: sliding and full layers, with a norm on both sides of each half of a layer."""

from collections.abc import Iterator
from dataclasses import replace

from deployments.models.config import ConfigReader
from deployments.models.decoder import (
    FULL,
    SLIDING,
    attention,
    decoder,
    head_size,
    mlp,
    offset_norm,
)
from deployments.models.description import Block, Description, require
from deployments.models.family import Config, Family, GgufForm, Metadata
from deployments.models.gguf_keys import expect, read_windows, rope_base
from deployments.models.rotary import rope_parameters, rotary, rotary_by_layer_type

NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")
GGUF_NORMS = {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def describe(c: ConfigReader) -> Description:
    causal = c.model_type == "gemma2" or not c["use_bidirectional_attention"]
    softcap = c["final_logit_softcapping"]
    require(
        not softcap or c.origin != "gemma3", "transformers caps its logits only without a tower"
    )
    blocks, scale = _blocks(c, causal), c.size("hidden_size") ** 0.5
    return decoder(c, blocks, offset_norm(c, "norm"), scale, causal=causal, logit_softcap=softcap)


def _blocks(c: ConfigReader, causal: bool) -> Iterator[Block]:
    size, is_gemma2 = head_size(c), c.model_type == "gemma2"
    if is_gemma2:
        period, ropes = 2, dict.fromkeys((FULL, SLIDING), rotary(c, rope_parameters(c), size))
    else:
        thetas = {FULL: c["rope_theta"] or 1e6, SLIDING: c["rope_local_base_freq"] or 1e4}
        ropes = rotary_by_layer_type(c, size, thetas, scaled=(FULL,))
        period = c.size("sliding_window_pattern", default=6)
    usual = [SLIDING if (i + 1) % period else FULL for i in c.indexes("num_hidden_layers")]
    c.skip("sliding_window")
    for i, kind in enumerate(c.layer_types(usual, SLIDING)):
        scale = c["query_pre_attn_scalar"] ** -0.5
        mixer = attention(c, i, ropes[kind], c["attention_bias"], scale=scale)
        if kind == SLIDING:
            window = c.size("sliding_window")
            mixer = replace(mixer, window=window if causal else window // 2 + 1)
        if is_gemma2:
            mixer = replace(mixer, softcap=c["attn_logit_softcapping"])
        else:
            query, key = (offset_norm(c, f"layers.{i}.self_attn.{x}_norm", size) for x in "qk")
            mixer = replace(mixer, query_norm=query, key_norm=key)
        norms = [offset_norm(c, f"layers.{i}.{name}_layernorm") for name in NORMS]
        yield Block(mixer, norms[0], norms[1])
        feed_forward = mlp(c, f"layers.{i}.mlp", c.activation("hidden_activation"))
        yield Block(feed_forward, norms[2], norms[3])


def _read_gemma2(keys: Metadata, config: Config) -> None:
    read_windows(keys, config, period=2, window=4096)
    _read_scale(config, layers_of_27b=46)
    expect(keys, "rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    for key, usual in (("attn_logit_softcapping", 50), ("final_logit_softcapping", 30)):
        config[key] = keys.pop(key, usual)


def _read_gemma3(keys: Metadata, config: Config) -> None:
    read_windows(keys, config, period=6)
    _read_scale(config, layers_of_27b=62)
    read_ropes_and_softcap(keys, config)


def read_ropes_and_softcap(keys: Metadata, config: Config) -> None:
    """Of a GGUF file since Gemma 3. Its scaling is for the full layers."""
    sliding = {"rope_theta": rope_base(keys, "rope.freq_base_swa")}
    config["rope_parameters"] = {FULL: config["rope_parameters"], SLIDING: sliding}
    config["final_logit_softcapping"] = keys.pop("final_logit_softcapping", 0) or None


def _read_scale(config: Config, layers_of_27b: int) -> None:
    """GGUF has no key for it, so the one size that differs is known by its depth."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    by_width = config["hidden_size"] // config["num_attention_heads"]
    config["query_pre_attn_scalar"] = by_width if is_27b else config["head_dim"]


GEMMA2 = Family(("gemma2",), describe, gguf=GgufForm("gemma2", GGUF_NORMS, _read_gemma2))
GEMMA3 = Family(
    ("gemma3_text",), describe, ("gemma3",), GgufForm("gemma3", GGUF_NORMS, _read_gemma3)
)
