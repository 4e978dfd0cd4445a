"""The keys and tensors of a tiny GGUF file of each architecture, as llama.cpp reads them.

Shapes are as in torch. A tensor's name gets `.weight` unless it has a suffix, or is `ssm_a`.
"""

from typing import NamedTuple

HEADS, KV_HEADS, EXPERTS, CONTEXT = 4, 2, 4, 512
YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 128,
}
LINEAR = {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
_WINDOW = {"attention.sliding_window": 8}


class Layout(NamedTuple):
    architecture: str
    keys: dict
    layers: list[dict]
    others: dict


def layouts(width=64, vocab=259):
    head, inner, norm = width // HEADS, 2 * width, (width,)

    def attention(size=head, kv_heads=KV_HEADS, normed=False):
        return {
            "attn_q": (HEADS * size, width),
            "attn_k": (kv_heads * size, width),
            "attn_v": (kv_heads * size, width),
            "attn_output": (width, HEADS * size),
        } | ({"attn_q_norm": (size,), "attn_k_norm": (size,)} if normed else {})

    def mlp(inner=inner, suffix="", stack=()):
        shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        return {f"ffn_{name}{suffix}": (*stack, *shape) for name, shape in shapes.items()}

    def biased(shapes):
        return shapes | {f"{name}.bias": shape[:-1] or shape for name, shape in shapes.items()}

    def without(shapes, *names):
        return {name: shape for name, shape in shapes.items() if name not in names}

    def layout(architecture, keys, layers, others=None):
        usual = {
            "block_count": len(layers),
            "context_length": CONTEXT,
            "embedding_length": width,
            "feed_forward_length": inner,
            "attention.head_count": HEADS,
            "attention.head_count_kv": KV_HEADS,
            "attention.layer_norm_rms_epsilon": 1e-6,
        }
        outer = {"token_embd": (vocab, width), "output_norm": norm} | (others or {})
        keys, outer = ({k: v for k, v in d.items() if v is not None} for d in (usual | keys, outer))
        return Layout(architecture, keys, layers, outer)

    norms, own_head = {"attn_norm": norm, "ffn_norm": norm}, {"output": (vocab, width)}
    llama = norms | attention() | mlp()
    llama_keys = {"vocab_size": vocab, "rope.dimension_count": head, "rope.freq_base": 500.0}
    experts = mlp(width, "_exps", (EXPERTS,)) | {"ffn_gate_inp": (EXPERTS, width)}
    routing = {"expert_count": EXPERTS, "expert_used_count": 2}
    moe_keys = routing | {"expert_feed_forward_length": width}
    wide = {"attention.key_length": 2 * head, "attention.value_length": 2 * head}
    qwen3 = norms | attention(2 * head, normed=True)

    gemma = norms | mlp() | {"post_attention_norm": norm, "post_ffw_norm": norm}
    gemma2_keys = _WINDOW | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}
    gemma4 = gemma | {"layer_output_scale": (1,)}
    sliding, full = gemma4 | attention(normed=True), gemma4 | attention(2 * head, normed=True)
    gemma4_keys = {
        **_WINDOW,
        **wide,
        "attention.key_length_swa": head,
        "attention.value_length_swa": head,
        "rope.dimension_count": 2 * head,
        "rope.dimension_count_swa": head,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e3,
        "final_logit_softcapping": 30.0,
    }
    per_layer = {"inp_gate": (32, width), "proj": (width, 32), "post_norm": norm}
    gemma4_experts = {
        **without(experts, "ffn_gate_exps", "ffn_up_exps"),
        **dict.fromkeys(("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"), norm),
        "ffn_gate_up_exps": (EXPERTS, 2 * width, width),
        "ffn_gate_inp.scale": norm,
        "ffn_down_exps.scale": (EXPERTS,),
    }

    phi3 = without(llama, "attn_q", "attn_k", "attn_v", "ffn_gate")
    phi3 |= {"attn_qkv": (2 * width, width), "ffn_up": (2 * inner, width)}
    longrope = {
        "rope.dimension_count": head * 3 // 4,
        "rope.scaling.original_context_length": 32,
        "rope.scaling.attn_factor": 1.2,
        "attention.sliding_window": 4096,
    }
    factors = {f"rope_factors_{each}": (head * 3 // 8,) for each in ("short", "long")}

    post_norms = {"attn_norm": norm, "post_attention_norm": norm}
    gpt_oss = post_norms | biased(attention() | experts) | {"attn_sinks": (HEADS,)}
    short_conv = {
        "shortconv.conv": (width, 3),
        "shortconv.in_proj": (3 * width, width),
        "shortconv.out_proj": (width, width),
    }

    gated = post_norms | attention(normed=True) | {"attn_q": (2 * width, width)}
    delta_net = post_norms | {
        "ssm_conv1d": (2 * width, 4),
        "ssm_dt.bias": (HEADS,),
        "ssm_a": (HEADS,),
        "ssm_norm": (head,),
        "ssm_out": (width, width),
    }
    apart = {"attn_qkv": (2 * width, width), "attn_gate": (width, width)}
    apart |= {"ssm_beta": (HEADS, width), "ssm_alpha": (HEADS, width)}
    merged = {"attn_qkv_gate": (3 * width, width), "ssm_beta_alpha": (2 * HEADS, width)}
    drafting = {"nextn.eh_proj": (width, 2 * width), "nextn.enorm": norm, "nextn.hnorm": norm}
    shared = experts | mlp(suffix="_shexp") | {"ffn_gate_inp_shexp": norm}
    qwen35_keys = {
        "rope.dimension_count": head // 2,
        "rope.dimension_sections": [2, 1, 1, 0],
        "ssm.conv_kernel": 4,
        "ssm.state_size": head,
        "ssm.group_count": KV_HEADS,
        "ssm.time_step_rank": HEADS,
        "ssm.inner_size": width,
    }

    gpt2 = norms | without(mlp(), "ffn_gate")
    gpt2 |= {"attn_qkv": (3 * width, width), "attn_output": (width, width)}
    gpt2_keys = dict.fromkeys(("attention.head_count_kv", "attention.layer_norm_rms_epsilon"))
    return {
        "llama": layout("llama", llama_keys, [llama] * 2, own_head),
        "llama3": layout("llama", llama_keys, [llama] * 2, {"rope_freqs": (head // 2,)}),
        "llama-biased": layout("llama", LINEAR, [norms | biased(attention() | mlp())]),
        "mixtral": layout(
            "llama", routing | {"feed_forward_length": width}, [norms | attention() | experts] * 2
        ),
        "qwen2": layout("qwen2", {}, [llama | without(biased(attention()), "attn_output.bias")]),
        "qwen3-yarn": layout("qwen3", wide | YARN, [qwen3 | mlp()] * 2),
        "qwen3moe": layout(
            "qwen3moe",
            wide | moe_keys | {"expert_shared_feed_forward_length": 0},
            [qwen3 | experts] * 2,
        ),
        "gemma2": layout("gemma2", gemma2_keys, [gemma | attention()] * 2),
        "gemma3": layout(
            "gemma3",
            _WINDOW | LINEAR | {"rope.freq_base": 1e6},
            [gemma | attention(normed=True)] * 6,
        ),
        "gemma4": layout(
            "gemma4",
            gemma4_keys
            | {
                "attention.sliding_window_pattern": [True, False] * 2,
                "attention.shared_kv_layers": 2,
                "embedding_length_per_layer_input": 32,
                "feed_forward_length": [inner, inner, 2 * inner, 2 * inner],
            },
            [x | per_layer | mlp(n * inner) for n in (1, 2) for x in (sliding, full)],
            {
                "rope_freqs": (head,),
                "per_layer_token_embd": (vocab, 4 * 32),
                "per_layer_model_proj": (4 * 32, width),
                "per_layer_proj_norm": (32,),
            },
        ),
        "gemma4-moe": layout(
            "gemma4",
            gemma4_keys
            | moe_keys
            | {
                "attention.sliding_window_pattern": [True, False],
                "attention.head_count_kv": [KV_HEADS, 1],
                "attention.shared_kv_layers": 0,
                "embedding_length_per_layer_input": 0,
            },
            [
                sliding | gemma4_experts,
                without(full | attention(2 * head, 1), "attn_v") | gemma4_experts,
            ],
            {"rope_freqs": (head,)},
        ),
        "phi3": layout("phi3", {"attention.sliding_window": 0}, [phi3] * 2, own_head),
        "phi3-longrope": layout("phi3", longrope, [phi3] * 2, factors),
        "gpt-oss": layout(
            "gpt-oss",
            _WINDOW | YARN | moe_keys | {"rope.scaling.yarn_truncate": True},
            [gpt_oss] * 2,
            own_head,
        ),
        "lfm2": layout(
            "lfm2",
            {"attention.head_count_kv": [0, KV_HEADS], "shortconv.l_cache": 3},
            [norms | mlp() | mixer for mixer in (short_conv, attention(normed=True))],
            {"output_norm": None, "token_embd_norm": norm},
        ),
        "qwen35": layout(
            "qwen35",
            qwen35_keys
            | {"attention.recurrent_layers": [True, False, True, False], "nextn_predict_layers": 1},
            [x | mlp() for x in (delta_net | merged, gated, delta_net | merged, gated | drafting)],
        ),
        "qwen35moe": layout(
            "qwen35moe",
            qwen35_keys
            | moe_keys
            | {
                "full_attention_interval": 2,
                "feed_forward_length": None,
                "expert_shared_feed_forward_length": inner,
            },
            [delta_net | apart | shared, gated | shared],
        ),
        "gpt2": layout(
            "gpt2",
            gpt2_keys | {"attention.layer_norm_epsilon": 1e-5},
            [biased(gpt2)] * 2,
            {"position_embd": (CONTEXT, width), "output_norm.bias": norm},
        ),
    }
