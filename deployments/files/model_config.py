"""Reads sizes from a transformers config, whose keys differ from one architecture to the next."""

import re
from collections.abc import Mapping
from typing import Any

from deployments.files.transformers_catalog import config_defaults
from deployments.protocol.budgets import OFFSET_POSITIONS

Config = Mapping[str, Any]

TOWER = re.compile(r"(?!embed_)\w*(vision|visual|audio|image|multi_modal|connector|merger)\w*")
"""The names of the modules of a multimodal model that text never passes through."""
RECURRENT_LAYER = re.compile(r"conv|mamba|linear|recurrent|^M$")

_STATELESS_LAYERS = ("mlp", "moe", "-", "E")  # Nemotron-H's, as names and as letters
_NO_CONTEXT_LIMIT = 32768  # for recurrent and ALiBi models, which state none


def text_config(config: Config) -> Config:
    """Multimodal, encoder-decoder and OpenLLM configs nest the language model's settings."""
    for key in ("text_config", "llm_config", "decoder", "model_config"):
        if isinstance(inner := config.get(key), dict):
            # A nested config is often saved without the keys that have their default.
            full = {**config_defaults(inner.get("model_type") or ""), **text_config(inner)}
            return {**config, **{k: v for k, v in full.items() if v is not None}}
    return config


def number(config: Config, *keys: str, default: int | None = None) -> int:
    """The first of `keys` that is set; the largest value, where each layer has its own."""
    for key in keys:
        if value := config.get(key):
            try:
                return int(max(value) if isinstance(value, list) else value)
            except (ValueError, TypeError, OverflowError):
                raise ValueError(f"its {key} is {value!r:.40}, and no whole number") from None
    if default is None:
        raise ValueError(f"it has no {keys[0]}")
    return default


def context_limit(config: Config) -> int:
    keys = ("max_position_embeddings", "n_positions", "block_size", "max_seq_len", "seq_length")
    limit = number(config, *keys, "max_target_positions", default=_NO_CONTEXT_LIMIT)
    if config.get("model_type") in OFFSET_POSITIONS:
        return limit - number(config, "pad_token_id", default=1) - 1
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type")) == "yarn":
        original = rope.get("original_max_position_embeddings", limit)
        return max(limit, int(original * (rope.get("factor") or 1)))
    return limit


def longrope_original_length(config: Config) -> int | None:
    """The longest sequence that takes LongRoPE's short factors. None for another model."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) not in ("longrope", "su"):
        return None
    key = "original_max_position_embeddings"
    return rope.get(key) or config.get(key) or context_limit(config)


def layer_kinds(config: Config) -> list[str]:
    """The kind of each layer, if the config lists them."""
    keys = ("layer_types", "layers_block_type", "hybrid_override_pattern")
    return list(next((config[key] for key in keys if config.get(key)), ()))


def count_layers(config: Config, layers: int) -> tuple[int, int]:
    """How many layers attend, and how many keep a recurrent state. Hybrids say so in many ways."""
    attending = layers
    if kinds := layer_kinds(config):
        recurrent = sum(bool(RECURRENT_LAYER.search(kind)) for kind in kinds)
        stateless = sum(kind in _STATELESS_LAYERS for kind in kinds)
        return layers - recurrent - stateless, recurrent + kinds.count("hybrid")
    if isinstance(kv_heads := config.get("num_key_value_heads"), list):
        attending = sum(map(bool, kv_heads))
    elif indexes := config.get("full_attn_idxs") or config.get("attn_layer_indices"):
        attending = len(indexes)
    elif period := config.get("attn_layer_period") or config.get("full_attention_interval"):
        attending = -(-layers // period)
    elif config.get("mamba_d_state"):
        return layers, layers  # both, side by side in each layer
    return attending, layers - attending


def kv_elements_by_layer(config: Config, kv_heads: int, head_dim: int) -> int | None:
    """A token's keys and values, where layers differ in shape or share them, as Gemma 4's do."""
    overrides = {int(index): own for index, own in (config.get("per_layer_config") or {}).items()}
    kinds, shared = layer_kinds(config), config.get("num_kv_shared_layers") or 0
    if not overrides and (global_dim := config.get("global_head_dim")):
        heads = config.get("attention_k_eq_v") and config.get("num_global_key_value_heads")
        own = {"head_dim": global_dim, "num_key_value_heads": heads or kv_heads}
        overrides = {index: own for index, kind in enumerate(kinds) if kind == "full_attention"}
    if not kinds or not (overrides or shared):
        return None
    storing = [overrides.get(index, {}) for index in range(len(kinds) - shared)]
    return sum(
        2 * own.get("num_key_value_heads", kv_heads) * own.get("head_dim", head_dim)
        for own in storing
    )


def state_elements(config: Config, hidden: int) -> int:
    """One recurrent layer's state: its convolution's window, and a matrix if it has one."""
    if heads := config.get("linear_num_value_heads"):
        return heads * config["linear_value_head_dim"] * (config["linear_key_head_dim"] + 12)
    state = number(config, "state_size", "mamba_d_state", "ssm_state_size", default=0)
    window = number(config, "conv_L_cache", "conv_kernel", "mamba_d_conv", default=4)
    expand = number(config, "expand", "mamba_expand", default=2 if state else 1)
    by_heads = (config.get("mamba_num_heads") or 0) * (config.get("mamba_head_dim") or 0)
    inner = by_heads or number(config, "mamba_d_ssm", default=hidden * expand)
    groups = number(config, "n_groups", "mamba_n_groups", default=0)  # Mamba-2 convolves B and C
    return inner * (state + window) + 2 * groups * state * window
