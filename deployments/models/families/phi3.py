"""Phi-3 and Phi-4: Llama with merged projections, and often LongRoPE."""

from collections.abc import Iterator
from dataclasses import replace

from deployments.models.config import ConfigReader
from deployments.models.decoder import attention, decoder, head_size, layer, mlp, rms_norm
from deployments.models.description import Block, Description, require
from deployments.models.family import Config, Family, GgufForm, Metadata
from deployments.models.rotary import ORIGINAL_LENGTH, rope_parameters, rotary


def describe(c: ConfigReader) -> Description:
    return decoder(c, _blocks(c), rms_norm(c, "norm"))


def _blocks(c: ConfigReader) -> Iterator[Block]:
    parameters = rope_parameters(c)
    if parameters.get("rope_type", parameters.get("type")) in ("su", "yarn"):  # its earlier names
        parameters["rope_type"] = "longrope"
    rope = rotary(c, parameters, head_size(c), partial=True)
    width, inner = c.size("hidden_size"), c.size("intermediate_size")
    for i in c.indexes("num_hidden_layers"):
        mixer = attention(c, i, rope, window=c["sliding_window"])
        sizes = [heads * mixer.size for heads in (mixer.heads, mixer.kv_heads, mixer.kv_heads)]
        qkv = c.matrix(f"layers.{i}.self_attn.qkv_proj", sum(sizes), width)
        query, key, value = qkv.split(*sizes)
        gate, up = c.matrix(f"layers.{i}.mlp.gate_up_proj", 2 * inner, width).split(inner, inner)
        feed_forward = mlp(c, f"layers.{i}.mlp", c.activation("hidden_act"))
        mixer = replace(mixer, query=query, key=key, value=value)
        yield from layer(c, i, mixer, replace(feed_forward, gate=gate, up=up))


def _read_gguf(keys: Metadata, config: Config) -> None:
    rope = config["rope_parameters"]
    require(rope["rope_type"] != "yarn", "its RoPE scaling is yarn")
    config[ORIGINAL_LENGTH] = rope[ORIGINAL_LENGTH]
    config["sliding_window"] = keys.pop("attention.sliding_window", 0) or None


_GGUF_NAMES = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
PHI3 = Family(("phi3",), describe, gguf=GgufForm("phi3", _GGUF_NAMES, _read_gguf))
