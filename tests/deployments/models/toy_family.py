"""OLMo 2, as a family that someone adds: norms after each half of a layer, and none in front.

It has only one head here, since OLMo 2 norms its queries and keys across all of them.
"""

from collections.abc import Iterator

from deployments.models.config import ConfigReader
from deployments.models.decoder import attention, decoder, head_size, mlp, rms_norm
from deployments.models.description import Block, Description, require
from deployments.models.family import Family
from deployments.models.rotary import rope_parameters, rotary


def describe(c: ConfigReader) -> Description:
    require(c.size("num_attention_heads") == 1, "it has several heads")
    return decoder(c, _blocks(c), rms_norm(c, "norm"))


def _blocks(c: ConfigReader) -> Iterator[Block]:
    rope = rotary(c, rope_parameters(c), head_size(c))
    for i in c.indexes("num_hidden_layers"):
        at = f"layers.{i}"
        query, key = (rms_norm(c, f"{at}.self_attn.{each}_norm") for each in "qk")
        mixer = attention(c, i, rope, c["attention_bias"], query_norm=query, key_norm=key)
        yield Block(mixer, norm_out=rms_norm(c, f"{at}.post_attention_layernorm"))
        feed_forward = mlp(c, f"{at}.mlp", c.activation("hidden_act"))
        yield Block(feed_forward, norm_out=rms_norm(c, f"{at}.post_feedforward_layernorm"))


TOY = Family(("olmo2",), describe)
