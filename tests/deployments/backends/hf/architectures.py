"""Tiny random models of each architecture, set so that its special features show in the logits."""

from tests.support.models import tiny_model

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
}
_SLIDING = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}

GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 12,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": 128,
    "hidden_size_per_layer_input": 8,
}
ATTENTION = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen2-sliding": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1},
    ),
    "gpt2": ("gpt2", {}),
    "sliding-window": ("mistral", {"sliding_window": 12}),
    "some-layers-sliding": ("gemma3_text", _SLIDING),
    "experts": ("mixtral", {"num_local_experts": 4}),
    "short-longrope": (
        "phi3",
        {"original_max_position_embeddings": 512, "rope_parameters": LONGROPE},
    ),
    "soft-capped": ("gemma2", _SLIDING | {"head_dim": 16, "attn_logit_softcapping": 0.5}),
    "sinks": ("gpt_oss", {"head_dim": 16, "num_local_experts": 4, "sliding_window": 12}),
    "chunked": (
        "llama4_text",
        {
            "head_dim": 16,
            "num_local_experts": 2,
            "intermediate_size_mlp": 128,
            "no_rope_layers": [1, 0],
            "attention_chunk_size": 12,
            "floor_scale": 5,
        },
    ),
    "shared-kv": ("gemma4_text", GEMMA4),
}
HYBRID = {
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "qwen3.5": ("qwen3_5_text", _DELTA_NET),
    "qwen3-next": (
        "qwen3_next",
        _DELTA_NET | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    ),
    "nemotron-h": (
        "nemotron_h",
        {
            "layers_block_type": ["mamba", "attention", "mlp"],
            "num_hidden_layers": 3,
            "head_dim": 16,
            "mamba_num_heads": 8,
            "mamba_head_dim": 16,
            "ssm_state_size": 8,
            "n_groups": 2,
            "chunk_size": 16,
        },
    ),
    "granite-hybrid": (
        "granitemoehybrid",
        _MAMBA2 | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 32},
    ),
    "falcon-h1": ("falcon_h1", _MAMBA2 | {"mamba_d_ssm": 128, "head_dim": 16}),
    "bamba": ("bamba", _MAMBA2 | {"attn_layer_indices": [1]}),
    "jamba": (
        "jamba",
        {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "mamba_d_state": 4},
    ),
    "mamba": ("mamba", {"state_size": 4, "num_attention_heads": None}),
}
UNBATCHED = {"alibi": ("bloom", {})}
ARCHITECTURES = ATTENTION | HYBRID | UNBATCHED


def tiny(name):
    model_type, overrides = ARCHITECTURES[name]
    return tiny_model(model_type, **overrides)
