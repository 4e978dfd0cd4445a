"""Turns the keys that GGUF's architectures share into those of a transformers config."""

from collections.abc import Collection
from typing import Any

from deployments.models.decoder import FULL, SLIDING
from deployments.models.description import MOST_HEAD_SIZE, Inexact, require
from deployments.models.family import Config, Metadata
from deployments.models.rotary import LONG_DIVISORS, ORIGINAL_LENGTH

_MOST_LAYERS = 512  # as in llama.cpp
_RENAMED = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_NOT_COMPUTED = {"vocab_size", "tensor_data_layout", "rope.scaling.finetuned"}
_NEUTRAL = {
    "attention.causal": True,
    "pooling_type": 0,
    "expert_group_count": 0,
    "expert_group_used_count": 0,
    "expert_gating_func": 1,  # softmax
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}


def usual_config(keys: Metadata, tensors: Collection[str]) -> Config:
    """A value stays a list only if the layers differ in it."""
    config = {own: _merged(keys.pop(key)) for key, own in _RENAMED.items() if key in keys}
    layers = keys.pop("block_count")
    require(0 < layers <= _MOST_LAYERS, f"its block_count is {layers}")
    heads = config["num_attention_heads"]
    require(type(heads) is int and heads > 0, f"its attention.head_count is {heads!r:.40}")
    size = head_length(keys, config["hidden_size"] // heads)
    return {
        "num_key_value_heads": heads,
        **config,
        "num_hidden_layers": layers - keys.pop("nextn_predict_layers", 0),  # those only draft
        "head_dim": size,
        "rope_parameters": _rope(keys, size, config["max_position_embeddings"], tensors),
        "tie_word_embeddings": True,  # unless it has a head
    }


def check_all_read(keys: Metadata) -> None:
    for key in sorted(keys.keys() - _NOT_COMPUTED):
        require(keys[key] == _NEUTRAL.get(key), f"it sets {key} to {keys[key]!r:.40}")


def expect(keys: Metadata, key: str, value: object) -> None:
    """The file may state this value, and no other."""
    found = keys.pop(key, value)
    require(found == value, f"its {key} is {found!r:.40}, not {value}")


def head_length(keys: Metadata, default: int, suffix: str = "") -> int:
    size: int = keys.pop(f"attention.key_length{suffix}", default)
    require(0 < size <= MOST_HEAD_SIZE, f"its attention.key_length{suffix} is {size}")
    expect(keys, f"attention.value_length{suffix}", size)
    return size


def by_layer(value: Any, config: Config) -> list[Any]:
    layers = config["num_hidden_layers"]
    values = value[:layers] if isinstance(value, list) else [value] * layers
    require(len(values) == layers, f"it has {layers} layers, and lists {len(values)}")
    return values


def read_windows(keys: Metadata, config: Config, period: int, window: int = 0) -> None:
    """Unless the file says otherwise, each `period` layers end in one that has no `window`."""
    window = keys.pop("attention.sliding_window", window)
    pattern = keys.pop("attention.sliding_window_pattern", period)
    if not isinstance(pattern, list):
        pattern = [not pattern or (i + 1) % pattern for i in range(config["num_hidden_layers"])]
    config["sliding_window"] = window
    config["layer_types"] = [SLIDING if window and x else FULL for x in by_layer(pattern, config)]


def rope_base(keys: Metadata, key: str) -> float:
    base: float = keys.pop(key, 1e4)
    require(base > 1, f"its {key} is {base}")
    return base


def _merged(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len({*value}) == 1 else value


def _rope(keys: Metadata, size: int, context: int, tensors: Collection[str]) -> Config:
    """Llama 3's and LongRoPE's factors are tensors, which `rotary` finds."""
    turned = keys.pop("rope.dimension_count", size)
    require(turned <= size, f"its rope.dimension_count is {turned}")
    rope: Config = {"rope_theta": rope_base(keys, "rope.freq_base")}
    rope["partial_rotary_factor"] = turned / size
    rope[ORIGINAL_LENGTH] = keys.pop("rope.scaling.original_context_length", 0) or context
    kind = keys.pop("rope.scaling.type", "linear")
    factor = keys.pop("rope.scaling.factor", keys.pop("rope.scale_linear", 1)) or 1
    require(factor > 0, f"its rope.scaling.factor is {factor}")
    if LONG_DIVISORS in tensors and kind != "yarn" and factor == 1:
        rope |= dict.fromkeys(("short_factor", "long_factor"), [1] * (turned // 2))
        scale = keys.pop("rope.scaling.attn_factor", 1)
        return rope | {"rope_type": "longrope", "attention_factor": scale}
    match kind:
        case "none" | "linear":
            is_scaled = kind == "linear" and factor != 1
            return rope | {"rope_type": "linear" if is_scaled else "default", "factor": factor}
        case "yarn":
            for own in ("beta_fast", "beta_slow", "truncate"):
                if (key := f"rope.scaling.yarn_{own}") in keys:
                    rope[own] = keys.pop(key)
            return rope | {"rope_type": "yarn", "factor": factor}
    raise Inexact(f"its RoPE scaling is {kind}")
