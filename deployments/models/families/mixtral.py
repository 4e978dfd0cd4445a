"""Mixtral: Mistral with experts."""

from collections.abc import Iterator

from deployments.models.config import ConfigReader
from deployments.models.decoder import attention, decoder, expert_mlps, head_size, layer, rms_norm
from deployments.models.description import Block, Description, Experts
from deployments.models.family import Family
from deployments.models.rotary import rope_parameters, rotary


def describe(c: ConfigReader) -> Description:
    return decoder(c, _blocks(c), rms_norm(c, "norm"))


def _blocks(c: ConfigReader) -> Iterator[Block]:
    rope = rotary(c, rope_parameters(c, theta=1e6), head_size(c))
    experts, inner = c.indexes("num_experts", "num_local_experts"), c.size("intermediate_size")
    for i in c.indexes("num_hidden_layers"):
        at = f"layers.{i}.mlp"
        router = c.matrix(f"{at}.gate", len(experts), c.size("hidden_size"))
        mlps = expert_mlps(c, f"{at}.experts", experts, inner, c.activation("hidden_act"))
        mixer = attention(c, i, rope, window=c["sliding_window"])
        yield from layer(c, i, mixer, Experts(router, mlps, c.size("num_experts_per_tok")))


MIXTRAL = Family(("mixtral",), describe)
