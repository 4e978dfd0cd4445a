"""A tiny model of each described family, set so that all its features show in the result."""

from dataclasses import replace

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from deployments.backends.hf.described import from_modules
from deployments.backends.hf.descriptor import DESCRIPTOR
from deployments.backends.hf.generate import load_runner
from deployments.backends.hf.module_runner import module_runner
from deployments.executors.described import described_runner
from deployments.sizing.execution import choose_execution
from deployments.sizing.model_shape import from_config
from tests.support.models import TINY, cpu_share
from tests.support.planning import spec

WINDOW = 12
_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 72,
}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "head_dim": 16,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 128,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [4.0] * 6,
}
DECODERS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": WINDOW, "hidden_act": "gelu"}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": WINDOW}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 40}),
    "qwen3-moe": ("qwen3_moe", _EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "qwen3.5": ("qwen3_5_text", _DELTA_NET),
    "qwen3.5-moe": ("qwen3_5_moe_text", _DELTA_NET | _EXPERTS),
    "phi3": ("phi3", {"original_max_position_embeddings": 300, "rope_parameters": LONGROPE}),
    "gemma2": (
        "gemma2",
        _SLIDING | {"head_dim": 16, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    ),
    "gemma3": ("gemma3_text", _SLIDING | {"head_dim": 16, "query_pre_attn_scalar": 20}),
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | {
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 8,
        },
    ),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | {
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        }
        | {
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "hidden_size_per_layer_input": 0,
        },
    ),
    "gpt-oss": ("gpt_oss", {"head_dim": 16, "num_local_experts": 6, "sliding_window": WINDOW}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "conv_bias": True}),
    "gpt2": ("gpt2", {}),
}
ENCODERS = {
    "bert": ("bert", {}),
    "roberta": ("roberta", {"pad_token_id": 7}),
    "mpnet": ("mpnet", {}),
    "distilbert": ("distilbert", {"hidden_dim": 128}),
    "modernbert": (
        "modernbert",
        {"num_hidden_layers": 3, "local_attention": 2 * WINDOW, "classifier_pooling": "mean"}
        | {"cls_token_id": 1, "sep_token_id": 2},
    ),
}


def tiny(name, auto_class=AutoModelForCausalLM, **overrides):
    """The same weights on every call. Norms, biases and other vectors are random too."""
    model_type, own = (DECODERS | ENCODERS)[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **TINY | own | overrides)
    model = auto_class.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for key, tensor in model.state_dict().items():
        if tensor.ndim == 1 or "bias" in key:
            tensor += 0.2 * torch.randn_like(tensor)
        if key.endswith("gate_up_proj_bias"):
            tensor[:, :8] *= 50  # past gpt-oss's clamps
    return model


def served(folder, share=None, **settings):
    """What a replica would run for these files."""
    return load_runner(spec(folder, **settings), share or cpu_share())[0]


def described(model, share=None):
    """One of our executors, on the weights of a model in memory."""
    share, shape = share or cpu_share(), from_config(model.config.to_dict())
    execution = choose_execution(spec("tiny"), shape, share)
    return described_runner(from_modules(model, "lm", share), share, execution, "tiny")


def on_modules(model, share=None, name="tiny"):
    """The model's own modules, as a family without a description runs."""
    share, shape = share or cpu_share(), from_config(model.config.to_dict())
    shape = replace(shape, description=None)
    execution = replace(DESCRIPTOR.execution(spec(name), shape, share), reasons=())
    return module_runner(model, share, execution, name)
