"""Qwen2, which has biases on q, k and v; Qwen3, which norms its heads; and Qwen3-MoE.

The language models of Qwen2.5-VL and Qwen3-VL are the same, with M-RoPE.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from deployments.models.config import ConfigReader
from deployments.models.decoder import (
    FULL,
    SLIDING,
    attention,
    decoder,
    expert_mlps,
    head_size,
    layer,
    mlp,
    rms_norm,
)
from deployments.models.description import Block, Description, Experts, Mlp, Rotary, require
from deployments.models.family import Family, GgufForm
from deployments.models.rotary import rope_parameters, rotary, with_grid_axes

_QWEN2, _MOE = ("qwen2", "qwen2_5_vl_text"), ("qwen3_moe", "qwen3_vl_moe_text")


def describe(c: ConfigReader) -> Description:
    return decoder(c, _blocks(c), rms_norm(c, "norm"))


def _blocks(c: ConfigReader) -> Iterator[Block]:
    size, rope = head_size(c), _rotary(c)
    for i, window in enumerate(_windows(c)):
        at = f"layers.{i}.self_attn"
        if c.model_type in _QWEN2:
            mixer = attention(c, i, rope, bias=True, window=window)
            output = c.matrix(f"{at}.o_proj", mixer.output.outputs, mixer.output.inputs)
            mixer = replace(mixer, output=output)
        else:
            query, key = (rms_norm(c, f"{at}.{each}_norm", size) for each in "qk")
            bias = c["attention_bias"]
            mixer = attention(c, i, rope, bias, window=window, query_norm=query, key_norm=key)
        yield from layer(c, i, mixer, _feed_forward(c, i))


def _rotary(c: ConfigReader) -> Rotary:
    if "_vl_" not in c.model_type:
        return rotary(c, rope_parameters(c), head_size(c))
    is_qwen2 = c.model_type in _QWEN2
    parameters = rope_parameters(c, theta=1e6 if is_qwen2 else 5e5)
    rope, sections = rotary(c, parameters, head_size(c)), (16, 24, 24) if is_qwen2 else (24, 20, 20)
    return with_grid_axes(rope, parameters, sections, interleaved=not is_qwen2)


def _windows(c: ConfigReader) -> Sequence[int | None]:
    layers, stated = c.indexes("num_hidden_layers"), c["sliding_window"]
    if c.model_type.startswith("qwen3_vl"):
        return [None] * len(layers)
    window = stated if c["use_sliding_window"] else None
    if c.model_type == "qwen3_moe":
        return [window] * len(layers)
    first = c["max_window_layers"]
    kinds = c.layer_types([SLIDING if window and i >= first else FULL for i in layers], SLIDING)
    require(window or SLIDING not in kinds, "its sliding layers have no window")
    return [window if kind == SLIDING else None for kind in kinds]


def _feed_forward(c: ConfigReader, index: int) -> Mlp | Experts:
    at, activation = f"layers.{index}.mlp", c.activation("hidden_act")
    if c.model_type not in _MOE:
        return mlp(c, at, activation)
    c.skip("intermediate_size")
    if (index + 1) % c.size("decoder_sparse_step") or index in (c["mlp_only_layers"] or ()):
        return mlp(c, at, activation)
    experts = c.indexes("num_local_experts", "num_experts")
    return Experts(
        c.matrix(f"{at}.gate", len(experts), c.size("hidden_size")),
        expert_mlps(c, f"{at}.experts", experts, c.size("moe_intermediate_size"), activation),
        c.size("num_experts_per_tok"),
        renormalizes=c.is_gguf or "_vl_" in c.model_type or bool(c["norm_topk_prob"]),
    )


QWEN2 = Family(("qwen2",), describe, wrappers=None, gguf=GgufForm("qwen2"))
QWEN3 = Family(("qwen3",), describe, wrappers=None, gguf=GgufForm("qwen3"))
QWEN3_MOE = Family(("qwen3_moe",), describe, gguf=GgufForm("qwen3moe"))
QWEN2_5_VL = Family(("qwen2_5_vl_text",), describe, wrappers=("qwen2_5_vl",))
QWEN3_VL = Family(("qwen3_vl_text", "qwen3_vl_moe_text"), describe, ("qwen3_vl", "qwen3_vl_moe"))
