"""gpt-oss: attention sinks, a window in every other layer, and experts with a clamped gate."""

from collections.abc import Iterator
from dataclasses import replace

from deployments.models.config import ConfigReader
from deployments.models.decoder import (
    FULL,
    SLIDING,
    attention,
    decoder,
    head_size,
    layer,
    mlp,
    rms_norm,
    unstacked,
)
from deployments.models.description import Block, Description, Experts
from deployments.models.family import Config, Family, GgufForm, Metadata
from deployments.models.gguf_keys import expect, read_windows
from deployments.models.rotary import ORIGINAL_LENGTH, rope_parameters, rotary

_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, ORIGINAL_LENGTH: 4096}


def describe(c: ConfigReader) -> Description:
    c.skip("hidden_act", "sliding_window")
    return decoder(c, _blocks(c), rms_norm(c, "norm"))


def _blocks(c: ConfigReader) -> Iterator[Block]:
    usual_rope = _YARN if c["rope_parameters"] is None and not c["rope_scaling"] else {}
    rope = rotary(c, rope_parameters(c, 150_000, **usual_rope), head_size(c))
    usual = [FULL if i % 2 else SLIDING for i in c.indexes("num_hidden_layers")]
    for i, kind in enumerate(c.layer_types(usual, SLIDING)):
        sinks = c.vector(f"layers.{i}.self_attn.sinks", c.size("num_attention_heads"))
        window = c.size("sliding_window") if kind == SLIDING else None
        mixer = attention(c, i, rope, c["attention_bias"], window=window, sinks=sinks)
        yield from layer(c, i, mixer, _experts(c, f"layers.{i}.mlp"))


def _experts(c: ConfigReader, at: str) -> Experts:
    experts, width = c.indexes("num_experts", "num_local_experts"), c.size("hidden_size")
    whole = mlp(c, f"{at}.experts", "clamped_silu", bias=True)
    if not c.is_gguf:  # gate and up take turns in one tensor
        both = c.matrix(f"{at}.experts.gate_up_proj", 2 * whole.gate.outputs, width, bias=True)
        both, down = (replace(each, transposed=True) for each in (both, whole.down))
        whole = replace(whole, gate=both[::2], up=both[1::2], down=down)
    router = c.matrix(f"{at}.router", len(experts), width, bias=True)
    return Experts(router, unstacked(whole, experts), c.size("num_experts_per_tok"))


def _read_gguf(keys: Metadata, config: Config) -> None:
    read_windows(keys, config, period=2)
    rope = config["rope_parameters"]
    rope.setdefault("truncate", False)  # as it was trained. Early files have no key for it
    expect(keys, "rope.freq_base_swa", rope["rope_theta"])
    config["intermediate_size"] = config["moe_intermediate_size"]


_GGUF_NAMES = {"attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.router"}
GPT_OSS = Family(("gpt_oss",), describe, gguf=GgufForm("gpt-oss", _GGUF_NAMES, _read_gguf))
