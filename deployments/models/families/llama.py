"""Llama, Mistral and Ministral 3, and with them SmolLM2 and most fine-tunes."""

from collections.abc import Iterator
from dataclasses import replace

from deployments.models.config import ConfigReader
from deployments.models.decoder import attention, decoder, head_size, layer, mlp, rms_norm
from deployments.models.description import Block, Description
from deployments.models.family import Config, Family, GgufForm, Metadata
from deployments.models.rotary import ORIGINAL_LENGTH, rope_parameters, rotary


def describe(c: ConfigReader) -> Description:
    return decoder(c, _blocks(c), rms_norm(c, "norm"))


def _blocks(c: ConfigReader) -> Iterator[Block]:
    is_llama = c.model_type == "llama"
    rope, query_rope = rotary(c, parameters := rope_parameters(c), head_size(c)), None
    if c.model_type == "ministral3":  # its queries grow with the position
        growth = float(parameters["llama_4_scaling_beta"]), int(parameters[ORIGINAL_LENGTH])
        query_rope = replace(rope, growth=growth)
    window = None if is_llama else c["sliding_window"]
    for i in c.indexes("num_hidden_layers"):
        bias = is_llama and c["attention_bias"]
        mixer = attention(c, i, rope, bias, window=window, query_rotary=query_rope)
        bias = is_llama and c["mlp_bias"]
        yield from layer(
            c, i, mixer, mlp(c, f"layers.{i}.mlp", c.activation("hidden_act"), bias=bias)
        )


def _read_gguf(keys: Metadata, config: Config) -> None:
    if config.get("num_experts"):
        config["model_type"] = "mixtral"


_GGUF = GgufForm("llama", config=_read_gguf)
LLAMA = Family(("llama", "mistral", "ministral3"), describe, wrappers=None, gguf=_GGUF)
